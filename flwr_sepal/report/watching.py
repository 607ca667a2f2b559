"""A round in watch mode records what the defense would have done. A report tells what happened."""

from flwr_sepal.store.folder import Row

_KINDS = {"excluded": "flagged", "sabotage": "flagged", "idle": "idle", "banned": "banned"}


def watched(row: Row) -> bool:
    return row.get("mode") == "watch"


def as_it_happened(row: Row) -> Row:
    """Every well-formed update was used, whatever its verdict."""
    if not watched(row):
        return row
    verdicts = [
        {**each, "kind": _KINDS[each["kind"]], "accepted": True} if each["kind"] in _KINDS else each
        for each in row["verdicts"]
    ]
    return {**row, "verdicts": verdicts}
