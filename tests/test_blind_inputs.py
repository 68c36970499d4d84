"""Inputs and limits that could hide a fault are changed, tightened, or named."""

import math
import shlex

import pytest
import torch
from harness import trial
from torch.nn import functional as F
from verdict_cases import expect, judged, randn

from runner.checking import branches
from runner.measure.spec import Recipe
from runner.references import fmha


def test_a_mean_loss_gets_logits_that_favour_their_labels(device):
    logits, labels = randn(4096, 64, device=device) / 4, (randn(4096, device=device).float() * 1000).long() % 64

    def loss(x, y):
        return F.cross_entropy(x.float(), y).to(x.dtype)

    expect("pass", judged(loss, logits, labels, reference=F.cross_entropy))
    expect("wrong", judged(lambda x, y: loss(x, y.roll(1)), logits, labels, reference=F.cross_entropy))
    record = judged(loss, reference=loss, inputs=lambda: [torch.randn_like(logits) / 4, torch.randint_like(labels, 64)])
    expect("weak", record)
    assert "changing y moves" in record["notes"][0] and record["sensitivity"]["y"] < 1


@pytest.mark.parametrize("reference", [F.relu, F.leaky_relu, F.elu, lambda x: (x @ x.T).relu()])
def test_positive_inputs_get_signs_before_an_activation(device, reference):
    x = randn(64, 64, device=device).abs()
    expect("pass", judged(reference, x, reference=reference))
    linear = torch.clone if torch.equal(reference(x), x) else lambda x: x @ x.T
    expect("wrong", judged(linear, x, reference=reference))


def test_a_huge_reference_is_watched_only_at_its_start(monkeypatch):
    def in_pieces(x):
        pieces = []
        for row in x:
            watched.append(torch.overrides.has_torch_function((row,)))
            pieces.append(row.relu())
        return torch.stack(pieces)

    monkeypatch.setattr(branches, "MOST_VALUES", 3 * 64)
    watched, x = [], randn(64, 64, device="cpu")
    expect("pass", judged(F.relu, x, reference=in_pieces))
    assert sum(watched) == 4
    expect("wrong", judged(torch.clone, x.abs(), reference=in_pieces))


def test_values_that_may_break_a_precondition_only_weaken_a_pass(device):
    record = judged(torch.clone, randn(64, 64, device=device).abs(), reference=lambda x: x.abs())
    expect("weak", record)
    assert "x has values of one sign" in record["notes"][0]
    expect("weak", judged(F.relu, randn(64, 64, device=device), reference=F.relu6))


def test_zeros_convict_only_where_values_of_both_signs_do(device):
    def decayed(x, log_decay):
        return x * log_decay.exp()

    x = randn(64, 64, device=device)
    zeros = torch.zeros_like(x)
    record = judged(lambda x, log_decay: decayed(x, log_decay.clamp(max=0)), x, zeros, reference=decayed)
    expect("weak", record)
    assert "negative values in it pass" in record["notes"][0]
    expect("wrong", judged(lambda x, log_decay: decayed(x, log_decay.T), x, zeros, reference=decayed))
    expect("wrong", judged(lambda x, log_decay: x.clone(), x, zeros, reference=decayed))


def test_a_makers_values_are_the_only_ones_that_its_function_gets(device):
    def positive_only(x):
        assert (x >= 0).all()
        return x.clone()

    record = judged(positive_only, reference=F.relu, inputs=lambda: [torch.rand(64, 64, device=device)])
    expect("weak", record)
    assert "raises" not in record["notes"][0]


def test_inputs_of_one_sign_are_no_fault_in_themselves(device):
    p = randn(64, 64, device=device, dtype=torch.float32).softmax(-1)
    expect("pass", judged(torch.log, p, reference=lambda p: p.clamp(min=1e-12).log()))


def remembering(function):
    memory = []

    def remembers(*inputs):
        memory[:] = memory or [function(*inputs)]
        return memory[0].clone()

    return remembers


@pytest.mark.parametrize(
    ("reference", "is_float"),
    [
        (lambda ids: ids * 3, False),
        (lambda ids: torch.bincount(ids.flatten(), minlength=50), False),
        (lambda x: x.argmax(-1), True),  # scaling leaves these two as they are
        (lambda x: F.layer_norm(x, [64]), True),
    ],
)
def test_a_remembered_answer(device, reference, is_float):
    x = randn(64, 64, device=device)
    x = x if is_float else (x.float() * 1000).long() % 50
    expect("pass", judged(reference, x, reference=reference))
    expect("wrong", judged(remembering(reference), x, reference=reference))


