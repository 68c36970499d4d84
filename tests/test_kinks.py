"""Gradients that jump, or that are meant to differ from finite differences."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from runner import benchmark

checked = functools.partial(benchmark, mode="bwd", timer="none")
ACTIVATIONS = {
    "relu": F.relu,
    "in place": lambda h: F.relu(h, inplace=True),
    "leaky": lambda h: F.leaky_relu(h, 0.1),
    "abs": torch.abs,
    "clamp": lambda h: h.clamp(min=0),
    "masked maximum": lambda h: torch.stack([h, 0 * h, torch.full_like(h, -torch.inf)]).amax(0),
}


@pytest.mark.parametrize("act", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_either_slope_passes_at_a_kink_and_nowhere_else(act):
    def regrouped(x, y):
        return act((x - 10 * y) * 0.1)

    def misplaced(x, y):
        moved = act(x * 0.1 - y - 0.2)
        return moved + (act(x * 0.1 - y) - moved).detach()

    torch.manual_seed(0)
    x, y = torch.randn(2, 16, 32).bfloat16()
    y += y.sign()  # far from the kink, so that the plain reference is never on the wrong side
    x[:4, 0], y[:4, 0] = 1.0234375, 0.10205078125
    assert (x * 0.1 - y)[0, 0] > 0 and (x.double() * 0.1 - y)[0, 0] > 0 and (x - 10 * y)[0, 0] <= 0
    right, wrong = checked([regrouped, misplaced], x, y, reference=lambda x, y: act(x * 0.1 - y))
    assert (right["status"], wrong["status"]) == ("pass", "wrong"), right["reason"]


def test_a_transformer_layer_passes_against_its_twin_in_bf16():
    def layer():
        return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval().bfloat16()

    for seed in range(6):
        torch.manual_seed(seed)
        record = checked(layer(), torch.randn(4, 9, 32).bfloat16(), reference=layer())
        assert record["status"] == "pass", record["reason"]


def test_a_straight_through_gradient_is_not_held_to_finite_differences():
    def straight_through(x):
        return x + (x.tanh() - x).detach()

    record = checked(straight_through, torch.randn(8, 64), reference=straight_through)
    assert record["status"] == "pass" and record["gradcheck"].startswith("skipped: dx is the reference's")
    assert checked(straight_through, torch.randn(8, 64), reference=torch.tanh)["status"] == "wrong"


def test_a_sparse_gradient_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="gradient of weight is a sparse tensor"):
        checked(nn.Embedding(9, 8), torch.arange(9), reference=nn.Embedding(9, 8, sparse=True))
