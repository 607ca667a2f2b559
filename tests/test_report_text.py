"""What reports say of runs whose every number is chosen."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_runs import late_backdoor, long_run, plotted_text, row, store, text_of, verdict
from typer.testing import CliRunner

from flwr_sepal import SetupError
from flwr_sepal.cli import app
from flwr_sepal.defense import ModelStatus, VerdictKind
from flwr_sepal.report.charts import MARKS
from flwr_sepal.report.nodes import KINDS, NodeHistory
from flwr_sepal.report.pages import write_reports, write_sweep
from flwr_sepal.report.results import Outcome, Results
from flwr_sepal.report.status import Status
from flwr_sepal.report.story import Story
from flwr_sepal.report.table import Table
from flwr_sepal.report.wording import ranges
from flwr_sepal.store.folder import RunFolder, summarize

DASH = "\N{EN DASH}"


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return long_run(tmp_path_factory.mktemp("long"))


def command(*arguments):
    """Return the files that it says it wrote."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return [Path(line.removeprefix("Wrote ")) for line in result.output.splitlines()]


def test_the_final_model_decides_and_the_mean_is_labelled(tmp_path):
    text = text_of(*write_reports([late_backdoor(tmp_path).path]))
    assert "malicious The final model has a backdoor The final model sends 91.0%" in text
    assert "91.0% attack success (ASR) of the final model Mean of the last 5 rounds: 19.0%" in text
    assert "Next step. Do not use this model." in text


@pytest.mark.parametrize(
    ("accuracy", "success", "classes", "label"),
    [
        (88, 50, 10, "backdoor"),
        (88, 30, 10, "partial backdoor"),
        (70, 20, 10, "unclear"),
        (99, 2, 10, "attack failed"),
        (10, 0, 10, "inaccurate"),
        (52, 0, 2, "inaccurate"),
    ],
)
def test_the_status_where_the_truth_is_known(tmp_path, accuracy, success, classes, label):
    caught = [verdict(1, "excluded", "attacker")]
    rows = [row(1, caught, success=99), row(2, caught, accuracy, success, model="none found")]
    assert Status(Story.read(store(tmp_path, rows, classes))).conclusion.label == label


@pytest.mark.parametrize(
    ("models", "label"),
    [
        *(([str(each)], str(each)) for each in ModelStatus),
        (["backdoor found", "not examined"], "backdoor found"),
        (["backdoor found", "backdoor removed"], "backdoor removed"),
        (["none found", "not examined"], "not examined"),
        (["none found", None], "none found"),
    ],
)
def test_without_the_truth_only_an_examination_of_the_last_model_clears_it(models, label):
    rows = [
        row(number, [verdict(1, role="")], model=model or "not examined", aggregated=bool(model))
        for number, model in enumerate(models, 1)
    ]
    conclusion = Status(Story("", "Sepal", rows, {})).conclusion
    assert conclusion.label == label
    assert (conclusion.level == "good") == (label in ("none found", "backdoor removed"))


def test_every_kind_of_verdict_has_its_words_and_its_mark():
    assert set(KINDS) == set(MARKS) == {*VerdictKind, "flagged"}
    assert len({shape for _, shape in MARKS.values()}) == len(MARKS)


def test_rounds_of_release_0_1_get_their_kinds(tmp_path):
    reasons = {
        "no reply": "absent",
        "the node reported an error: 'out of memory'": "absent",
        "array '0.weight' holds NaN, infinite or enormous values": "malformed",
        "metric 'num-examples' must be a positive, finite number": "malformed",
        "the reply must hold one ArrayRecord": "malformed",
        "far from other updates": "excluded",
    }
    old = row(1, [verdict(n, "excluded", reason=text) for n, text in enumerate(reasons)])
    del old["model"]
    for each in old["verdicts"]:
        del each["kind"]
    story = Story.read(store(tmp_path, [old]))
    assert {each["reason"]: each["kind"] for each in story.verdicts} == reasons


def test_a_site_is_spared_the_jargon_of_release_0_1(tmp_path):
    (folder := RunFolder(tmp_path)).create()
    shown = {"trigger": folder.add_trigger(b"a picture"), "target": 2}
    old = verdict(1, "excluded", reason="first seen in a block", **shown)
    del old["kind"]
    text = text_of(*write_reports([store(tmp_path, [row(1, [old])]).path], node="1"))
    assert "answer class 2 (sort 2) more readily" in text
    assert "block" not in text


def test_only_judged_updates_count_as_false_alarms(tmp_path):
    kinds = ["excluded", "absent", "malformed", "suspected", "accepted", "accepted"]
    story = Story.read(store(tmp_path, [row(1, [verdict(*pair) for pair in enumerate(kinds)])]))
    assert story.headline() == (
        "Of 6 nodes, 1 was excluded, 1 was suspected, 1 sent a malformed reply, 1 did not reply, "
        "in at least one round."
    )
    assert list(story.remarks()) == [
        "Honest updates left out (false alarms): 1 of 4 (25.0%), from 1 of 4 nodes.",
        "A verdict can be a false alarm. How often that happens was not measured for this defense.",
    ]


@given(st.sets(st.integers(0, 30)))
def test_ranges_lose_nothing_and_cannot_be_joined(numbers):
    spans = [list(map(int, each.split(DASH))) for each in ranges(numbers, 99).split(", ") if each]
    assert [n for each in spans for n in range(each[0], each[-1] + 1)] == sorted(numbers)
    assert len(spans) == sum(number - 1 not in numbers for number in numbers)


