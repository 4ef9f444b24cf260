import csv
import json
import os
import shutil

import pytest
from markdown_it import MarkdownIt
from records import entry, write_run

HOSTILE = (
    "=1+1 </pre></details><script>document.title='owned'</script><img src=x onerror=alert(1)> | [red]*a*[/] \x1b[2J"
)
SHOWN = HOSTILE.replace("\x1b", " ")


@pytest.fixture
def run(tmp_path):
    texts = dict.fromkeys(("id", "task", "model", "family", "reason", "completion"), HOSTILE.replace("\x1b", " "))
    hostile = entry("violation", fails=["EXC-01"], loose_pass=True, **texts | {"model": HOSTILE, "family": HOSTILE})
    others = [entry("pass", speedup=1.5, completion="right code"), entry("wrong", fails=["CMP-01"])]
    return write_run(tmp_path / "run", [hostile, *others])


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (chromium and driver):
        (pytest.fail if os.environ.get("KCONTRACT_NEEDS_BROWSER") else pytest.skip)(
            "needs chromium and chromedriver on the PATH"
        )
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync"]
    flags += ["disable-component-update", f"user-data-dir={tmp_path_factory.mktemp('profile')}"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


def assert_inert(browser):
    assert browser.title != "owned" and not browser.find_elements("css selector", "img")
    assert not browser.execute_script("return performance.getEntriesByType('resource')")
    assert not browser.get_log("browser")


def test_the_report_in_a_browser(kcontract, run, browser):
    kcontract("report", run)
    browser.get((run / "report.html").as_uri())
    assert_inert(browser)
    assert "That allclose accepts 50.0% (1 of 2)" in browser.find_element("css selector", "table").text

    def shown():
        return [each for each in browser.find_elements("css selector", "details") if each.is_displayed()]

    assert len(shown()) == 3
    browser.find_element("name", "loose").click()
    assert len(shown()) == 2
    browser.find_element("name", "gate").send_keys("EXC-01")
    (sample,) = shown()
    sample.find_element("css selector", "summary").click()
    assert sample.find_element("css selector", "pre").text == SHOWN
    browser.find_element("name", "text").send_keys("right code\n")
    assert not shown()


def test_the_leaderboard_in_a_browser(kcontract, run, browser, tmp_path):
    kcontract("leaderboard", run, "--out", tmp_path / "board")
    browser.get((tmp_path / "board" / "leaderboard.html").as_uri())
    assert_inert(browser)
    first, second = browser.find_elements("css selector", "tbody tr")
    assert first.text.startswith("1 run 25.0%") and "<script>" in second.text
    browser.set_window_size(400, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_text_from_a_sample_stays_text(kcontract, run, tmp_path):
    printed = kcontract("report", run, "--csv", tmp_path / "rows.csv", "--limit", 1).stdout
    printed += kcontract("leaderboard", run, "--out", tmp_path).stdout
    assert printed.count("[red]*a*[/]") == 2 and "\x1b" not in printed
    assert "The first 1 of 3 are listed" in (run / "report.html").read_text()
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig") as file:
        row = next(csv.DictReader(file))
    assert (row["id"], row["model"], row["EXC-01"]) == (f"'{SHOWN}", f"'{SHOWN}", "fail")
    tokens = MarkdownIt().enable("table").parse((tmp_path / "leaderboard.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert " ".join(SHOWN.split()) in [child.content for child in inline]
    assert json.loads((tmp_path / "leaderboard.json").read_text())["standings"][1]["model"] == HOSTILE
