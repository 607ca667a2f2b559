"""Counts, shares and ranges, as a sentence has them."""

from collections.abc import Iterable, Sequence
from itertools import groupby

_DASH = "\N{EN DASH}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({100 * part / whole:.1f}%)" if part else f"0 of {whole}"


def span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}{_DASH}{last}"


def abridged(items: Sequence[str], most: int, separator: str = ", ") -> str:
    """Keep the first and the last items of a long list."""
    if len(items) > most:
        items = [*items[: most // 2], "\N{HORIZONTAL ELLIPSIS}", *items[-(most // 2) :]]
    return separator.join(items)


def ranges(numbers: Iterable[int], most: int = 12) -> str:
    """Write 1, 2, 3 and 7 as a range and a number. Past `most` of those, give the count too."""
    ordered = sorted(set(numbers))
    runs = groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    spans = [span(run[0][1], run[-1][1]) for run in (list(pairs) for _, pairs in runs)]
    return abridged(spans, most) + f" ({len(ordered)} in all)" * (len(spans) > most)


def numbered(noun: str, numbers: Iterable[int], most: int = 12) -> str:
    distinct = set(numbers)
    return f"{noun}{'s' * (len(distinct) != 1)} {ranges(distinct, most)}"
