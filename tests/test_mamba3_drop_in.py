"""Our kernels behind mamba-ssm's signature, and inside its module."""

import copy
import importlib.util
import math
from types import SimpleNamespace

import pytest
import torch
from harness import trial
from mamba3_cases import BF16, CPU, FP32, draw

from runner import ops
from runner.kernels.common.peers import import_past_init
from runner.kernels.mamba3_mimo import drop_in, upstream
from runner.references import mamba3_mimo as mamba

ORDER = ("q", "k", "v", "adt", "dt", "trap", "q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o", "angles", "D", "z")
needs_mamba_ssm = pytest.mark.skipif(not importlib.util.find_spec("mamba_ssm"), reason="needs mamba-ssm")


def by_reference(return_state, cu_seqlens, **x):
    (B, _, R, _, N), (H, P) = x["q"].shape, x["v"].shape[2:]
    shapes = (B, H, x["angles"].shape[3]), (B, H, P, N), (B, R, H, N), (B, H, P)
    y, *state = mamba.chunked(**x, **dict(zip(mamba.STATE, map(torch.zeros, shapes), strict=True)))
    return (y, state) if return_state else y


def test_it_takes_and_gives_mamba_ssms_layout(monkeypatch):
    monkeypatch.setattr(ops, "mamba3_mimo", by_reference)
    values = draw((2, 9, 4, 2, 16, 8, 3, 4), FP32)
    theirs = upstream.split_half(values)
    y, (angle, h, k, v) = by_reference(True, None, **values)
    expected = y, angle % (2 * math.pi), mamba.to_halves(h), mamba.to_halves(k), v
    torch.testing.assert_close(drop_in.mamba3_mimo(*map(theirs.get, ORDER), 16, 4, FP32, True), expected)

    by_rank = drop_in.mamba3_mimo(*map((theirs | {"mimo_o": None}).get, ORDER), 16, 4, FP32)
    torch.testing.assert_close(torch.einsum("bsrhp,hrp->bshp", by_rank, values["mimo_o"]), y)
    with pytest.raises(ValueError, match="rotary_dim_divisor"):
        drop_in.mamba3_mimo(*map(theirs.get, ORDER), 16, 2, FP32)


@pytest.mark.slow
@pytest.mark.parametrize(("adapter", "status"), [(upstream.our_layout, "pass"), (dict, "wrong"), (None, "unsupported")])
def test_gradients_in_mamba_ssms_layout_are_judged_in_ours(adapter, status):
    def theirs(**x):
        return mamba.chunked(**x | {name: mamba.to_pairs(x[name]) for name in upstream.ROTATED})

    backend = {"adapt_inputs": upstream.their_layout, "adapt_gradients": adapter}
    conditions = {"operator": {"positional": []}, "backend": backend, "timer": "none", "backward": True}
    record = trial(theirs, lambda: draw((1, 9, 2, 1, 8, 4, 2, 2), FP32), mamba.chunked, CPU, **conditions)
    assert record["status"] == status, record["reason"]


@pytest.fixture
def their_module(monkeypatch):
    """What `install` replaces is put back afterwards."""
    module = import_past_init("mamba_ssm.modules.mamba3")
    monkeypatch.setattr(module, "mamba3_mimo_combined", upstream.with_fixed_sizes)
    monkeypatch.setattr(module.Mamba3, "step", module.Mamba3.step)
    torch.manual_seed(0)
    return module


def losses(layer, u, target):
    """Only the layer's small weights, which are fp32, are trained: their gradients come straight from the kernels."""
    optimiser = torch.optim.Adam([x for x in layer.parameters() if x.dtype == FP32], lr=0.01)
    found, gradients = [], None
    for _ in range(6):
        layer.zero_grad()
        loss = (layer(u).float() - target).square().mean()
        loss.backward()
        gradients = gradients or {name: x.grad.float() for name, x in layer.named_parameters()}
        optimiser.step()
        found.append(loss.item())
    return found, gradients


@pytest.mark.gpu
@needs_mamba_ssm
def test_optimiser_steps_give_mamba_ssms_losses(hopper, their_module):
    layer = their_module.Mamba3(1024, is_mimo=True, rope_fraction=1.0, chunk_size=16, device=hopper, dtype=BF16)
    u = torch.randn(1, 2048, 1024, dtype=BF16, device=hopper)
    target = u.roll(1, 1).float() / 16
    theirs, their_gradients = losses(copy.deepcopy(layer), u, target)
    drop_in.install()
    ours, our_gradients = losses(layer, u, target)
    errors = {name: float((our_gradients[name] - x).norm() / x.norm()) for name, x in their_gradients.items()}
    # mamba-ssm rounds mimo_x and mimo_o to bf16. Each starts with equal elements, which all round one way by up to
    # 2^-8, and the loss goes with the square of both.
    assert theirs[-1] < 0.7 * theirs[0] and ours == pytest.approx(theirs, rel=4 * 2**-8)
    assert max(errors.values()) < 0.02, errors


@pytest.mark.gpu
@needs_mamba_ssm
def test_the_module_decodes_what_it_would_prefill(hopper, their_module):
    their_step = their_module.Mamba3.step  # it needs rows of projections that 8 divides, which takes 8 heads
    layer = drop_in.install()(256, is_mimo=True, chunk_size=16, layer_idx=0, device=hopper, dtype=BF16)
    u = torch.randn(2, 50, 256, dtype=BF16, device=hopper)
    with torch.no_grad():
        layer.B_bias.normal_(), layer.C_bias.normal_()
        whole, cache = layer(u).float(), SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})
        pieces = [layer(u[:, :40], inference_params=cache)]
        prefilled, cache.seqlen_offset = copy.deepcopy(cache.key_value_memory_dict[0]), 40
        pieces += [layer(u[:, t : t + 1], inference_params=cache) for t in range(40, 50)]
        assert (torch.cat(pieces, 1) - whole)[:, 40:].norm() < 0.02 * whole[:, 40:].norm()
        if their_module.mamba3_step_fn:  # their step goes on from our state too
            y = their_step(layer, u[:, 40], *prefilled)[0]
            assert (y - whole[:, 40]).norm() < 0.02 * whole[:, 40].norm()
