"""Experiments in parts, their stacks, and the stages of a call."""

import time

import pytest
import torch
from harness import QUICK, ROOT, TOY, normal, run, trial
from test_planning import column, plan
from torch.profiler import record_function

from runner.cli import main
from runner.present.breakdown import breakdowns

pytestmark = pytest.mark.slow
HEADER = "# @package _global_\n"
PARTS = """
seed: 3
parts:
  attention: {kernel: fmha, shape: [hd64, hd128], backend: eager, kernel.causal: true}
  gate: {kernel: swiglu, shape: 480p, backend: "eager,triton"}
"""


@pytest.fixture
def declare(tmp_path):
    def write(text):
        (tmp_path / "experiment").mkdir(exist_ok=True)
        (tmp_path / "experiment" / "mine.yaml").write_text(HEADER + text)
        return tmp_path

    return write


def names(cases):
    return [" ".join(case.head[key] for key in ("kernel", "shape", "backend")) for case in cases]


def test_parts_run_as_one_sweep(declare):
    cases = plan("experiment=mine", folders=[declare(PARTS)])
    assert names(cases) == ["fmha hd64 eager", "fmha hd128 eager", "swiglu 480p eager", "swiglu 480p triton"]
    assert column(cases, "seed") == [3] * 4 and column(cases, "options") == [{"causal": True}] * 2 + [{}] * 2
    assert [case.group for case in cases] == [0, 1, 2, 2]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("kernel=swiglu", ["swiglu 480p eager", "swiglu 480p triton"]),
        ("kernel=glob(f*)", ["fmha hd64 eager", "fmha hd128 eager"]),
        ("shape=hd128", ["fmha hd128 eager"]),
        ("backend=triton", ["swiglu 480p triton"]),
        ("shape=tiny", ["fmha tiny eager", "swiglu tiny eager", "swiglu tiny triton"]),
        ("backend=cudnn", ["fmha hd64 cudnn", "fmha hd128 cudnn"]),
        ("shape.ffn=64", ["fmha hd64 eager", "fmha hd128 eager", "swiglu 480p eager", "swiglu 480p triton"]),
    ],
)
def test_the_command_line_selects_parts_or_replaces_their_values(declare, typed, expected):
    assert names(plan("experiment=mine", typed, folders=[declare(PARTS)])) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("parts: [a, b]", "a mapping for each name"),
        ("parts: {a: {kernel: fmha, times: 0}}", "times must be"),
        ("parts: {a: {kernel: fmha, out: here}}", "whole sweep"),
        ("parts: {a: {kernel: fmha, kernel.causl: true}}", "did you mean kernel.causal?"),
        ("parts: {a: {shape: tiny}}", "name a kernel"),
        ("parts: {a: {kernel: fmha}}\nstacks: {s: {backend: [eager]}}", "did you mean backends?"),
        ("parts: {a: {kernel: fmha}}\nstacks: {s: {without: [b]}}", "unknown part"),
    ],
)
def test_a_bad_declaration(declare, capsys, text, words):
    assert main(["--config-dir", str(declare(text)), "experiment=mine", "-m", "--dry-run"]) == 2
    assert words in capsys.readouterr().err


def test_stacks_add_up_the_fastest_passing_cases(declare, tmp_path):
    folder = declare("""
device: cpu
parts:
  attention: {kernel: fmha, shape: tiny, backend: [eager, sdpa_cpu, cudnn], times: 3}
  gate: {kernel: swiglu, shape: tiny, backend: eager}
stacks:
  best: {backends: ["*"]}
  alone: {backends: [eager], without: [att*]}
  absent: {backends: [cudnn]}
""")
    done = run(tmp_path, "--config-dir", folder, "experiment=mine", "out=here", "-m", *QUICK)
    (found,) = breakdowns(tmp_path / "here", done.records)
    *attention, gate = (record["latency_us"] for record in done.records if record["status"] == "pass")
    assert [found.total(name) for name in ("best", "alone")] == [3 * min(attention) + gate, gate]
    assert found.rows()[-1][-1] == "incomplete" and found.rows()[1][2:] == ["", "none"]
    assert "tiny: a sum of parts" in done.out and "attention ×3" in done.out and "aaaa" in done.out
    assert main(["report", str(tmp_path / "here")]) == 0
    assert "| sum of parts |" in (tmp_path / "here" / "report.md").read_text()


def test_stacks_do_not_choose_between_different_problems(declare, tmp_path):
    folder = declare("parts: {only: {backend: add}}\nstacks: {all: {backends: ['*']}}")
    done = run(tmp_path, *TOY, "--config-dir", folder, "experiment=mine", "seed=1,2", "-m")
    assert done.code == 0 and "sum of parts" not in done.out


def test_the_headline_covers_every_kernel_and_splits_by_kernel():
    kernels = {path.stem for path in (ROOT / "conf" / "kernel").glob("*.yaml")}
    shares = [case.id for name in kernels for case in plan("experiment=headline", f"kernel={name}")]
    whole = plan("experiment=headline")
    assert {case.head["kernel"] for case in whole} == kernels and len(shares) == len(whole)


def test_a_backend_adds_metrics_from_its_knobs(device):
    def metrics(outputs, values):
        return {"shifted": outputs["out"].numel() + values["offset"]}

    backend = {"knobs": {"offset": 5}, "metrics": metrics}
    record = trial(lambda x, offset: x + 1, normal(device, torch.float32, 64), lambda x: x + 1, device, backend=backend)
    assert record["metrics"] == {"shifted": 69}


def test_each_marked_stage_is_timed(device):
    def wait(milliseconds):
        torch.cuda._sleep(milliseconds * 10**6) if device.type == "cuda" else time.sleep(milliseconds / 1e3)

    def staged(x):
        with record_function("short"):
            out = x + 1
        with record_function("long"):
            wait(30)
        with record_function("unlisted"):
            return out * 2

    operator = {"stages": ["short", "long", "absent"]}
    record = trial(staged, normal(device, torch.float32, 64), lambda x: (x + 1) * 2, device, operator=operator)
    assert list(record["metrics"]) == ["short_us", "long_us"]
    assert 0 < record["metrics"]["short_us"] < 10_000 < record["metrics"]["long_us"]


def test_a_case_that_a_later_part_replaces_is_not_lost_silently(declare, capsys):
    parts = "parts:\n  first: {kernel: fmha, backend: eager, timer: wall}\n  second: {kernel: fmha, backend: eager}\n"
    assert main(["experiment=mine", "--config-dir", str(declare(parts)), "--dry-run"]) == 0
    assert "a later part replaces 1 of the cases of first" in capsys.readouterr().err
