"""The docs' tables of scans and speed, from their records."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks.store import is_current, marked_table, recall

FIXED_MIB = 1024 + 256
"""What the default defense may hold besides the round's replies: its memory, and one batch."""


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


def _ratios() -> Iterator[tuple[str, list[str]]]:
    """Yield the part that each measure comes from, and the measure with its sides and ratio."""

    def ratio(name: str, ours: float, theirs: float) -> list[str]:
        return [name, f"{ours:.3g} s and {theirs:.3g} s", f"{ours / theirs:.2f}"]

    if cost := _figures("cost"):
        name = "sepal, over FedAvg's training"
        yield "cost", ratio(name, cost["defense_seconds"], cost["client_seconds"])
    if search := _figures("search"):
        for name, which in (("sepal", "slowest round"), ("suda", "rounds 6 and 7")):
            sides = search["loop_seconds"], search[f"{name}_seconds"]
            yield "search", ratio(f"the plain loop, over {name}'s {which}", *sides)
    for part, name in (("clients", "100 clients a round"), ("classes", "100 classes")):
        if sizes := _figures(part):
            yield part, ratio(f"{name}, over 10", sizes["100"], sizes["10"])
    if memory := _figures("memory"):
        peak, replies = memory["peaks"][-1], memory["replies"]
        name, sides = f"peak memory less {FIXED_MIB} MiB", (peak, replies)
        cells = [f"{name}, over the replies", "{} MiB and {} MiB".format(*sides)]
        yield "memory", [*cells, f"{(peak - FIXED_MIB) / replies:.2f}"]
    if overhead := _figures("overhead"):
        name = "Defended without judging, over FedAvg"
        yield "overhead", ratio(name, overhead["defended"], overhead["bare"])


def speed() -> str:
    rows = [(cells, is_current(recall(f"speed-{part}"))) for part, cells in _ratios()]
    text = marked_table(["measure", "measured", "ratio"], rows)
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
