"""The docs' tables of scans, speed and the plain app, from their records."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks.store import recall
from flwr_sepal.lab.sweeps.results import markdown_table

FIXED_MIB = 1024 + 256
"""What the default defense may hold besides the round's replies: its memory, and one batch."""


def plain_app() -> str:
    rows = [
        [name, f"{run['main_accuracy']:.1f}", f"{run['attack_success_rate']:.1f}"]
        for name, run in recall("plain-app").get("runs", {}).items()
    ]
    return markdown_table(["defense", "MA", "ASR"], rows)


def repairs(*parts: str) -> str:
    def aim(target: int | None) -> str:
        return "all-to-all" if target is None else str(target)

    rows = [
        [
            each["model"],
            aim(each["target"]),
            aim(each["named"]) if each["flagged"] else "missed",
            *("{:.1f} / {:.1f}".format(*each[when]) for when in ("before", "after")),
            f"{each['scan_seconds']:.0f} / {each['seconds']:.0f}",
        ]
        for part in parts
        for each in recall(f"scan-{part}").get("models", [])
    ]
    header = ["model", "target", "scan names", "before", "after purify", "seconds: scan / both"]
    return markdown_table(header, rows)


def false_alarms() -> str:
    groups = defaultdict(list)
    for each in recall("scan-clean").get("models", []):
        groups[each["model"].split()[0]].append(each)
    rows = [
        [
            name,
            str(len(own)),
            str(sum(e["flagged"] for e in own)),
            f"{min(e['score'] for e in own):.2f}",
        ]
        for name, own in groups.items()
    ]
    return markdown_table(["data", "clean models", "flagged", "lowest score"], rows)


def _figures(part: str) -> Any:
    return recall(f"speed-{part}").get("figures", {})


def _targets() -> Iterator[tuple[str, str, str, str, bool]]:
    """Yield each measure with its two sides, their ratio, its target, and whether it is met."""

    def at_most(
        name: str, ours: float, theirs: float, limit: float
    ) -> tuple[str, str, str, str, bool]:
        sides = f"{ours:.3g} s and {theirs:.3g} s"
        return name, sides, f"{ours / theirs:.2f}", f"at most {limit}", ours <= limit * theirs

    if cost := _figures("cost"):
        yield at_most(
            "sepal, over FedAvg's training", cost["defense_seconds"], cost["client_seconds"], 0.15
        )
    if search := _figures("search"):
        for name, which, least in (("sepal", "slowest round", 10), ("suda", "rounds 6 and 7", 4)):
            loop, own = search["loop_seconds"], search[f"{name}_seconds"]
            measure, sides = (
                f"the plain loop, over {name}'s {which}",
                f"{loop:.3g} s and {own:.3g} s",
            )
            yield measure, sides, f"{loop / own:.0f}", f"at least {least}", loop >= least * own
    for part, name, limit in (
        ("clients", "100 clients a round, over 10", 12),
        ("classes", "100 classes, over 10", 3),
    ):
        if sizes := _figures(part):
            yield at_most(name, sizes["100"], sizes["10"], limit)
    if memory := _figures("memory"):
        peak, replies = memory["peaks"][-1], memory["replies"]
        ratio, name = (
            (peak - FIXED_MIB) / replies,
            f"peak memory less {FIXED_MIB} MiB, over the replies",
        )
        yield name, f"{peak} MiB and {replies} MiB", f"{ratio:.2f}", "at most 2.5", ratio <= 2.5
    if overhead := _figures("overhead"):
        yield at_most(
            "Defended without judging, over FedAvg", overhead["defended"], overhead["bare"], 1.5
        )


def speed() -> str:
    rows = [[*row, "yes" if met else "NO"] for *row, met in _targets()]
    text = markdown_table(["measure", "measured", "ratio", "target", "met"], rows)
    if rejections := _figures("search").get("rejections"):
        counts = {
            (role, who): f"{sum(each[who] for each in own)} of {len(own)}"
            for role in ("attacker", "honest")
            for own in [[each for each in rejections if each["role"] == role]]
            for who in ("suda", "loop")
        }
        text += (
            f"\nOn the same updates, `suda` rejected {counts['attacker', 'suda']} attackers and "
            f"{counts['honest', 'suda']} honest nodes, and the plain loop with the same test "
            f"{counts['attacker', 'loop']} and {counts['honest', 'loop']}.\n"
        )
    if peaks := _figures("memory").get("peaks"):
        marks = ", ".join(f"{peak} MiB by round {5 * n}" for n, peak in enumerate(peaks[4::5], 1))
        text += f"The peak of memory was {marks}.\n"
    return text


def seconds(part: str, heading: str) -> str:
    rows = [[name, f"{spent:.2f}"] for name, spent in _figures(part).items()]
    return markdown_table([heading, "seconds"], rows)
