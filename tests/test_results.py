"""Random functions, nested results, and the user's own pass rule."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.nn.functional import dropout
from verdict_cases import expect, judged, randn

from runner.measure.spec import MeasurementError

RANDOM = {
    "dropout": lambda x: dropout(x.softmax(-1), 0.02),
    "noise": lambda x: x + torch.randn_like(x) / 8,
    "noise in place": lambda x: x * torch.empty_like(x).uniform_(),
    "sampling": lambda x: x.softmax(-1).multinomial(1),
    "gumbel": lambda x: (x - torch.empty_like(x).exponential_().log()).argmax(-1),
    "stochastic rounding": lambda x: (x * 9 + torch.rand_like(x)).floor(),
    "numpy": lambda x: x + torch.from_numpy(np.random.rand(64)).to(x),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", RANDOM)
def test_a_random_function_passes_against_itself(device, name, dtype):
    expect("pass", judged(RANDOM[name], randn(64, 64, device=device, dtype=dtype), reference=RANDOM[name]))


def test_dropout_has_gradients(device):
    expect("pass", judged(RANDOM["dropout"], randn(64, 64, device=device), reference=RANDOM["dropout"], mode="bwd"))


@pytest.mark.parametrize(("name", "function"), [("dropout", lambda x: x.softmax(-1)), ("noise", torch.clone)])
def test_randomness_widens_no_limit(device, name, function):
    record = judged(function, randn(64, 64, device=device), reference=RANDOM[name])
    expect("wrong", record)
    assert "reference is random" in record["reason"] and "check=" in record["reason"]


def test_a_generator_that_cannot_be_reset_is_refused(device):
    generator = np.random.default_rng(0)

    def noisy(x):
        return x + torch.from_numpy(generator.normal(size=x.shape) / 16).to(x)

    with pytest.raises(MeasurementError, match=r"reference is random.*check="):
        judged(torch.clone, randn(64, 64, device=device), reference=noisy)


@dataclasses.dataclass
class State:
    rows: int
    parts: list


def nested(x, rows=64, last=None, mean=1.0, form="rows"):
    return x.tanh(), {"state": State(rows, [x.cos(), last]), "mean": mean * x.float().abs().mean().item()}, form


@pytest.mark.parametrize("mode", ["fwd", "bwd"])
def test_a_nested_result_passes(device, mode):
    record = judged(nested, randn(64, 64, device=device), reference=nested, mode=mode)
    expect("pass", record)
    assert list(record["outputs"])[:4] == ["out0", "out1.state.rows", "out1.state.parts.0", "out1.mean"]


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ({"rows": 63}, "out1.state.rows"),
        ({"last": 0}, "parts.1"),
        ({"mean": 1.01}, "out1.mean"),
        ({"form": ""}, "out2"),
    ],
)
def test_every_leaf_is_judged(device, fault, name):
    record = judged(lambda x: nested(x, **fault), randn(64, 64, device=device), reference=nested)
    assert record["status"] == "wrong" and name in record["reason"], record["reason"]


def asserts(output, expected):
    assert (output - expected).abs().max() < 0.5, "too far"


@pytest.mark.parametrize(
    "rule",
    [
        asserts,
        lambda output, expected: (output - expected).abs() < 0.5,
        lambda output, expected: None if torch.allclose(output, expected, atol=0.5) else "too far",
        lambda output, expected, x: torch.allclose(output, x.tanh(), atol=0.5),
    ],
)
def test_a_users_rule_replaces_the_limits(device, rule):
    x = randn(64, 64, device=device)
    expect("pass", judged(lambda x: x.tanh() + 0.25, x, reference=torch.tanh, check=rule))
    record = judged(lambda x: x.tanh() + 1, x, reference=torch.tanh, check=rule)
    assert record["status"] == "wrong" and "rejected by" in record["reason"]


def test_a_rule_that_returns_a_number_is_refused(device):
    with pytest.raises(MeasurementError, match="must return True"):
        judged(torch.cos, randn(8, 8, device=device), reference=torch.tanh, check=lambda a, b: (a - b).abs().max())
