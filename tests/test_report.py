import csv
import json
import os
import shutil

import pytest
import torch
from harness import wait_until
from made_up import ENV, LAUNCH, record, store
from PIL import Image

from runner.checking.error_map import save_error_map
from runner.cli import main

pytestmark = pytest.mark.slow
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


def show(browser, folder, *records, width=1440):
    assert main(["report", store(folder, *records), "-o", str(folder / "report.html")]) == 0
    size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.get((folder / "report.html").as_uri())


def boxes(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.getBoundingClientRect().toJSON())"
    return browser.execute_script(script, selector)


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
    for chart in ("scaling", "roofline"):
        assert len(wait_until(lambda chart=chart: texts(browser, f"#{chart} .scatterlayer .point"), 20)) == 6
        assert HOSTILE in texts(browser, f"#{chart} .legendtext")
    assert len(texts(browser, "#speedups .bar")) == 6 and f"{HOSTILE} against peer" in texts(browser, "#speedups .who")
    assert len(texts(browser, "#speedups .whisker")) == 6 and "Test GPU" in texts(browser, "#environment dd")
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth)") == [8]
    click(browser, "//option[.='peak memory']")
    assert texts(browser, "#speedups .figure") == ["10.0 MiB"] * 6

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


def test_losses_come_first_and_each_kernel_has_its_own_scale(browser, tmp_path):
    near = [record(100 / (1.05 + size / 100), size=size + 1, kernel="near") for size in range(40)]
    far = record(100 / 70, kernel="far", baseline="eager")
    loss = record(100 / 0.75, kernel="last", tflops=None, wall_us=1, baseline_wall_us=9)
    tie = record(kernel="level")
    alone = record(kernel="near", size=99, speedup=None, baseline=None, notes=["baseline peer is oom: too large"])
    show(browser, tmp_path, *near, alone, far, tie, loss)
    assert texts(browser, "#overview h3") == ["No case failed", "1 loss", "1 tie", "41 wins"]
    assert [line.strip() for line in texts(browser, ".match")] == [
        "0.750×last ours against peer",
        "1.00×level ours against peer",
        "1.05–1.44×near ours against peer (40 cases)",
        "70.0×far ours against eager",
    ]
    assert texts(browser, "#speedups .figure")[-3:] == ["70.0×", "1.00×", "0.750×"]
    assert boxes(browser, "#speedups .bar")[39]["width"] > 300
    assert texts(browser, ".why") == ["baseline peer is oom: too large"] == texts(browser, "td.baseline small")
    assert texts(browser, ".shares .label") == ["last"]  # which has no FLOP count
    browser.find_element("id", "search").send_keys("eager")
    wait_until(lambda: texts(browser, "td.kernel") == ["far"], 20)


def test_doubts_are_at_the_top_and_explained(browser, tmp_path):
    readings = {"throttling": [], "temperature_c": 50}
    records = [
        record(flags=["disturbed"], env=ENV | readings, wall_us=900, baseline_wall_us=200, speedup=2, speedup_low=1.9),
        record(flags=["disturbed", "weak"], notes=["labels is not seen"], sweep="later", env=ENV | {"copy_gbps": 3010}),
        record(size=1, flags=["unchecked"], mode="fwdbwd", count=3),
    ]
    show(browser, tmp_path, *records)
    assert texts(browser, "#summary") == ["3 cases: 2 pass, 1 unchecked. 3 in doubt. Test GPU"]
    assert "2 of 3 timed cases are disturbed: another process" in texts(browser, "#warnings p")[0]
    assert len(texts(browser, "#speedups .doubtful .bar")) == 3 and texts(browser, ".remarks") == ["labels is not seen"]
    assert texts(browser, "#trust .chip") == ["disturbed", "weak", "unchecked", "slower_on_wall"]
    assert texts(browser, "td.backend") == ["ours (sweep 1)", "ours (sweep 2)", "ours"]
    assert len(texts(browser, "#environment .card")) == 1 and "3000 to 3010" in texts(browser, "#environment dd")
    assert texts(browser, "td.interval") == ["±1.0%"] * 3 and texts(browser, "td.variant")[-1] == "fwdbwd n=1"
    assert any("300 µs in total" in line for line in texts(browser, "#overview p"))
    click(browser, "//tr[@class='case']")
    assert "temperature_c 50" in texts(browser, ".details dd")


@pytest.mark.parametrize("width", [1440, 390])
def test_series_are_distinct_and_long_labels_crush_nothing(browser, tmp_path, width):
    path = "/home/me/" + "a_long_folder/" * 9 + "a_long_file_name" * 3 + ".py:attention"
    records = [
        record(
            size, size=size, backend=backend, dtype=dtype, variant={"shape.n": size, "kernel.options.causal": causal}
        )
        | {"flags": ["disturbed", "host_bound"], "command": path}
        for backend in ("cute", "cuda", path)
        for dtype in ("bf16", "fp32")
        for causal in (False, True)
        for size in (128, 256)
    ]
    show(browser, tmp_path, *records, width=width)
    wait_until(lambda: len(texts(browser, ".js-plotly-plot")) == 2, 20)
    looks = browser.execute_script(
        "return document.querySelector('#scaling .plot').data.map(t => JSON.stringify(t.line))"
    )
    assert len(set(looks)) == len(set(texts(browser, "#scaling .legendtext"))) == 12
    assert "cuda causal=true fp32" in texts(browser, "#scaling .legendtext")
    assert texts(browser, "td.backend")[2] == "a_long_file_name" * 3 + ".py:attention"
    assert min(box["width"] for box in boxes(browser, ".nsewdrag, .row .track")) > 200
    click(browser, "//tr[@class='case']")
    assert max(box["right"] for box in boxes(browser, "td, .details *, .figure, .legend li")) <= width


