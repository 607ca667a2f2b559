"""Run folders with chosen numbers and verdicts, and ways to read their pages."""

import base64
import html
import json
import random
import re
from dataclasses import replace
from xml.etree import ElementTree

import torch
import yaml

from flwr_sepal.defense import Verdict, VerdictKind
from flwr_sepal.defense.records import RoundRecord
from flwr_sepal.nn.images import to_png
from flwr_sepal.report.exhibits import Exhibits
from flwr_sepal.store.audit import AuditFolder
from flwr_sepal.store.folder import RunFolder


def verdict(node, kind="accepted", role="honest", **details):
    made = Verdict(kind in ("accepted", "suspected"), kind=VerdictKind(kind))
    (stored,) = RoundRecord(0, {node: made}, True).to_json(str)["verdicts"]
    return stored | {"role": role} | details


def row(number, verdicts, accuracy=88.0, success=1.0, **details):
    scores = {"main_accuracy": accuracy, "attack_success_rate": success, "total_accuracy": accuracy}
    times = {"seconds": {"judge": 0.25}, "client_seconds": 2.0, "round_seconds": 3.0}
    return (
        RoundRecord(number, {}, True).to_json(str)
        | scores
        | times
        | {"verdicts": verdicts}
        | details
    )


def store(path, rows, classes=10, **settings):
    (folder := RunFolder(path)).create()
    config = {"defense": "sepal", "attack": "poison", "clients": 2, "attackers": 1, "seed": 0}
    folder.config_path.write_text(yaml.safe_dump(config | {"rounds": len(rows)} | settings))
    (path / "rounds.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    names = [f"sort {number}" for number in range(classes)]
    folder.add_exhibits(Exhibits(classes=names).model_dump(mode="json"))
    return folder


def late_backdoor(path, **settings):
    """The mean ASR of the last five rounds is 19, and the last is 91."""
    both = [verdict(0), verdict(1, role="attacker")]
    return store(
        path, [row(n, both, success=91.0 if n == 8 else 1.0) for n in range(1, 9)], **settings
    )


def long_run(path, first_id=1000):
    """300 rounds of 12 nodes. From round 3 on, two attackers are excluded, each for its trigger."""
    (folder := RunFolder(path)).create()
    draw, rows = random.Random(0), []
    pictures = [folder.add_trigger(to_png(torch.eye(8)[None].flip(side))) for side in (0, 1)]
    odd = {(5, 7): "absent", (5, 8): "absent", (6, 40): "malformed", (7, 100): "suspected"}
    for number in range(1, 301):
        verdicts = []
        for place in range(12):
            node, kind = first_id + place, odd.get((place, number), "accepted")
            scored = {"score": draw.random() * 0.6, "evidence": {"threshold": 1.0}}
            if place < 2 and number > 2:
                scored |= {"score": 1.5 + draw.random(), "target": 2 + place}
                scored |= {"trigger": pictures[place], "reason": "it obeys a pattern"}
                verdicts.append(verdict(node, "excluded", "attacker", **scored))
            elif kind in ("absent", "malformed"):
                verdicts.append(verdict(node, kind, reason=f"it was {kind}"))
            else:
                verdicts.append(
                    verdict(node, kind, "attacker" if place < 2 else "honest", **scored)
                )
        repair = {"model": "none found"}
        if number == 3:
            repair = {"model": "backdoor removed", "repaired": True}
            repair |= {"repair": {"updates-retracted": 4, "triggers-unlearned": 0}}
            repair |= {"removed": [{"target": 2, "trigger": pictures[0]}]}
        rows.append(
            row(number, verdicts, 90 - 70 / number, 60.0 if number == 2 else 1.25, **repair)
        )
    return store(path, rows, clients=12, attackers=2)


SITES = {2**63: "St. Anne's", 7: "Nord <b>", 8: "Süd", 9: "West"}


def consortium(path):
    """The folder of a `Defended`: three rounds of watching, and three of enforcing. The first site
    is accused from round 2. The second is banned and pardoned, and the third is banned."""
    (folder := AuditFolder(path)).create()
    picture = folder.add_trigger(to_png(torch.eye(8)[None]))
    orders = {4: ("ban", 7), 5: ("pardon", 7), 6: ("ban", 8)}
    for number in range(1, 7):
        verdicts = {}
        for place, node in enumerate(SITES):
            evidence = {"threshold": 3.0, "reaction": place / 100 if place else 0.5}
            verdicts[node] = Verdict(score=float(place), evidence=evidence)
        if number > 1:
            reason = "its updates make the model obey a pattern"
            verdicts[2**63] = replace(verdicts[2**63], accepted=False, reason=reason, score=9.0)
        if number == 5:
            verdicts[7] = Verdict(False, "banned by the operator", kind=VerdictKind.BANNED)
        stored = RoundRecord(number, verdicts, True, false_alarms=(1, 80)).to_json(str)
        if number > 1:
            stored["verdicts"][-1] |= {"trigger": picture, "target": 2}
        stored |= {"mode": "watch" if number < 4 else "enforce", "model": "none found"}
        if number == 3:
            stored |= {"model": "backdoor found", "repair": {"proposed-updates-retracted": 2}}
        if number == 4:
            stored |= {"model": "backdoor removed", "repair": {"updates-retracted": 2}}
            stored |= {"repaired": True, "removed": [{"target": 2, "trigger": picture}]}
        folder.add_event("round", stored | {"defense": "Sepal", "names": SITES})
        if number in orders:
            folder.add_event(orders[number][0], {"node": orders[number][1]})
    return folder


def text_of(page):
    """What a reader sees, with a bar after each cell of a table."""
    body = page.read_text("utf-8").partition("<main>")[2]
    return " ".join(html.unescape(re.sub(r"<.*?>", "", re.sub(r"</t[dh]>", " | ", body))).split())


def plotted_text(page):
    found = re.findall(r"image/svg\+xml;base64,([^\"]*)", page.read_text("utf-8"))
    return [
        text for svg in found for text in ElementTree.fromstring(base64.b64decode(svg)).itertext()
    ]
