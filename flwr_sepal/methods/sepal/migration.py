"""Read the memory that release 0.1 stored, so that its runs resume with their convictions."""

from collections.abc import Mapping
from typing import Any

import torch

from flwr_sepal.methods.sepal.cases import Case
from flwr_sepal.methods.sepal.history import Entry
from flwr_sepal.triggers.recovered import RecoveredTrigger


def upgraded(state: Mapping[str, Any], parameters: int) -> Mapping[str, Any]:
    """Its updates had BatchNorm statistics after their `parameters`, and its convicts belonged to
    no one trigger. They are put under the one of which it was surest."""
    if "_docket" not in state:
        return state
    docket = state["_docket"]
    entries = [
        Entry(entry["round"], entry["node"], entry["change"][:parameters].bfloat16())
        for page in docket["ledger"]["pages"]
        for entry in page["entries"]
    ]
    cases, strikes = [], dict(docket["probation"])
    if docket["charges"] and strikes:
        shift = max(docket["charges"], key=lambda charge: charge["peak"])["shift"]
        taught = [entry.change for entry in entries if entry.node in strikes]
        signature = torch.stack(taught).float().mean(0) if taught else torch.zeros(parameters)
        # A trigger without a target sends some class to class 0 too.
        trigger = RecoveredTrigger(shift["target"] or 0, shift["pattern"].cpu())
        cases = [Case(trigger, signature, strikes, dict.fromkeys(strikes, 0))]
    known = list(dict.fromkeys([*strikes, *(entry.node for entry in entries)]))
    return {**state, "_entries": entries, "_cases": cases, "_known": known}
