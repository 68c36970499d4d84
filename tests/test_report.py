import csv
import json
import os
import shutil

import pytest
from harness import wait_until
from made_up import record, store
from PIL import Image

from runner.cli import main

HOSTILE = "=1+</script><img src=x onerror=document.title='hit'><a href='x'>|%{y}"


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "disable-dev-shm-usage", "window-size=1400,1000"] + ["no-sandbox"] * (
        os.geteuid() == 0
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def click(browser, xpath):
    browser.find_element("xpath", xpath).click()


@pytest.fixture
def sweep(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "map.png")
    sizes = [
        record(size * factor, size=size, backend=name)
        for size in (64, 128, 256)
        for name, factor in (("ours", 1), (HOSTILE, 3))
    ]
    wrong = record(backend="broken", status="wrong", reason=HOSTILE, error_map="map.png")
    assert main(["report", store(tmp_path, *sizes, wrong)]) == 0
    return tmp_path


def test_the_page(browser, sweep):
    browser.get((sweep / "report.html").as_uri())
    assert texts(browser, "#summary") == ["7 cases: 6 pass, 1 wrong. Test GPU"]
    for chart in ("speedups", "memory", "scaling", "roofline"):
        assert len(wait_until(lambda chart=chart: texts(browser, f"#{chart} .scatterlayer .point"), 20)) == 6
        assert HOSTILE in texts(browser, f"#{chart} .legendtext")
    assert len(texts(browser, "#speedups .xerror")) == 6 and "Test GPU" in texts(browser, "#environment dd")
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth)") == [8]

    for _ in range(2):
        click(browser, "//th[.='latency']")
    assert texts(browser, "tr.case td:nth-child(7)") == [
        "768 µs",
        "384 µs",
        "256 µs",
        "192 µs",
        "128 µs",
        "64.0 µs",
        "",
    ]
    click(browser, "//select[@name='status']/option[.='wrong']")
    click(browser, "//tr[@class='case']")
    assert len(texts(browser, "tr.case")) == 1 and HOSTILE in texts(browser, ".details dd")

    assert browser.title == "Kernel report" and not texts(browser, "a")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []


def test_a_stacked_bar(browser, tmp_path):
    store(tmp_path, record(100, size=1), record(300, size=2), record(500, size=2, backend=HOSTILE))
    parts = [
        {"name": "first", "times": 2, "cases": {"ours": ["ours-1"]}},
        {"name": "second", "times": 1, "cases": {"ours": ["ours-2"], "theirs": [f"{HOSTILE}-2"]}},
    ]
    manifest = {"name": "sweep", "breakdown": {"stacks": ["ours", "theirs"], "parts": parts}}
    (tmp_path / "sweep.json").write_text(json.dumps(manifest))
    assert main(["report", str(tmp_path)]) == 0
    browser.get((tmp_path / "report.html").as_uri())
    assert wait_until(lambda: texts(browser, "#breakdown-0 .legendtext"), 20) == ["first ×2", "second"]
    assert texts(browser, "#breakdown-0 tr:last-child td") == ["sum of parts", "500 µs", "500 µs"]
    assert "a sum of parts" in texts(browser, "#breakdown-0 h2")[0] and browser.title == "Kernel report"


def test_5000_cases_from_two_sweeps(browser, tmp_path):
    records = [
        record(size + 9.0 * number, size=size, backend=f"b{number}") for size in range(1, 501) for number in range(5)
    ]
    page = tmp_path / "both.html"
    assert main(["report", store(tmp_path / "a", *records), store(tmp_path / "b", *records), "-o", str(page)]) == 0
    browser.get(page.as_uri())
    click(browser, "//button[.='Next']")
    assert len(texts(browser, "tr.case")) == 100 and texts(browser, "#place")[0].startswith("101 to 200 of 5000")
    browser.find_element("id", "search").send_keys("n=499 op b3")
    wait_until(lambda: len(texts(browser, "tr.case")) <= 10, 20)
    assert page.stat().st_size < 16 * 2**20


def test_csv_and_markdown_keep_text_as_text(sweep):
    with (sweep / "report.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert rows[1]["backend"] == rows[-1]["reason"] == f"'{HOSTILE}"
    assert (rows[0]["latency_us"], rows[0]["dims.n"], rows[-1]["latency_us"]) == ("64", "64", "")
    table = (sweep / "report.md").read_text().split("\n\n")[0]
    assert "<" not in table and {line.replace(r"\|", "").count("|") for line in table.splitlines()} == {10}


def test_a_record_cannot_pull_in_files_from_elsewhere(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "private.png")
    assert main(["report", store(tmp_path / "sweep", record(status="wrong", error_map="../private.png"))]) == 0
    assert '"picture": null' in (tmp_path / "sweep" / "report.html").read_text()
