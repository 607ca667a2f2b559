"""Reports in a real browser: offline, on a phone, to a screen reader, and on paper."""

import base64
import re
import shutil

import pytest
from deployed import require
from made_up_runs import consortium, late_backdoor, long_run, row, store, verdict
from test_report_text import sweep

from flwr_sepal.report.pages import write_reports, write_sweep

HOSTILE = "</td><script>document.title='broken'</script>$\\frac{\x00 猫" * 3


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    require(shutil.which("chromedriver"), "Chromium and its driver")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "no-sandbox", "no-proxy-server", "disable-dev-shm-usage"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE localhost")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "localhost,127.0.0.1")
        with webdriver.Chrome(options, service) as driver:
            yield driver


@pytest.fixture(scope="module")
def pages(browser, tmp_path_factory):
    home = tmp_path_factory.mktemp("pages")
    late, long = late_backdoor(home / "late"), long_run(home / "long", 2**63)
    rows = [row(1, [verdict(1, "excluded", reason=HOSTILE)], repair={HOSTILE: HOSTILE})]
    odd = store(home / "odd", rows, defense=HOSTILE)
    written = write_reports([late.path, long.path, odd.path], home / "comparison.html")
    written += write_sweep(sweep(home / "runs", HOSTILE), home / "sweep.html")
    written += write_reports([long.path], home / "site.html", node=str(2**63))
    sites = consortium(home / "sites")
    written += write_reports([sites.path], home / "named.html", node="St. Anne's")
    for folder in (late, long, odd, sites):
        written += write_reports([folder.path], home / f"{folder.path.name}.html")
    return {page.stem: page for page in written}


def show(browser, page, width):
    screen = {"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(page.as_uri())
    browser.execute_script("for (const d of document.querySelectorAll('details')) d.open = true")


@pytest.mark.parametrize("width", [390, 1200])
@pytest.mark.parametrize(
    "name", ["late", "long", "odd", "site", "sites", "named", "comparison", "sweep"]
)
def test_a_page_fits_is_legible_and_runs_nothing(browser, pages, name, width):
    show(browser, pages[name], width)
    images, fetched, overflows = browser.execute_script(
        "return [[...document.images].map(i => [i.currentSrc, i.width, i.naturalWidth]),"
        "performance.getEntriesByType('resource').length,"
        "document.documentElement.scrollWidth > innerWidth]"
    )
    assert (browser.title[:6], fetched, overflows) == ("Sepal:", 0, False)
    assert not browser.get_log("browser")
    assert images
    for source, shown, natural in images:
        assert natural
        if source.startswith("data:image/svg"):
            svg = base64.b64decode(source.partition(",")[2]).decode()
            scale = shown / float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1])
            assert scale * min(map(float, re.findall(r"font[^;\"]*?([\d.]+)px", svg))) >= 10.5


@pytest.mark.parametrize("name", ["long", "site", "comparison", "sweep"])
def test_a_screen_reader_gets_names_and_headed_tables(browser, pages, name):
    show(browser, pages[name], 390)
    tree = browser.execute_cdp_cmd("Accessibility.getFullAXTree", {})["nodes"]
    named = [(n["role"]["value"], n.get("name", {}).get("value")) for n in tree if not n["ignored"]]
    assert {"main", "image", "table", "columnheader", "rowheader"} <= {role for role, _ in named}
    assert all(text for role, text in named if role in ("image", "link", "region", "columnheader"))


def test_the_first_screen_of_a_phone_has_the_result(browser, pages):
    for name, tag, text in (
        ("late", "h1", "The final model has a backdoor"),
        ("comparison", "td", "91.0"),
        ("sweep", "td", "23.7 ± 36.7 (worst 66.1)"),
    ):
        show(browser, pages[name], 390)
        first = browser.find_element("tag name", tag)
        assert first.text == text
        assert first.rect["x"] + first.rect["width"] <= 390
        assert first.rect["y"] + first.rect["height"] <= 844


def test_a_nodes_link_leads_to_its_picture(browser, pages):
    show(browser, pages["long"], 390)
    browser.find_element("link text", "trigger B").click()
    assert browser.find_element("css selector", ":target").text.endswith(f"node {2**63 + 1}")


@pytest.mark.parametrize(("name", "rounds"), [("site", 300), ("named", 6)])
def test_a_sites_page_prints_whole(browser, pages, name, rounds):
    show(browser, pages[name], 700)  # A4, less its margins
    hidden = (
        "return [...document.querySelectorAll('main *')].filter(e => e.scrollWidth > 700).length"
    )
    assert not browser.execute_script(hidden)
    assert len(browser.find_elements("css selector", "tbody tr")) == rounds
    assert not browser.find_elements("tag name", "details")