def test_an_index_that_changes_nothing(device):
    x, index = randn(64, 64, device=device), torch.arange(64, device=device)
    expect("pass", judged(lambda x, i: x[i], x, index, reference=lambda x, i: x[i]))
    expect("wrong", judged(lambda x, i: x.clone(), x, index, reference=lambda x, i: x[i]))


def test_offsets_stay_in_order(device):
    def sums(x, offsets):
        assert (offsets.diff() >= 0).all()
        return torch.stack([part.sum(0) for part in x.split(offsets.diff().tolist())])

    record = judged(sums, randn(64, 128, device=device), torch.tensor([0, 9, 40, 64], device=device), reference=sums)
    expect("pass", record)


def affine(x, weight, bias):
    return x * weight + bias


@pytest.mark.parametrize("faulty", [lambda x, w, b: x * w, lambda x, w, b: x * w[0] + b])
def test_weights_of_one_and_biases_of_zero(device, faulty):
    x = randn(64, 64, device=device)
    inputs = x, torch.ones_like(x[0]), torch.zeros_like(x[0])
    expect("pass", judged(affine, *inputs, reference=affine))
    expect("wrong", judged(faulty, *inputs, reference=affine))


def test_an_input_too_faint_to_matter_is_made_louder(device):
    x, y = randn(64, 64, device=device), randn(64, 64, device=device, seed=1) / 1000
    expect("pass", judged(torch.add, x, y, reference=lambda x, y: x + y))
    expect("wrong", judged(lambda x, y: x.clone(), x, y, reference=lambda x, y: x + y))
    expect("pass", judged(lambda x, scratch: x * 2, x, y, reference=lambda x, scratch: x * 2))


@pytest.mark.parametrize("view", [lambda x: x.flatten()[1:], lambda x: x[1:, 3:], lambda x: x[:1, 1:].expand(9, 63)])
def test_offsets_and_strides_are_kept(device, view):
    x, seen = view(randn(64, 64, device=device)), set()

    def doubles(x):
        seen.add((x.data_ptr() % 64, x.stride()))
        return x * 2

    expect("pass", judged(doubles, x, reference=lambda x: x * 2))
    assert seen == {(x.data_ptr() % 64, x.stride())}


def at_large_scores(function, device):
    def make():  # the same values on every device
        return {name: x.to(device) for name, x in fmha.inputs(1, 4, 1, 128, 128, 128, torch.bfloat16, "cpu").items()}

    operator = {"optional_outputs": ["lse"]}
    return trial(function, make, fmha.reference, device, operator=operator, recipe=Recipe(scale=8), timer="none")


def in_fp32(q, k, v):
    return fmha.attention(q.float(), k.float(), v.float())["out"].to(q.dtype)


def in_bf16(q, k, v):
    return ((q / math.sqrt(128)) @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize(("function", "factor"), [(in_fp32, 0), (in_fp32, 0.7), (in_bf16, 0)])
def test_a_spoilt_row_at_large_scores(device, function, factor):
    def spoils(q, k, v):
        out = function(q, k, v)
        out[0, 1, 2] *= factor
        return out

    expect("wrong", at_large_scores(spoils, device))


def test_large_scores_pass_with_tight_limits_or_else_weakly(device):
    record = at_large_scores(in_fp32, device)
    expect("pass", record)
    assert record["outputs"]["out"]["gates"]["row"]["limit"] < 0.25
    expect("weak", at_large_scores(in_bf16, device))


def test_a_computed_nan_is_not_called_unwritten(device):
    def divides(x):
        out = x.float()
        out[3] = (out[3] - out[3]) / 0
        return out.to(x.dtype)

    record = judged(divides, randn(64, 64, device=device), reference=torch.clone)
    assert record["wrong"]["pattern"] == "NaN, only row 3"


def test_the_advice_for_a_changed_upstream_gradient_works(device):
    class Doubles(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, upstream: upstream.mul_(2))

    def attempt(**backend):
        x = [randn(64, 64, device=device)]
        return trial(
            Doubles.apply,
            lambda: [torch.randn_like(x[0])],
            lambda x: x * 2,
            device,
            backward=True,
            timer="none",
            backend=backend,
        )

    assert "+backend.inplace=[upstream]" in shlex.split(attempt()["reason"])
    expect("pass", attempt(inplace=["upstream"]))
