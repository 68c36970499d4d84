"""Two ways into the runner: one trial in this process, or the whole command in another."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from runner.measure.spec import Backend, Conditions, Operator, Recipe, Sampling
from runner.measure.trial import Trial
from runner.records.schema import new_record

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
BRIEF = Sampling(warmup_s=0, budget_s=0, min_samples=4)
QUICK = ["sampling.warmup_s=0", "sampling.budget_s=0", "sampling.min_samples=3"]
TOY = ["--config-dir", str(FIXTURES), "kernel=toy", "device=cpu", *QUICK]


def normal(device, dtype, *shapes, scale=1.0):
    return lambda: [torch.randn(shape, device=device).mul(scale).to(dtype) for shape in shapes]


def trial(
    function, make_inputs, reference, device, *, operator=(), backend=(), baselines=(), error_map=None, **conditions
):
    """The record of `function`, failed or not."""
    conditions = {
        "timer": "cupti" if device.type == "cuda" else "wall",
        "sampling": BRIEF,
        "recipe": Recipe(),
    } | conditions
    attempt = Trial(
        Operator(make_inputs, reference, torch.bfloat16, **dict(operator)),
        Backend("candidate", lambda: function, **dict(backend)),
        Conditions(device, **conditions),
        baselines=[Backend(peer.__name__, lambda peer=peer: peer) for peer in baselines],
        error_map=error_map,
    )
    try:
        return new_record(attempt.run())
    except Exception as error:
        return new_record(attempt.failed(error))


def environment(**extra):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "WANDB_MODE": "disabled"} | extra


def read(folder):
    return [json.loads(line) for line in (Path(folder) / "results.jsonl").read_text().splitlines()]


@dataclass
class Finished:
    code: int
    out: str
    err: str
    cwd: Path

    @property
    def records(self):
        (results,) = self.cwd.rglob("results.jsonl")
        return read(results.parent)

    @property
    def by_backend(self):
        return {record["backend"].rpartition(":")[2]: record for record in self.records}


def start(cwd, *arguments, prefix=(), **extra):
    command = [*prefix, sys.executable, "-m", "runner", *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, env=environment(**extra), text=True, start_new_session=True, **pipes)


def finish(process, cwd, timeout=400):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    print(out, err, sep="\n")
    return Finished(process.returncode, out, err, Path(cwd))


def run(cwd, *arguments, **extra):
    return finish(start(cwd, *arguments, **extra), cwd)


def impls(*names):
    return "impl=" + ",".join(f"toy:{name}" for name in names)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_wrong(record, *words):
    assert record["status"] == "wrong", record["reason"]
    assert all(word in record["reason"] for word in words), record["reason"]
    assert record["speedup"] is None and record["latency_us"] is None
