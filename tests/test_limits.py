"""What is refused for its size, and what a case cannot do to the machine."""

import os
import signal
import time

import psutil
import pytest
from harness import FIXTURES, TOY, finish, impls, is_alive, run, start, wait_until
from test_planning import plan, refusal  # noqa: F401

from runner.execute.case_log import KEPT, CappedLog
from runner.records import provenance

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("seed=range(0,4,0)", "a step other than 0"),
        ("sampling.budget_s=range(0,1,0.0)", "a step other than 0"),
        ("seed=range(0,inf)", "range(0,inf)"),
        ("seed=shuffle(range(100000000))", "100,000,000 cases"),
        ("seed=range(1000) shape.rows=range(1,501)", "1,000,000 cases"),
        ("shape.rows=range(1,1001) shape.columns=range(2,2002,2) backend=add", "a sweep may have 100,000"),
        (f"show={'[' * 3000}", "cannot read"),
    ],
)
def test_too_many_cases(refusal, arguments, words):  # noqa: F811
    assert words in refusal("-cd", FIXTURES, "kernel=toy", "-m", *arguments.split())


def test_planning_grows_in_step_with_an_axis():
    def seconds(count):
        started = time.process_time()
        assert len(plan("kernel=toy", "backend=add", f"seed=range({count})")) == count
        return time.process_time() - started

    assert seconds(12_000) < 20 * seconds(1000)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("rows: &a [*a]\n", "mine.yaml:1: *a is inside the node that it stands for"),
        ("rows: &a {<<: *a}\n", "is inside"),
        (f"rows: {'[' * 5000}{']' * 5000}\n", "nested more than 32 deep"),
        ("".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9 * bool(n)}1]\n" for n in range(10)), "more than 10,000"),
        (f"rows: '{'x' * 2**20}'\n", "at most 1 MiB"),
        ("defaults: [mine]\n", "includes itself"),
    ],
    ids=["list", "merge", "deep", "aliases", "large", "defaults"],
)
def test_yaml_without_end(refusal, tmp_path, text, words):  # noqa: F811
    (tmp_path / "shape").mkdir()
    (tmp_path / "shape" / "mine.yaml").write_text(text)
    assert words in refusal("-cd", FIXTURES, "-cd", tmp_path, "kernel=toy", "shape=mine")
    assert plan("kernel=toy", "shape=wide", folders=[FIXTURES, tmp_path])


def test_a_log_keeps_its_start_and_its_end(tmp_path):
    log = CappedLog(str(tmp_path / "log"))
    for piece in (b"first", *[b"." * 2**16] * 200, b"last"):
        log.write(piece)
    log.close()
    kept = (tmp_path / "log").read_bytes()
    assert kept.startswith(b"first") and kept.endswith(b"last") and b"bytes left out" in kept
    assert len(kept) < 2 * KEPT + 100


def test_an_import_that_hangs_and_a_flood_of_output_are_both_bounded(tmp_path):
    (tmp_path / "stuck.py").write_text("import time\ntime.sleep(600)\n")
    (tmp_path / "loud.py").write_text("def f(x):\n    while True:\n        print('x' * 4000)\n")
    done = run(tmp_path, *TOY, "impl=stuck:f,loud.py:f", "timeout=1.5", "out=sweep", "-m")
    assert [record["status"] for record in done.records] == ["timeout"] * 2
    assert max(log.stat().st_size for log in tmp_path.glob("sweep/cases/*.log")) < 2 * KEPT + 1000


@pytest.mark.parametrize("generation", ["supervisor", "server"])
def test_killing_what_forked_a_case_leaves_none_of_its_processes(tmp_path, generation):
    process = start(tmp_path, *TOY, impls("hangs", "double"), "timer=none", "-m")
    wait_until((tmp_path / "pids").exists)
    supervisor, *descendants = map(int, (tmp_path / "pids").read_text().split())
    os.kill(supervisor if generation == "supervisor" else psutil.Process(supervisor).ppid(), signal.SIGKILL)
    done = finish(process, tmp_path)
    assert [record["status"] for record in done.records] == ["crash", "pass"] and not any(map(is_alive, descendants))


def test_a_source_written_after_it_was_loaded_is_not_taken_for_what_ran(tmp_path, monkeypatch):
    (source := tmp_path / "edited_meanwhile.py").write_text("GAIN = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    time.sleep(0.02)
    started = time.time()
    __import__("edited_meanwhile")
    assert provenance.loaded_sources(started)[str(source)] == provenance.file_digest(source)
    time.sleep(0.02)
    source.write_text("GAIN = 2\n")
    assert provenance.loaded_sources(started)[str(source)] != provenance.file_digest(source)
