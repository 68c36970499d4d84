import pytest
from made_up import ENV, record, store

from runner.cli import main


@pytest.fixture
def compared(tmp_path, capsys):
    def compare(old, new, *options):
        code = main(["compare", store(tmp_path / "old", *old), store(tmp_path / "new", *new), *options])
        return code, "".join(capsys.readouterr())

    return compare


@pytest.mark.parametrize(
    ("new", "code", "words"),
    [
        (record(102), 0, "1 same"),
        (record(80), 0, "1 faster"),
        (record(120), 1, "1 slower"),
        (record(120, spread=0.3), 0, "1 ambiguous"),
        (record(105), 0, "1 ambiguous"),
        (record(120, flags=["disturbed"]), 0, "1 ambiguous"),
        (record(500, flags=["unsettled"]), 1, "1 slower"),
        (record(80, peak_mib=12.0), 1, "memory 10 → 12 MiB"),
        (record(rel_l2=3e-3), 1, "error 1.0e-03 → 3.0e-03"),
        (record(rel_l2=1.5e-3, seed=4), 0, "1 same"),
        (record(status="wrong"), 1, "pass → wrong"),
        (record(status="unsupported"), 1, "pass → unsupported"),
    ],
)
def test_verdicts(compared, new, code, words):
    result = compared([record()], [new])
    assert result[0] == code and words in result[1]


def test_the_minimum_effect_is_an_option(compared):
    assert compared([record()], [record(120)], "--min-effect", "30")[0] == 0
    assert compared([record(spread=0.001)], [record(103, spread=0.001)], "--min-effect", "1")[0] == 1


def test_cases_that_come_go_and_stay_broken(compared):
    old = [record(), record(size=1), record(size=2, status="crash"), record(size=3, status="wrong")]
    new = [record(), record(size=2), record(size=3, status="wrong"), record(size=4)]
    code, text = compared(old, new)
    assert code == 0 and all(f"1 {verdict}" in text for verdict in ("same", "fixed", "wrong", "new", "missing"))
    assert compared(old, new, "--strict")[0] == compared(old, [*new, record(size=5, status="oom")])[0] == 1


def test_one_impl_is_compared_with_another(compared):
    assert compared([record(backend="a.py:f", impl="a")], [record(200, backend="b.py:f", impl="b")])[0] == 1


@pytest.mark.parametrize(
    ("new", "words"),
    [
        (record(env=ENV | {"gpu": "Other GPU"}), "Test GPU before and Other GPU now"),
        (record(env=ENV | {"timer": "events"}), "across timers"),
        (record(size=1), "no case in common"),
        (record(schema=99), "newer than this runner"),
        ({"latency": 3}, "results.jsonl:1: not a record"),
    ],
)
def test_refusals(compared, new, words):
    code, text = compared([record()], [new])
    assert code == 2 and words in text and len(text.splitlines()) == 1


def test_markdown_keeps_names_as_text(compared):
    code, text = compared([record(backend="a|<b>*")], [record(150, backend="a|<b>*")], "--markdown")
    assert code == 1 and text.startswith("**1 of 1 cases regressed.**") and r"a\|&lt;b&gt;\* n=64 | slower |" in text
