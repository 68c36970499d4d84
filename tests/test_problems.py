"""`problem=`: files in KernelBench's format."""

import codecs
import shlex
import shutil

import pytest
from harness import QUICK, ROOT, run
from in_process import measured, planned

from runner.errors import UsageError
from runner.present.scores import score_lines
from runner.records.schema import blank

EXAMPLES = ROOT / "examples"
PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.norm = nn.Linear(width, hidden), nn.BatchNorm1d(hidden)
        self.shift = torch.randn(hidden)

    def forward(self, x, gain):
        return self.norm(self.linear(x.relu_())) * gain + self.shift

rows, width = 10**9, 2**3
hidden = width * 3
outer = (rows,)
label = "text"

def get_inputs():
    return [torch.randn(*outer + (width,)), 0.5]

def get_init_inputs():
    return [width]
"""
SOLUTION = """
import torch
from torch import nn

hidden = 24

class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, hidden), nn.BatchNorm1d(hidden)
        self.offset = torch.randn(hidden)

    def forward(self, x, gain):
        return torch.add(self.offset, self.second(self.first(x.relu())), alpha=gain)
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1_block.py").write_text(PROBLEM)
    (tmp_path / "mine.py").write_text(SOLUTION)


def test_sizes_are_read_without_running_the_file_and_derived_ones_follow(tmp_path):
    (tmp_path / "saved.py").write_bytes(codecs.BOM_UTF8 + f"{PROBLEM}\nraise SystemExit".replace("\n", "\r\n").encode())
    eager, compiled = planned("problem=saved.py", "shape.width=4")
    assert (eager.head["backend"], compiled.head["backend"], eager.head["dtype"]) == ("eager", "compile", "fp32")
    assert eager.head["dims"] == {"rows": 10**9, "width": 4, "hidden": 12, "outer": [10**9]}
    assert eager.config["baselines"] == [eager.config["backend"]]
    (again,) = planned(*shlex.split(compiled.head["command"])[3:])
    assert again.id == compiled.id


@pytest.mark.parametrize("more", [["shape.rows=40", "shape.width=4"], ["shape.outer=[40]", "dtype=bf16"]])
def test_a_solution_gets_the_sizes_the_seed_and_the_weights(tmp_path, more):
    (record,) = measured(tmp_path, "problem=1_block.py", "impl=mine.py", *more)
    assert record["status"] == "pass", record["reason"]
    assert list(record["outputs"]) == ["out", "input norm.running_mean", "input norm.running_var"]


def test_a_training_step_checks_the_weights_gradients_and_counts_its_cost(tmp_path):
    overrides = "impl=mine.py", "mode=fwdbwd", "shape.rows=40"
    (tmp_path / "1_block.py").write_text(PROBLEM.replace("relu_", "relu"))
    (record,) = measured(tmp_path, "problem=1_block.py", *overrides)
    assert record["status"] == "pass", record["reason"]
    assert "dlinear.weight" in record["outputs"] and record["cost"]["flops"] == 3 * 2 * 40 * 8 * 24


@pytest.mark.parametrize(
    ("edit", "status", "words"),
    [
        (("x.relu()", "x.abs()"), "wrong", "out:"),
        (("BatchNorm1d(hidden)", "BatchNorm1d(hidden, momentum=0.5)"), "wrong", "running_mean"),
        (("Linear(width, hidden)", "Linear(hidden, width)"), "error", "mine.py: ModelNew cannot take the reference's"),
        (("class ModelNew(nn.Module):", "def ModelNew(x, gain): ...\nclass Other:"), "error", "no torch.nn.Module"),
    ],
)
def test_a_faulty_solution_is_told_why(tmp_path, edit, status, words):
    (tmp_path / "mine.py").write_text(SOLUTION.replace(*edit))
    (record,) = measured(tmp_path, "problem=1_block.py", "impl=mine.py:ModelNew", "shape.rows=40")
    assert record["status"] == status and words in record["reason"]


