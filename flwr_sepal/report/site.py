"""The page for one node's site. It names no other node, and holds no settings or ground truth."""

from collections import defaultdict
from statistics import median

from flwr_sepal.errors import SetupError
from flwr_sepal.report import figures
from flwr_sepal.report.nodes import NodeHistory, reading
from flwr_sepal.report.page import Page
from flwr_sepal.report.run_tables import number
from flwr_sepal.report.story import Story
from flwr_sepal.report.table import Table


def site_page(story: Story, name: str) -> Page:
    site = _find(story, name.strip())
    charts = {each: figures.scores(story, site.node, each) for each in ("score", "reaction")}
    pictures = {aim: story.pictures[each] for aim, each in story.pictures_of(site).items()}
    table = _by_round(story, site, "reaction" if charts["reaction"] else "score")
    values = {"story": story, "site": site, "pictures": pictures}
    return Page(f"node-{site.node}", "site.html", {"rounds": table}, charts, values)


def _find(story: Story, name: str) -> NodeHistory:
    known = {str(each.node): each for each in story.nodes}
    known |= {story.names[each.node]: each for each in story.nodes if each.node in story.names}
    if name not in known:
        nodes = story.whom([each.node for each in story.nodes])
        raise SetupError(f"node {name!r} took no part in {story.name}, which had {nodes}")
    return known[name]


def _by_round(story: Story, site: NodeHistory, compared: str) -> Table:
    others = defaultdict(list)
    for verdict in story.verdicts:
        if verdict["node"] != site.node and (value := reading(verdict, compared)) is not None:
            others[verdict["round"]].append(value)
    rows = []
    for verdict in site.verdicts:
        own = {name: reading(verdict, name) for name in ("score", "threshold", compared)}
        beside = others[verdict["round"]]
        own[f"others' median {compared}"] = median(beside) if beside else None
        own[f"others' highest {compared}"] = max(beside, default=None)
        numbers = {name: number(value) for name, value in own.items()}
        rows.append({"round": str(verdict["round"]), "verdict": verdict["kind"]} | numbers)
    return Table.of("The rounds in which this site was asked for an update.", rows)
