"""The docs' tables of scans, speed and the plain app, from their records."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks.store import is_current, marked_table, recall

FIXED_MIB = 1024 + 256
"""What the default defense may hold besides the round's replies: its memory, and one batch."""


def plain_app() -> str:
    current = is_current(record := recall("plain-app"))
    rows = [
        ([name, f"{run['main_accuracy']:.1f}", f"{run['attack_success_rate']:.1f}"], current)
        for name, run in record.get("runs", {}).items()
    ]
    return marked_table(["defense", "MA", "ASR"], rows)


def repairs(*parts: str) -> str:
    def aim(target: int | None) -> str:
        return "all-to-all" if target is None else str(target)

    def cells(each: dict[str, Any]) -> list[str]:
        return [
            each["model"],
            aim(each["target"]),
            aim(each["named"]) if each["flagged"] else "missed",
            *("{:.1f} / {:.1f}".format(*each[when]) for when in ("before", "after")),
            f"{each['scan_seconds']:.0f} / {each['seconds']:.0f}",
        ]

    records = [recall(f"scan-{part}") for part in parts]
    rows = [(cells(each), is_current(r)) for r in records for each in r.get("models", [])]
    header = ["model", "target", "scan names", "before", "after purify", "seconds: scan / both"]
    return marked_table(header, rows)


def false_alarms() -> str:
    groups, current = defaultdict(list), is_current(record := recall("scan-clean"))
    for each in record.get("models", []):
        groups[each["model"].split()[0]].append(each)
    rows = []
    for name, own in groups.items():
        flagged, lowest = sum(each["flagged"] for each in own), min(each["score"] for each in own)
        rows.append(([name, str(len(own)), str(flagged), f"{lowest:.2f}"], current))
    return marked_table(["data", "clean models", "flagged", "lowest score"], rows)


def _figures(part: str) -> Any:
    return recall(f"speed-{part}").get("figures", {})


def _targets() -> Iterator[tuple[str, list[str], bool]]:
    """Yield the part that each measure comes from; the measure with its two sides, their ratio and
    its target; and whether that is met."""

    def at_most(name: str, ours: float, theirs: float, limit: float) -> tuple[list[str], bool]:
        sides = f"{ours:.3g} s and {theirs:.3g} s"
        return [name, sides, f"{ours / theirs:.2f}", f"at most {limit}"], ours <= limit * theirs

    if cost := _figures("cost"):
        name = "sepal, over FedAvg's training"
        yield "cost", *at_most(name, cost["defense_seconds"], cost["client_seconds"], 0.15)
    if search := _figures("search"):
        for name, which, least in (("sepal", "slowest round", 10), ("suda", "rounds 6 and 7", 4)):
            loop, own = search["loop_seconds"], search[f"{name}_seconds"]
            cells = [f"the plain loop, over {name}'s {which}", f"{loop:.3g} s and {own:.3g} s"]
            yield "search", [*cells, f"{loop / own:.0f}", f"at least {least}"], loop >= least * own
    for part, name, limit in (
        ("clients", "100 clients a round, over 10", 12),
        ("classes", "100 classes, over 10", 3),
    ):
        if sizes := _figures(part):
            yield part, *at_most(name, sizes["100"], sizes["10"], limit)
    if memory := _figures("memory"):
        peak, replies = memory["peaks"][-1], memory["replies"]
        ratio, name = (peak - FIXED_MIB) / replies, f"peak memory less {FIXED_MIB} MiB"
        cells = [f"{name}, over the replies", f"{peak} MiB and {replies} MiB", f"{ratio:.2f}"]
        yield "memory", [*cells, "at most 2.5"], ratio <= 2.5
    if overhead := _figures("overhead"):
        name = "Defended without judging, over FedAvg"
        yield "overhead", *at_most(name, overhead["defended"], overhead["bare"], 1.5)


def speed() -> str:
    rows = [
        ([*cells, "yes" if met else "NO"], is_current(recall(f"speed-{part}")))
        for part, cells, met in _targets()
    ]
    text = marked_table(["measure", "measured", "ratio", "target", "met"], rows)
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
    current = is_current(recall(f"speed-{part}"))
    rows = [([name, f"{spent:.2f}"], current) for name, spent in _figures(part).items()]
    return marked_table([heading, "seconds"], rows)