def test_a_plain_function_solves_a_problem_without_weights(tmp_path):
    (record,) = measured(
        tmp_path, f"problem={EXAMPLES}/problems/1_swish.py", "impl=torch.nn.functional:silu", "shape.rows=4"
    )
    assert record["status"] == "pass", record["reason"]


def test_the_compile_backend_compiles_and_says_how_much(tmp_path, monkeypatch):
    # Inductor itself would spend most of a minute in the C++ compiler.
    monkeypatch.setattr("torch._TorchCompileInductorWrapper.__call__", lambda self, graph, inputs, **_: graph)
    (record,) = measured(tmp_path, f"problem={EXAMPLES}/problems/2_linear_sum.py", "backend=compile", "shape.rows=4")
    assert record["status"] == "pass", record["reason"]
    assert record["metrics"]["graphs"] >= 1


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["problem=mine.py"], "mine.py has no Model"),
        (["problem=1_blok.py"], "did you mean 1_block.py"),
        (["problem=1_block.py", "impl=1_block.py"], "1_block.py has no 'ModelNew'"),
        (["problem=1_block.py", "impl=empty"], "no file in empty has a problem's name"),
        (["problem=1_block.py", "impl=nowhere"], "a folder of them"),
        (["problem=1_block.py", "shape.row=4"], "did you mean shape.rows"),
        (["problem=1_block.py", "shape.rows=0.5"], "whole number"),
        (["problem=1_block.py", "shape=tiny"], "shape.rows=16"),
        (["problem=1_block.py", "kernel=fmha"], "leave out kernel="),
        (["problem=empty"], "holds no Python file"),
    ],
)
def test_bad_commands_are_refused(tmp_path, overrides, words):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match=words):
        planned(*overrides)


def test_in_a_folder_each_fault_costs_one_problem(tmp_path):
    problems, solutions = (shutil.copytree(EXAMPLES / name, tmp_path / name) for name in ("problems", "solutions"))
    swish, solved = ((folder / "1_swish.py").read_text() for folder in (problems, solutions))
    for name, problem, solution in (
        ("3_crashes", swish, "import os; os.abort()"),
        ("4_broken", "def get_inputs(:", solved),
        ("5_nameless", swish.replace("class Model", "class Net"), solved),
        ("10_unsolved", swish, None),
        ("helpers", "x = 1", None),
    ):
        (problems / f"{name}.py").write_text(problem)
        if solution:
            (solutions / f"{name}.py").write_text(solution)
    done = run(tmp_path, "problem=problems", "impl=solutions/", "shape.rows=8", "device=cpu", *QUICK)
    assert [record["status"] for record in done.records] == ["pass", "pass", "crash", "error", "error", "unsupported"]
    assert "4_broken.py" in done.records[3]["reason"] and "5_nameless.py has no Model" in done.records[4]["reason"]
    assert done.records[1]["baseline"] == "eager" and done.records[1]["tflops"] > 0
    assert done.code == 1 and "helpers.py is left out" in done.err
    assert "solutions fp32: 2 of 6 right (fast_0 33%)" in done.out


def test_fast_p_counts_problems_that_are_right_and_faster_in_every_case():
    def record(problem, status="pass", speedup=None, low=None, **fields):
        timing = {"speedup": speedup, "speedup_low": low or speedup, "baseline": "eager"}
        return blank() | {"problem": problem, "backend": "mine", "dtype": "fp32", "status": status} | timing | fields

    records = [
        record("a", speedup=3),
        record("b", speedup=1.01, low=0.9, flags=["weak"]),
        record("c", speedup=3),
        record("c", speedup=0.5, seed=1),
        record("d", "wrong"),
    ]
    assert score_lines(records) == [
        "mine fp32: 3 of 4 right (fast_0 75%; 1 weak), 2 also faster than eager (fast_1 50%; 1 within noise), "
        "1 over 2× (fast_2 25%)"
    ]
