"""The page for one node's site. It names no other node, and holds no settings or ground truth."""

from collections import defaultdict
from statistics import median

from flwr_sepal.errors import SetupError
from flwr_sepal.report import figures
from flwr_sepal.report.page import Page
from flwr_sepal.report.run_tables import number
from flwr_sepal.report.story import Story
from flwr_sepal.report.table import Table
from flwr_sepal.report.wording import numbered


def site_page(story: Story, name: str) -> Page:
    known = {str(each.node): each for each in story.nodes}
    if not (site := known.get(name.strip())):
        nodes = numbered("node", (each.node for each in story.nodes))
        raise SetupError(f"node {name!r} took no part in {story.name}, which had {nodes}")
    others = defaultdict(list)
    for verdict in story.verdicts:
        if verdict["node"] != site.node and verdict["score"] is not None:
            others[verdict["round"]].append(verdict["score"])
    header, rows = ["round", "verdict"], [[str(v["round"]), v["kind"]] for v in site.verdicts]
    if chart := figures.scores(story, site.node):
        header += ["its score", "others' median", "others' highest"]
        for row, verdict in zip(rows, site.verdicts, strict=True):
            scores = others[verdict["round"]]
            beside = (median(scores), max(scores)) if scores else (None, None)
            row += map(number, (verdict["score"], *beside))
    table = Table("The rounds in which this site was asked for an update.", header, rows)
    pictures = {aim: story.pictures[each] for aim, each in story.pictures_of(site).items()}
    values = {"story": story, "site": site, "pictures": pictures}
    return Page(f"node-{site.node}", "site.html", {"rounds": table}, {"scores": chart}, values)