def test_from_a_failure_to_its_cause_by_keyboard(browser, tmp_path):
    ratios = torch.zeros(2, 3, 500, 64)
    ratios[1, 2, 499, 16] = 50
    save_error_map(ratios, tmp_path / "map.png")
    assert sum(count for count, (red, _, blue) in Image.open(tmp_path / "map.png").getcolors() if red > blue + 100) > 25
    (tmp_path / "case.log").write_text("early\n" + "noise\n" * 999 + f"\x1b[31mSegmentation fault\x1b[0m {HOSTILE}\n")
    edges = [{"name": "rows=1", "status": "pass"}, {"name": "rows=7", "status": "wrong", "command": "rerun 7"}]
    wrong = record(status="wrong", error_map="map.png", edges=edges)
    show(browser, tmp_path, wrong, record(size=1, status="crash", log="case.log", command=HOSTILE))
    browser.find_element("css selector", "#overview summary").send_keys("\n")
    ((marker,), (picture,)) = wait_until(lambda: boxes(browser, ".marker"), 20), boxes(browser, ".map img")
    assert marker["left"] + marker["width"] / 2 == pytest.approx(picture["left"] + picture["width"] * 16.5 / 64, abs=1)
    assert marker["top"] + marker["height"] / 2 == pytest.approx(picture["bottom"], abs=1)
    assert texts(browser, ".map .y")[-1] == "1,2,499" and texts(browser, ".map .x") == ["0", "16", "32", "48", "63"]
    assert texts(browser, ".details .list p") == ["wrong rows=7", "pass rows=1"] and texts(browser, "code") == [
        "rerun 7"
    ]

    browser.find_elements("css selector", "tr.case")[1].send_keys("\n")
    (tail,) = texts(browser, "#cases pre")
    assert tail.endswith(f"\nSegmentation fault {HOSTILE}") and "early" not in tail
    click(browser, "//table//button[.='Copy command']")
    browser.find_element("id", "search").send_keys("\ue009v")  # Ctrl-V
    assert browser.find_element("id", "search").get_attribute("value") == HOSTILE


def test_the_view_lives_in_the_url(browser, tmp_path):
    records = [record(size, size=size, kernel="ab"[size % 2], gbps=1000.0 - size) for size in range(1, 251)]
    show(browser, tmp_path, *records)
    click(browser, "//select[@name='kernel']/option[.='b']")
    click(browser, "//th[.='GB/s']")
    click(browser, "//button[.='Next']")
    assert 0 <= boxes(browser, "tr.case")[0]["top"] < 450
    address = browser.current_url
    browser.get("about:blank")
    browser.back()
    assert address.endswith("#kernel=b&sort=gbps&page=2") and set(texts(browser, "td.kernel")) == {"b"}
    assert texts(browser, "td.gbps")[:2] == ["951", "953"]
    for _ in range(3):
        browser.back()
    wait_until(lambda: texts(browser, "#place")[0].startswith("1 to 100 of 250"), 20)
    assert browser.find_element("name", "kernel").get_attribute("value") == ""
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []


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


def test_nor_logs(tmp_path):
    (tmp_path / "private.log").write_text("a secret")
    assert main(["report", store(tmp_path / "sweep", record(status="crash", log="../private.log"))]) == 0
    assert "a secret" not in (tmp_path / "sweep" / "report.html").read_text()


def test_launches_are_drawn_on_a_timeline_that_backends_share(browser, tmp_path):
    launches = [LAUNCH | {"name": HOSTILE, "us": 20}, LAUNCH | {"start_us": 60, "us": 40}]
    ours = record(launches=launches, diagnosis=HOSTILE)
    show(browser, tmp_path, ours, record(backend="peer", launches=[LAUNCH | {"us": 50}]))
    first, second, peer = boxes(browser, "#launches .bar")
    assert (second["width"] / first["width"], peer["width"] / first["width"]) == pytest.approx((2, 2.5), abs=0.02)
    assert (second["left"] - first["right"]) / first["width"] == pytest.approx(2, abs=0.02)
    assert texts(browser, "#launches .diagnosis") == [f"Diagnosis: {HOSTILE}."] and not texts(browser, "#tuning")


def test_a_search_is_plotted_against_each_knob(browser, tmp_path):
    def candidate(latency, block, style):
        variant = {"backend.knobs.block": block, "backend.knobs.style": style}
        return record(latency, id=f"search-{latency}", task="candidate", variant=variant)

    tuning = {"space": {"block": [1, 2], "style": ["plain", HOSTILE]}, "winner": {"block": 2, "style": HOSTILE}}
    search = record(50, id="search", task="tune", tuning=tuning | {"size": 4, "statuses": {"pass": 3}})
    show(browser, tmp_path, candidate(90, 1, "plain"), candidate(70, 2, "plain"), candidate(50, 2, HOSTILE), search)
    wait_until(lambda: len(texts(browser, "#tuning .point")) == 6, 30)
    assert len(texts(browser, "#speedups details")) == 1
    assert texts(browser, "#tuning .xtick") == ["1", "2", "plain", HOSTILE]
    script = "return document.querySelector('#tuning .plot').data.map(trace => [trace.x, trace.y])"
    assert browser.execute_script(script) == [[["1", "2"], [90, 70]], [["2"], [50]]]
