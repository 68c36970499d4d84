"""`benchmark()` on modules: their weights, gradients and buffers."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from runner import benchmark

checked = functools.partial(benchmark, timer="none")


class Affine(nn.Module):
    """nn.Linear under other names."""

    def __init__(self, width=24):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.zeros(width, 16)), nn.Parameter(torch.zeros(width))
        self.extension = math  # which no deep copy could take along

    def forward(self, x):
        return x @ self.w.T + self.b


class Reordered(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.weight = nn.Parameter(torch.zeros(24)), nn.Parameter(torch.zeros(16, 24).T)

    def forward(self, x):
        assert self.weight.T.is_contiguous()
        return x @ self.weight.T + self.bias


class Average(nn.Module):
    def __init__(self, rate=0.5, in_place=True):
        super().__init__()
        self.rate, self.in_place, self.seen = rate, in_place, []
        self.register_buffer("mean", torch.randn(16))

    def forward(self, x):
        self.seen.append(1)
        update = self.mean.lerp(x.detach().mean(0), self.rate)
        self.mean = self.mean.copy_(update) if self.in_place else update
        return x * 2


@pytest.fixture
def x(device):
    return torch.randn(32, 16, device=device)


@pytest.mark.parametrize("make", [lambda: nn.Linear(16, 24), Affine, Reordered, lambda: Affine().forward])
def test_weights_are_loaded_by_name_or_in_order_and_their_gradients_are_checked(make, x):
    record = checked(make(), x, reference=nn.Linear(16, 24), mode="fwdbwd")
    assert record["status"] == "pass"
    assert list(record["outputs"]) == ["out", "dinput", "dweight", "dbias"]


@pytest.mark.parametrize(("name", "seed"), [("gain", 1), ("factor", 0)])
def test_a_child_replaced_by_bare_parameters_is_matched_by_the_names_or_values_that_agree(name, seed):
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.gain = nn.Linear(16, 24), nn.Parameter(torch.randn(24))

        def forward(self, x):
            return self.linear(x) * self.gain

    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.b = nn.Linear(16, 24).parameters()
            setattr(self, name, nn.Parameter(torch.randn(24)))

        def forward(self, x):
            return (x @ self.w.T + self.b) * getattr(self, name)

    torch.manual_seed(0)
    reference = Plain()
    torch.manual_seed(seed)
    assert checked(Bare(), torch.randn(32, 16), reference=reference)["status"] == "pass"


def test_a_sequence_without_its_identities_is_matched_in_order():
    reference = nn.Sequential(nn.Linear(8, 8), nn.Identity(), nn.Linear(8, 8), nn.Identity(), nn.Linear(8, 8))
    mine = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    assert checked(mine, torch.randn(64, 8), reference=reference)["status"] == "pass"


def test_a_wrong_gradient_of_a_weight_is_named(x):
    class Stuck(Affine):
        def forward(self, x):
            return x @ self.w.T + self.b.detach() + 0 * self.b

    assert checked(Stuck(), x, reference=nn.Linear(16, 24))["status"] == "pass"
    assert "dbias" in checked(Stuck(), x, reference=nn.Linear(16, 24), mode="bwd")["reason"]


def test_a_frozen_weight_needs_no_gradient(x):
    reference = nn.Linear(16, 24)
    reference.weight.requires_grad_(False)
    assert list(checked(Affine(), x, reference=reference, mode="bwd")["outputs"]) == ["out", "dinput", "dbias"]


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (Affine(25), r"it has w \[25, 16\] where the reference has weight \[24, 16\]"),
        (nn.Linear(16, 24, bias=False), r"nothing takes the reference's bias \[24\]"),
        (nn.LazyLinear(24), "call the module once first"),
    ],
)
def test_weights_that_do_not_fit_are_refused(module, words):
    with pytest.raises(ValueError, match=words):
        checked(module, torch.randn(4, 16), reference=nn.Linear(16, 24))


def test_a_gain_of_one_cannot_be_ignored(x):
    class Ignoring(nn.LayerNorm):
        def forward(self, x):
            return F.layer_norm(x, self.normalized_shape)

    right, wrong = checked([nn.LayerNorm(16), Ignoring(16)], x, reference=nn.LayerNorm(16))
    assert (right["status"], wrong["status"]) == ("pass", "wrong")
    assert "all ones or all zeros" in wrong["notes"][-1]


@pytest.mark.parametrize("mode", ["fwd", "bwd"])
def test_changed_buffers_are_checked(mode, x):
    records = checked([Average(), Average(in_place=False), Average(0.6)], x, reference=Average(), mode=mode)
    assert [record["status"] for record in records] == ["pass", "pass", "wrong"]
    assert "input mean" in records[2]["reason"]
    with pytest.raises(ValueError, match="no buffer for mean"):
        checked(nn.Identity(), x, reference=Average())


def test_batch_normalisation_after_a_bias_whose_gradient_is_zero(x):
    def block(momentum):
        return nn.Sequential(nn.Linear(16, 24), nn.BatchNorm1d(24, momentum=momentum))

    right, wrong = checked([block(0.1), block(0.2)], x, reference=block(0.1), mode="bwd")
    assert right["status"] == "pass" and "running_mean" in wrong["reason"]
    assert right["rel_l2"] < 1e-5 and right["cosine"] > 0.999 and right["outputs"]["d0.bias"]["rel_l2"] > 1


def test_the_modules_are_left_as_they_were(x):
    modules = [nn.Sequential(Average(), nn.Linear(16, 8), nn.LayerNorm(8)) for _ in range(2)]
    modules[1].eval()
    before = [copy.deepcopy(module.state_dict()) for module in modules]
    parameters = [list(module.parameters()) for module in modules]
    assert benchmark(modules[0], x, reference=modules[1], mode="fwdbwd", budget_s=0)["status"] == "pass"
    with pytest.raises(RuntimeError):
        checked(modules[0], x[:, :5], reference=modules[1])
    for module, state, own in zip(modules, before, parameters, strict=True):
        torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
        assert all(a is b and a.grad is None for a, b in zip(module.parameters(), own, strict=True))
        assert module[0].seen == []
    assert [module.training for module in modules] == [True, False]


def test_a_recurrent_layer_with_unregistered_tensors(x):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self._start = nn.LSTM(16, 12), torch.randn(1, 12)

        def forward(self, x):
            return self.lstm(x, (self._start, torch.randn(1, 12, device=x.device)))[0]

    record = checked(Recurrent(), x, reference=Recurrent())
    assert record["status"] == "pass" and "weak" not in record["flags"] and record["rel_l2"] < 1e-5


def test_tied_weights_and_a_function_that_uses_the_references(x):
    reference = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False))
    reference[1].weight = reference[0].weight
    record = checked(lambda x: x @ reference[0].weight.T @ reference[1].weight.T, x, reference=reference, mode="bwd")
    assert (record["status"], list(record["outputs"])) == ("pass", ["out", "dinput", "d0.weight"])


def test_unlike_modules_are_timed_without_a_reference(x):
    records = benchmark([nn.Linear(16, 8), nn.BatchNorm1d(16)], x, mode="fwdbwd", budget_s=0)
    assert all("unchecked" in record["flags"] and record["latency_us"] > 0 for record in records)
