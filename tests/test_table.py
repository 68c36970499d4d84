"""Labels, and the table in a terminal and in a notebook."""

from made_up import record, store

from runner.cli import main
from runner.present.labels import label
from runner.present.table import Row, as_html_table, as_text, console, print_table

ESCAPES = "\x1b[31mred\x1b[0m \x1b]0;title\x07 \x9b2J \r \u202e \ud800"
SPELLED = r"red \x1b]0;title\x07 \x9b2J \r \u202e \ud800"


def test_escape_codes_never_reach_the_terminal(tmp_path, capsys):
    broken = record(backend=ESCAPES, kernel=ESCAPES, status="error", reason=ESCAPES, notes=[ESCAPES], flags=[ESCAPES])
    print_table([Row.of(broken | {"metrics": {ESCAPES: 1}}, tmp_path, ["metrics"])])
    console().print(ESCAPES)
    for options in ([], ["--markdown"]):
        main(["compare", store(tmp_path, broken), str(tmp_path), *options])
    printed = capsys.readouterr().out
    assert printed.replace("\n", "").isprintable() and f"n=64: {SPELLED}" in printed


def test_files_of_one_name_keep_as_many_folders_as_tell_them_apart():
    paths = ["/home/me/a/src/mine.py:f", "/home/me/b/src/mine.py:f", "/home/me/a/src/mine.py:g", "src/mine.py:f"]
    names = ["a/src/mine.py:f", "b/src/mine.py:f", "mine.py:g", "src/mine.py:f"]
    records = [record(backend=path) for path in paths]
    assert [found.backend for found in label(records)] == names
    assert [line.split()[0] for line in as_text(records).splitlines()[-4:]] == names


def test_what_cases_share_is_said_once():
    fixed = {"kernel.metrics": "runner.references.op.ranges", "shape.batch": 1, "backend.knobs.stages": 2}
    records = [
        record(variant=fixed | {"kernel.options.causal": causal, "backend.knobs.tile": tile, "baseline": "peer"})
        for causal in (False, True)
        for tile in (64, 128)
    ]
    assert [line.split("  pass")[0].strip() for line in as_text(records).splitlines()[3:]] == [
        "op s bf16 metrics=ranges batch=1 stages=2",
        *("causal=false, against peer", "ours tile=64", "ours tile=128"),
        *("causal=true, against peer", "ours tile=64", "ours tile=128"),
    ]


def test_namesakes_are_told_apart():
    twins = [record(), record(), record(size=1)]
    assert [found.backend for found in label(twins, ["old", "new", "new"])] == ["ours (old)", "ours (new)", "ours"]
    resized = [record(size=size, variant={}) for size in (1, 2)]
    assert [found.case for found in label(resized)] == ["n=1", "n=2"]


def test_each_speedup_stands_under_its_own_baseline():
    lines = as_text([record(50, baseline="slow"), record(200, baseline="quick")]).splitlines()
    assert lines[-4].endswith("against slow") and "2.00×" in lines[-3]
    assert lines[-2].endswith("against quick") and "0.500×" in lines[-1]


def test_a_notebook_gets_a_table_in_which_text_stays_text():
    page = as_html_table([record(backend="<b>", flags=["unchecked"]), record(status="wrong", reason="<i>")])
    assert "<b>" not in page and "<i>" not in page and "&lt;i&gt;" in page
    assert ">unchecked</td>" in page and ">pass<" not in page and ">100 µs</td>" in page


def test_a_check_has_no_empty_columns_and_counts_its_edges():
    edges = [{"name": "a", "status": status} for status in ("pass", "pass", "unsupported")]
    checked = record(status="wrong", rel_l2=0.5, edges=edges, notes=["it also fails at b"])
    lines = as_text([checked]).splitlines()
    assert lines[2].split() == ["backend", "status", "rel_l2"] and lines[5].strip() == "edges: 2 pass, 1 unsupported"
    assert "note: op s bf16 ours n=64: it also fails at b" in lines
