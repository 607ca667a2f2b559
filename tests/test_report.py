"""Reports: what they say, that they open offline, and that others' text stays text."""

import base64
import json
import re
import shutil
from xml.etree import ElementTree

import pytest
import torch
from deployed import require
from flwr.serverapp.strategy import FedAvg
from helpers import ROOT, content, nudged, play_round, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.record import Records
from flwr_sepal import FLSAD, Defended, SetupError
from flwr_sepal.defense import Verdict
from flwr_sepal.defense.journal import Journal
from flwr_sepal.defense.records import RoundRecord
from flwr_sepal.models import cnn
from flwr_sepal.nn.weights import snapshot
from flwr_sepal.report.exhibits import Exhibits
from flwr_sepal.report.pages import write_reports, write_sweep
from flwr_sepal.report.story import Story
from flwr_sepal.store.folder import RunFolder

HOSTILE = "</td><script>document.title='broken'</script>$\\frac{\x00 猫"
SECTIONS = [
    "Triggers",
    "Verdicts",
    "The measurements",
    "Surrogate",
    "Features",
    "Attention",
    "Where",
]


@pytest.fixture(scope="module")
def both(tiny_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "both"
    return run(tiny_data, out, report=True, defense="suda+flsad", tensorboard=True)


@pytest.fixture
def copy(both, tmp_path):
    return RunFolder(shutil.copytree(both.path, tmp_path / "both"))


def headings(page):
    return re.findall(r"<h2>(.*?)</h2>", page.read_text("utf-8"))


def plotted_text(page):
    found = re.findall(r"image/svg\+xml;base64,([^\"]*)", page.read_text("utf-8"))
    return [
        text for svg in found for text in ElementTree.fromstring(base64.b64decode(svg)).itertext()
    ]


def rewrite_verdicts(folder, **changes):
    rows = [r | {"verdicts": [v | changes for v in r["verdicts"]]} for r in folder.rounds()]
    (folder.path / "rounds.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_run_writes_every_section_and_the_command_rebuilds_the_same_page(both, copy):
    shown = headings(both.report_path)
    assert [h[: len(start)] for h, start in zip(shown, SECTIONS, strict=True)] == SECTIONS
    assert {"real", "surrogate", "triggered", "Anomaly index of each update"} <= set(
        plotted_text(both.report_path)
    )
    copy.report_path.unlink()
    assert write_reports([copy.path]) == [copy.report_path]
    assert copy.report_path.read_bytes() == both.report_path.read_bytes()


def test_tensorboard_gets_each_round(both):
    events = EventAccumulator(str(both.path / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("scores/main_accuracy")}
    assert logged == pytest.approx({row["round"]: row["main_accuracy"] for row in both.rounds()})


def rejected(node, target=None, reason="odd"):
    trigger = {} if target is None else {"trigger": "t.png"}
    return {"node": node, "accepted": False, "reason": reason, "target": target} | trigger


@pytest.mark.parametrize(
    ("verdicts", "headline"),
    [
        ([{"node": 1, "accepted": True}], "No node was rejected"),
        ([rejected(1, 2)] * 2, "1 node rejected; it carries a trigger for class 2"),
        ([rejected(n, 2) for n in range(9)], "9 nodes rejected; they share a trigger for class 2"),
        ([rejected(1), rejected(2)], "2 nodes rejected; the usual reason: odd"),
        (
            [rejected(1, 0), rejected(2, 0), rejected(3, 2), rejected(4)],
            "4 nodes rejected; 2 of them share a trigger for class 0 (cat), "
            "and there are triggers for 1 other target",
        ),
    ],
)
def test_the_headline(verdicts, headline):
    rows = [{"round": 1, "verdicts": verdicts}]
    assert Story("", "", rows, {}, Exhibits(classes=["cat", "1", "2"])).headline() == headline


def test_a_backdoor_that_got_in_is_the_first_thing_said(tiny_data, tmp_path):
    folder = run(tiny_data, tmp_path / "open", attackers=4, attack="poison", poison_ratio=0.9)
    (page,) = write_reports([folder.path])
    assert '<h1><span class="alarm">The backdoor got in.' in page.read_text()


def test_an_unfinished_run_of_format_1_has_a_report(tmp_path):
    (page,) = write_reports([ROOT / "tests/stored/format-1/run"], tmp_path / "old.html")
    assert "This is unfinished: 1 of" in page.read_text()


def test_runs_are_compared_by_the_settings_that_differ(both, tiny_data, tmp_path):
    other = run(tiny_data, tmp_path / "both", seed=4)
    (page,) = write_reports([both.path, other.path], tmp_path / "two.html")
    assert "<th>run</th><th>seed</th><th>defense</th><th>rounds done" in page.read_text()
    assert {"fedavg", "suda+flsad", str(both.path)} <= set(plotted_text(page))


def test_a_sweep_gets_a_heat_map(tmp_path):
    results = Records("arena").results({"defense": ["krum"], "scenario": ["poison", "blend-30"]})
    write_sweep(results, tmp_path / "sweep.html")
    success = results.scenarios["poison"]["krum"][1]["attack_success_rate"]
    assert {"krum", "blend-30", f"{success:.1f}"} <= set(plotted_text(tmp_path / "sweep.html"))


def test_wrong_folders_and_targets_are_refused(copy, tmp_path):
    with pytest.raises(SetupError, match="no run folder"):
        write_reports([tmp_path])
    with pytest.raises(SetupError, match=r"must end in \.html"):
        write_reports([copy.path], copy.model_path)
    (copy.path / "rounds.jsonl").write_text("{}\n")
    with pytest.raises(SetupError, match="damaged"):
        write_reports([copy.path])


def test_a_folder_from_elsewhere_cannot_pull_other_files_into_its_report(copy, tmp_path):
    (tmp_path / "secret.png").write_bytes(b"a secret")
    (copy.path / "triggers/link.png").symlink_to(tmp_path / "secret.png")
    for name in ("../secret.png", "triggers/link.png"):
        rewrite_verdicts(copy, accepted=False, trigger=name)
        assert b"a secret" not in [each["png"] for each in Story.read(copy).recovered()]


def test_defended_reports_without_ground_truth(tmp_path):
    model, clean = cnn((1, 12, 12), 3), (torch.rand(30, 1, 12, 12), torch.arange(30) % 3)
    defense = FLSAD(survey_steps=1, cycles=1, recovery_steps=1, distillation_steps=1)
    options = {"input_shape": (1, 12, 12), "defense": defense, "clean_data": clean}
    strategy = Defended(FedAvg(), model=model, **options)
    with pytest.raises(SetupError, match="before the first round"):
        strategy.write_report(tmp_path / "early.html")
    play_round(strategy, snapshot(model), {2**63 + 5: content(nudged(model)), 7: content({})})
    strategy.write_report(page := tmp_path / "new" / "report.html")
    assert [heading.split()[0] for heading in headings(page)] == [
        name for name in SECTIONS if name not in ("The measurements", "Surrogate")
    ]
    assert "1 node rejected" in page.read_text()
    assert "ASR" not in page.read_text()


def test_the_journal_is_bounded():
    journal = Journal()
    for number in range(600):
        journal.add(RoundRecord(number, {1: Verdict(False, trigger=torch.rand(1, 4, 4))}, True), {})
    assert (len(journal.rows), len(journal.pictures)) == (500, 64)
    assert journal.rows[-1]["verdicts"][0]["trigger"] in journal.pictures


@pytest.fixture
def browser(monkeypatch):
    from selenium import webdriver

    require(shutil.which("chromedriver"), "Chromium and its driver")
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "no-sandbox", "no-proxy-server", "disable-dev-shm-usage"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE localhost")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


@pytest.mark.parametrize("width", [420, 1200])
def test_a_browser_shows_it_all_offline_and_runs_nothing(browser, copy, width):
    rewrite_verdicts(copy, accepted=False, reason=HOSTILE, trigger=None)
    browser.set_window_size(width, 900)
    browser.get(write_reports([copy.path])[0].as_uri())
    widths, fetched, overflows = browser.execute_script(
        "return [[...document.images].map(image => image.naturalWidth),"
        "performance.getEntriesByType('resource').length,"
        "document.documentElement.scrollWidth > innerWidth]"
    )
    assert len(widths) > 10
    assert all(widths)
    assert (browser.title, fetched, overflows) == ("Sepal: both", 0, False)
    assert "<script>" in browser.find_element("tag name", "h1").text
    assert not browser.get_log("browser")
