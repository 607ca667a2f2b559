"""`sepal status`, `ban` and `pardon`. They read and append to a folder's audit log, and no more."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flwr_sepal.errors import SetupError

if TYPE_CHECKING:
    from flwr_sepal.store.audit import AuditFolder
    from flwr_sepal.store.standings import Standings

Folder = Annotated[Path, typer.Argument(help="The folder that holds audit.jsonl.")]
Node = Annotated[str, typer.Argument(help="A site's name or node id.")]

_BACKDOOR, _ATTENTION = 3, 4
_GRAVEST_FIRST = ("excluded", "suspected", "banned", "accepted", "unjudged")


def status(
    folder: Folder,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show where the model and each site stand.

    Exit status: 3 if a backdoor was found and not removed; else 4 if a site is suspected or
    excluded, or training has stalled; else 0.
    """
    _, standings = _read(folder)
    facts = _facts(standings)
    typer.echo(json.dumps(facts) if as_json else "\n".join(map(_printable, _lines(facts))))
    if standings.model == "backdoor found":
        raise typer.Exit(_BACKDOOR)
    if standings.stalled or any(s["standing"] in _GRAVEST_FIRST[:2] for s in facts["sites"]):
        raise typer.Exit(_ATTENTION)


def ban(folder: Folder, node: Node) -> None:
    """Keep a site out of training and retract its updates, whether or not the server runs."""
    _order("ban", folder, node)


def pardon(folder: Folder, node: Node) -> None:
    """Lift a ban, forget the evidence against a site, and give back what was retracted."""
    _order("pardon", folder, node)


def _read(path: Path) -> tuple[AuditFolder, Standings]:
    from flwr_sepal.store.audit import AuditFolder
    from flwr_sepal.store.standings import Standings

    if not (folder := AuditFolder(path.expanduser())).holds_log:
        raise SetupError(f"{path} holds no audit.jsonl; name the server's folder= setting")
    return folder, Standings.read(folder)


def _order(event: str, path: Path, wanted: str) -> None:
    folder, standings = _read(path)
    order = {"node": standings.find(wanted)}
    folder.add_event(event, order)
    (alert,) = standings.follow({"event": event, **order})
    typer.echo(f"{_printable(alert.message)}. The server takes the order in its next round.")


def _facts(standings: Standings) -> dict[str, Any]:
    sites = [
        {"node": node, "name": standings.names.get(node), **asdict(site)}
        for node, site in standings.sites.items()
    ]
    sites.sort(key=lambda s: (_GRAVEST_FIRST.index(s["standing"]), s["name"] or "", s["node"]))
    own = ("mode", "round", "time", "model", "examined_in", "stalled", "why_fruitless")
    return {key: getattr(standings, key) for key in own} | {"sites": sites}


def _lines(facts: dict[str, Any]) -> list[str]:
    lines = [f"Round {facts['round']} ended {facts['time']}" if facts["round"] else "No round yet"]
    lines[0] += f"; mode: {facts['mode']}"
    when = f" (examined in round {facts['examined_in']})" if facts["examined_in"] else ""
    lines += [f"Model: {facts['model']}{when}"]
    lines += [f"Training has stalled: {facts['why_fruitless']}"] * facts["stalled"]
    rows = [["site", "node", "standing", "since", "latest reply", "reason"]]
    for site in facts["sites"]:
        standing = site["standing"]
        if standing in ("excluded", "banned") and not site["enforced"]:
            standing += " (not yet in force)"
        latest = f"{site['latest']}, round {site['latest_round']}" if site["latest"] else "-"
        since = f"round {site['since']}" if site["since"] else "-"
        rows += [[site["name"] or "-", str(site["node"]), standing, since, latest, site["reason"]]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        *lines,
        "",
        *("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows),
    ]


def _printable(text: str) -> str:
    """A reason can quote a node, which must not reach the terminal as control codes."""
    return "".join(each if each.isprintable() else "?" for each in text)
