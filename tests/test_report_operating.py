"""Reports of a `Defended` strategy's folder: names, watch mode, bans and pardons."""

from dataclasses import replace

import pytest
from made_up_runs import SITES, consortium, plotted_text, text_of
from test_inner_strategies import _quick, new  # noqa: F401
from test_operating import ATTACKED, Strikes, sepal, serve

from flwr_sepal import SetupError
from flwr_sepal.report.pages import write_reports
from flwr_sepal.report.status import Status
from flwr_sepal.report.story import Story

DASH = "\N{EN DASH}"


@pytest.fixture
def folder(tmp_path):
    return consortium(tmp_path / "consortium")


def test_the_page_has_names_modes_orders_and_the_measured_false_alarms(folder):
    (page,) = write_reports([folder.path])
    text = text_of(page)
    for sentence in (
        "Sepal No backdoor was found in the latest model",
        f"The defense only watched in rounds 1{DASH}3.",
        "Earlier, it removed a backdoor in round 4.",
        f"St. Anne's, node {2**63}: accepted in round 1; flagged in rounds 2{DASH}3; "
        f"excluded in rounds 4{DASH}6. See trigger A.",
        "held against St. Anne's",
        "Earlier updates were taken back out of the model in round 4.",
        "Banned at present: Süd.",
        "Nord <b> | banned | 4 |",
        "Nord <b> | pardoned | 5 |",
        "3 | watch | 4 of 4 | | St. Anne's | | 1 to 9 | | 3 | backdoor found | proposed ",
        "5 | enforce | 2 of 4 | St. Anne's | | Nord <b> | 2 to 3 | 9 | 3 | none found |",
        "exclude an honest node at least once in 1 of 80 (1.2%) federations without attackers",
    ):
        assert sentence in text
    assert set(SITES.values()) <= set(plotted_text(page))
    assert "ASR" not in text


@pytest.mark.parametrize(
    ("rounds", "label"),
    [(1, "none found"), (2, "only watched"), (3, "backdoor found"), (4, "backdoor removed")],
)
def test_watching_cures_nothing(folder, rounds, label):
    story = Story.read(folder)
    assert Status(replace(story, records=story.records[:rounds])).conclusion.label == label


def test_a_site_sees_its_reactions_beside_the_others_and_none_of_their_names(folder):
    (page,) = write_reports([folder.path], node="St. Anne's")
    text = text_of(page)
    assert "This site's latest verdict: excluded, in round 6" in text
    assert "In round 6 (excluded), the server recorded: its updates make the model obey" in text
    assert text.count("recorded") == 1
    assert "reaction | others' median reaction | others' highest reaction |" in text
    assert "6 | excluded | 9 | 3 | 0.5 | 0.02 | 0.03 |" in text
    assert "1 of 80" in text
    everything = page.read_text("utf-8") + " ".join(plotted_text(page))
    assert not any(name in everything for name in ("Nord ", "Süd", "West ", "banned"))


def test_a_sites_page_opens_with_an_order_that_no_round_has_followed(folder):
    def opening(name):
        return text_of(*write_reports([folder.path], node=name)).partition("What happened")[0]

    assert "This site is banned" in opening("Süd")
    assert "latest verdict: accepted, in round 6" in opening("7")
    folder.add_event("pardon", {"node": 2**63})
    assert "This site was pardoned" in opening("St. Anne's")


def test_a_name_must_be_known_and_means_its_last_holder(folder):
    with pytest.raises(SetupError, match=r"which had Nord <b>, St. Anne's, Süd, West"):
        write_reports([folder.path], node="Ost")
    folder.add_event("round", Story.read(folder).records[-1] | {"round": 7, "names": {8: "West"}})
    assert write_reports([folder.path], node="West") == [folder.path / "node-8.html"]


def test_a_folder_without_ground_truth_is_not_compared(folder):
    with pytest.raises(SetupError, match="consortium is no experiment"):
        write_reports([folder.path, folder.path])


class Measured(Strikes):
    def false_alarms(self):
        return 0, 40


@pytest.mark.slow
def test_what_a_server_stores_over_two_lives_reaches_both_pages(tmp_path):
    serve(new, tmp_path, ATTACKED, 2, Measured, mode="watch")
    watched = text_of(tmp_path / "report.html")
    assert "Measured A backdoor was found, and not removed" in watched
    assert "proposed retracted: 2" in watched
    sepal("ban", tmp_path, "St. Mary's <b>")
    serve(new, tmp_path, ATTACKED, 1, Measured)
    text = text_of(tmp_path / "report.html")
    assert "clinic, node 3: suspected in round 1; flagged in round 2" in text
    assert "St. Mary's <b> | banned | 2 |" in text
    assert "in 0 of 40 federations without attackers" in text
    sepal("report", tmp_path, "--node", "clinic")
    assert "Mary" not in (text := text_of(tmp_path / "node-3.html"))
    assert "the server recorded: pushed again" in text
