import pytest
import torch
from harness import normal, trial
from torch.nn.functional import scaled_dot_product_attention

from runner.references import fmha


def product(backward, forward=torch.mul):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return forward(x, y)

        @staticmethod
        def backward(ctx, upstream):
            return backward(upstream, *ctx.saved_tensors)

    return Product.apply


def right(g, x, y):
    return g * y, g * x


def gradients(function, device, dtype=torch.bfloat16):
    return trial(function, normal(device, dtype, (40, 50), (40, 50)), lambda x, y: x * y, device, backward=True)


def test_right_gradients_pass_and_are_timed(device):
    record = gradients(product(right), device)
    assert (record["status"], record["gradcheck"]) == ("pass", "pass"), record["reason"]
    assert list(record["outputs"]) == ["out", "dx", "dy"] and record["latency_us"] > 0
    assert record["peak_mib"] * 2**20 == pytest.approx(2 * 40 * 50 * 2, abs=64)


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (lambda g, x, y: (2 * g * y, g * x), "dx: "),
        (lambda g, x, y: (g * y, x.clone()), "dy: "),  # right if the upstream gradient were all ones
        (lambda g, x, y: (g * y, None), "dy is missing"),
        (lambda g, x, y: (g * y, g.mul_(x)), "upstream gradient"),
    ],
)
def test_wrong_gradients(device, backward, words):
    record = gradients(product(backward), device)
    assert record["status"] == "wrong" and words in record["reason"], record["reason"]


def test_gradcheck_sees_what_bf16_cannot(device):
    record = gradients(product(lambda g, x, y: (g * y * 1.002, g * x)), device)
    assert (record["status"], record["gradcheck"]) == ("wrong", "fail")


def test_gradcheck_is_skipped_below_float64(device):
    def refuses(x, y):
        assert x.dtype != torch.float64
        return x * y

    for forward in (refuses, lambda x, y: (x.float() * y.float()).to(x.dtype)):
        record = gradients(product(right, forward), device)
        assert record["status"] == "pass" and record["gradcheck"].startswith("skipped")


def test_no_backward_is_unsupported(device):
    assert gradients(lambda x, y: (x * y).detach(), device)["status"] == "unsupported"


@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention_gradients_pass_over_20_seeds(device, causal):
    def fused(q, k, v, causal):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    def make():
        return fmha.inputs(1, 4, 2, 70, 70, 64, torch.bfloat16, device)

    operator = {"optional_outputs": ["lse"], "options": {"causal": causal}}
    for seed in range(20):
        record = trial(fused, make, fmha.reference, device, operator=operator, backward=True, seed=seed, timer="none")
        assert record["status"] == "pass", (seed, record["reason"])
