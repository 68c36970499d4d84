"""Cases compile side by side, and nothing compiles while one has the device."""

import json

import pytest
import torch
from harness import TOY, run, trial

pytestmark = pytest.mark.slow

# Each "compiler" is a process of its own that leaves a trail of times, as nvcc would be.
MINE = """
import json, os, subprocess, sys, time

COMPILER = "import time, sys\\nfor _ in range(int(sys.argv[1])):\\n    print(time.time(), flush=True); time.sleep(0.02)"
compiled = set()

def prepare(x, ticks):
    if not ticks and not os.path.exists("failed"):
        open("failed", "w")
        os.abort()
    if ticks not in compiled:
        compiled.add(ticks)
        with open(f"ticks_{ticks}", "a") as trail:
            subprocess.run([sys.executable, "-S", "-c", COMPILER, str(ticks)], stdout=trail, start_new_session=True)
        return lambda x: x * 2

    def timed(x):
        with open("calls", "a") as file:
            print(json.dumps([ticks, time.time()]), file=file)
        time.sleep(0.03)
        return x * 2

    return timed
"""


def test_a_log_says_that_cases_are_compiling(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    knobs = ["+backend.ticks=200,201", "backend.compile_ahead=true", "compile_workers=2"]  # four seconds each
    done = run(tmp_path, *TOY, "impl=mine.py:prepare", *knobs, "-m")
    assert done.code == 0 and "[0/2] toy mine.py:prepare: compiling" in done.err


def test_a_quick_case_does_not_wait_for_a_slow_compiler_which_pauses_meanwhile(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    knobs = ["+backend.ticks=200,25,0", "backend.compile_ahead=true", "compile_workers=3"]
    done = run(tmp_path, *TOY, "impl=mine.py:prepare", *knobs, "-m")
    by_ticks = {record["knobs"]["ticks"]: record for record in done.records}
    assert done.code == 0 and list(by_ticks) == [200, 25, 0]
    assert max(done.records, key=lambda record: record["finished"]) == by_ticks[200]
    assert by_ticks[0]["status"] == "pass"  # its head start crashed, and it began again

    slow, quick = ([float(line) for line in (tmp_path / f"ticks_{n}").read_text().split()] for n in (200, 25))
    assert (len(slow), len(quick)) == (200, 25)  # each was compiled once
    calls = [when for ticks, when in map(json.loads, (tmp_path / "calls").read_text().splitlines()) if ticks == 25]
    assert slow[0] < calls[0] < calls[-1] < slow[-1] and not [tick for tick in slow if calls[0] < tick < calls[-1]]
    assert 200 * 0.02 < by_ticks[200]["setup_s"] < slow[-1] - slow[0] + 2 - (calls[-1] - calls[0])


def test_a_compiler_that_hangs_times_out_once(tmp_path):
    done = run(tmp_path, *TOY, "impl=toy:hangs", "backend.compile_ahead=true", "timeout=2")
    (record,) = done.records
    assert (record["status"], record["phase"]) == ("timeout", "setup ahead")


def test_a_backward_with_no_oracle_gets_the_upstream_strides_of_one_that_is_checked():
    """cuDNN's backward is kept for the strides that it saw first, and is wrong for any others."""
    strides = set()

    def by_columns(x):
        out = 2 * x.mT.contiguous().mT
        if out.requires_grad:
            out.register_hook(lambda upstream: strides.add(upstream.stride()))
        return out

    for reference in (None, lambda x: 2 * x):
        record = trial(by_columns, lambda: [torch.randn(9, 16)], reference, torch.device("cpu"), backward=True)
        assert record["status"] == "pass", record["reason"]
    assert strides == {(16, 1)}