def test_a_course_counts_the_times_only_where_a_node_sat_rounds_out():
    kinds = {1: "accepted", 2: "accepted", 4: "excluded", 9: "excluded", 10: "absent"}
    course = NodeHistory(1, [{"round": n, "kind": kind} for n, kind in kinds.items()]).course()
    assert course.split("; ") == [
        f"accepted in rounds 1{DASH}2",
        f"excluded in rounds 4{DASH}9 (2 times)",
        "absent in round 10",
    ]


def test_a_long_list_is_cut_and_counted():
    assert ranges(range(0, 600, 2), 4) == "0, 2, …, 596, 598 (300 in all)"


@pytest.mark.slow
def test_a_long_run_has_ranges_a_row_a_round_and_links_to_its_triggers(long):
    text = text_of(*write_reports([long.path]))
    assert (
        f"Node 1001 (in truth an attacker): accepted in rounds 1{DASH}2; "
        f"excluded in rounds 3{DASH}300. See trigger B."
    ) in text
    assert "Trigger B, recovered for class 3 (sort 3); held against node 1001" in text
    assert f"7 | 80.00 | 1.25 | 9 of 12 | 1000{DASH}1001 | | | 1005 |" in text
    assert (
        "backdoor removed | repaired against class 2 (sort 2); updates retracted: 4 | 4 |" in text
    )
    assert "Earlier updates were taken back out of the model in round 3." in text
    assert "threshold" in plotted_text(long.report_path)


def test_a_sites_page_is_about_that_site_alone(long):
    (page,) = command("report", long.path, "--node", "1001")
    text = text_of(page)
    assert page == long.path / "node-1001.html"
    assert set(re.findall(r"\b10[01]\d\b", text + " ".join(plotted_text(page)))) == {"1001"}
    assert not re.search("in truth|sort 2|poison ", text)
    assert "answer class 3 (sort 3) more readily" in text
    own, *others = (long.rounds()[-1]["verdicts"][at]["score"] for at in (1, 0, *range(2, 12)))
    assert f"300 | excluded | {own:.3g} | 1 | {sorted(others)[5]:.3g} | {max(others):.3g} |" in text
    assert (page.read_text().count("image/png"), "<details" in page.read_text()) == (1, False)
    with pytest.raises(SetupError, match=f"took no part in .*, which had nodes 1000{DASH}1011"):
        write_reports([long.path], node="../7")


def test_a_comparison_puts_results_first_and_unfinished_runs_apart(tmp_path):
    late = late_backdoor(tmp_path / "a b#")
    late.report_path.touch()
    cut = store(tmp_path / "cut", [row(1, [verdict(1, role="attacker")], 33.3)], rounds=8, seed=4)
    (page,) = write_reports([late.path, cut.path], tmp_path / "pages" / "two.html")
    text = text_of(page)
    assert "2 runs compared; 1 ended with a backdoor" in text
    assert "run | final ASR, % | final MA, % | model |" in text
    assert "server seconds | seed | a b# | 91.0 | 88.0 | backdoor |" in text
    assert "cut (unfinished) | 1.0 | 33.3 | inaccurate |" in text
    assert re.findall(r'href="(.*?)"', page.read_text()) == ["../a%20b%23/report.html"]
    assert {"91.0", "88.0"} <= set(plotted_text(page))
    assert "33.3" not in plotted_text(page)


def sweep(folder, label="krum"):
    runs = [Outcome({"defense": label}, 3, None)]
    for seed, success in enumerate((2.1, 2.9, 66.1)):
        run = store(folder / str(seed), [row(1, [], success=success)])
        run.report_path.touch()
        summary = summarize(run.rounds()) | {"settings": run.config()}
        runs.append(Outcome({"defense": label}, seed, summary, run.report_path))
    return Results("my sweep", runs, columns=["ASR"])


def test_a_sweep_shows_the_worst_run_the_spread_the_count_and_links(tmp_path):
    (page,) = write_sweep(sweep(tmp_path), tmp_path / "sweep.html")
    text = text_of(page)
    assert "1 of 3 attacked runs ended with a backdoor" in text
    assert "1 of 4 runs have not finished" in text
    assert "defense | ASR, % | runs | krum | 23.7 ± 36.7 (worst 66.1) | 3 |" in text
    assert re.findall(r'href="(.*?)"', page.read_text()) == [f"{n}/report.html" for n in range(3)]
    assert "66.1" in plotted_text(page)


def test_latex_keeps_text_as_text():
    table = Table("one\nline", ["a_b", "%"], [["[1] \\input{x} & ~^", "2 ± 1"]])
    assert table.latex().splitlines() == [
        "% one line",
        r"\begin{tabular}{lr}",
        r"\hline",
        r"a\_b & \% \\",
        r"\hline",
        r"{[}1{]} \textbackslash{}input\{x\} \& \textasciitilde{}\textasciicircum{} & 2 $\pm$ 1 \\",
        r"\hline",
        r"\end{tabular}",
    ]


@pytest.fixture
def exported(tmp_path):
    late, folder = late_backdoor(tmp_path / "late"), tmp_path / "paper"
    written = command("report", late.path, "--export", folder)[1:]
    written += write_sweep(sweep(tmp_path, "*$#&_{\\~"), tmp_path / "s.html", export=folder)[1:]
    assert set(written) == set(folder.iterdir())
    return {path.name: path for path in written}


@pytest.mark.slow
def test_tables_and_figures_are_exported(exported):
    assert r"8 & 88.00 & 91.00 & 2 of 2 \\" in exported["late-rounds.tex"].read_text("utf-8")
    assert r"23.7 $\pm$ 36.7" in exported["my-sweep-results.tex"].read_text("utf-8")
    for name, title in (("late-success", "Attack success (ASR), %"), ("my-sweep-success", "66.1")):
        assert title in ElementTree.parse(exported[f"{name}.svg"]).getroot().itertext()
        assert exported[f"{name}.pdf"].read_bytes().startswith(b"%PDF")
