"""The scripts in examples/. test_problems.py runs the problems there, and test_native.py the CUDA file."""

import runpy

import pytest
import torch
from harness import ROOT
from in_process import measured

from runner.records.folder import read_records


@pytest.fixture
def example(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / name))

    return run


def test_functions(example, tmp_path):
    example("functions.py", tmp_path)
    assert [record["status"] for record in read_records(tmp_path)] == ["pass", "wrong"]


def test_module(example):
    result = example("module.py")["result"]
    assert result["status"] == "pass" and {"d0.weight", "d1.weight"} < set(result["outputs"])


def test_training_step(example):
    result = example("training_step.py")["result"]
    assert (result["status"], result["mode"]) == ("pass", "fwdbwd")
    assert result["saved_mib"] > result["peak_mib"] > 0


def test_the_attention_of_a_llama_with_random_weights_replays_as_fmha(example, tmp_path):
    example("capture_attention.py", tmp_path)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    prompt, step = measured(tmp_path, "kernel=fmha", f"inputs={tmp_path}", "backend=eager", device=device)
    assert [(record["status"], record["count"]) for record in (prompt, step)] == [("pass", 3)] * 2
    assert prompt["dims"] == {"batch": 1, "heads": 4, "kv_heads": 2, "q_len": 100, "kv_len": 100, "head_dim": 64}
    assert (prompt["options"], step["options"], step["dims"]["q_len"]) == ({"causal": True}, {}, 1)
