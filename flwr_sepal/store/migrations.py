"""Read what earlier releases stored as if today's had."""

import re

from flwr_sepal.store.folder import Row

# Release 0.1 told these apart only by the start of the reason.
_KINDS = {
    "absent": re.compile(r"no reply$|the node reported an error: "),
    "malformed": re.compile(r"(array|metric) ['\"]|the reply (holds|must hold) |the loss is NaN"),
}


def upgraded_round(row: Row) -> Row:
    """Add the model's status and the verdicts' kinds, where they are missing."""
    verdicts = [
        each if "kind" in each else {**each, "kind": _kind(each), "release": "0.1"}
        for each in row["verdicts"]
    ]
    return {"model": "not examined", "repaired": False, "removed": [], **row, "verdicts": verdicts}


def _kind(verdict: Row) -> str:
    if verdict["accepted"]:
        return "accepted"
    return next((k for k, start in _KINDS.items() if start.match(verdict["reason"])), "excluded")
