"""Awkward problems for the MiniMax-H3 kernels. As a script, it runs them all on the CPU."""

import math
from functools import partial

import torch
from harness import trial

from runner.kernels.modulate import triton_rows
from runner.kernels.nvfp4 import triton_linear, triton_quantize
from runner.kernels.qknorm_rope import triton_rope
from runner.kernels.swiglu import triton_swiglu
from runner.measure.spec import Recipe
from runner.references import modulate, nvfp4, qknorm_rope, swiglu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# ours, the reference, its input maker, and two sets of sizes: aligned and ragged
FUSIONS = {
    "norm": (
        triton_rows.rmsnorm_modulate,
        modulate.rmsnorm_modulate,
        modulate.norm_inputs,
        (2, 3, 5376, 3),
        (2, 5, 301, 2),
    ),
    "residual": (
        triton_rows.residual_modulate,
        modulate.residual_modulate,
        modulate.residual_inputs,
        (1, 3, 5376, 3),
        (2, 5, 301, 2),
    ),
    "last": (
        triton_rows.residual_modulate,
        modulate.residual_modulate,
        partial(modulate.residual_inputs, norm=False),
        (1, 3, 5376, 3),
        (2, 5, 301, 1),
    ),
    "chain": (triton_rows.chain, modulate.chain, modulate.chain_inputs, (1, 2, 512, 3), (2, 2, 301, 2)),
    "swiglu": (triton_swiglu.swiglu, swiglu.swiglu, swiglu.inputs, (2, 2, 2560), (2, 5, 301)),
    "rope": (
        triton_rope.qknorm_rope,
        qknorm_rope.qknorm_rope,
        qknorm_rope.inputs,
        (2, 2, 56, 128, 96),
        (2, 3, 5, 40, 14),
    ),
}
VARIANTS = [(0, BF16, None), (0, FP16, "padded"), (1, FP32, "interleaved"), (1, FP16, None)]


def check_fusion(name, variant, device):
    ours, reference, make, *sizes = FUSIONS[name]
    ragged, dtype, layout = variant
    # The interpreter truncates to bf16 where a GPU rounds.
    dtype = FP16 if dtype == BF16 and device.type == "cpu" else dtype
    make = partial(make, *sizes[ragged], dtype, device)
    record = trial(ours, make, reference, device, recipe=Recipe(layout=layout), timer="none")
    assert record["status"] == "pass", (name, variant, record["reason"])
    expected = reference(**make())
    return record["peak_mib"] * 2**20, sum(
        x.nbytes for x in (expected.values() if isinstance(expected, dict) else [expected])
    )


def check_bad_index(device):
    values = modulate.residual_inputs(2, 5, 512, 3, FP16, device)
    values["index"] = torch.tensor([0, 3, -1, 2**40, 2], device=device)
    normed = triton_rows.rmsnorm_modulate(**{name: x for name, x in values.items() if name not in ("branch", "gate")})
    chained = triton_rows.chain(**modulate.chain_inputs(2, 5, 512, 3, FP16, device) | {"index": values["index"]})
    for out in (*triton_rows.residual_modulate(**values), normed, *chained):
        assert out[:, 1:4].isnan().all() and out[:, ::4].isfinite().all()


def awkward_matrix(dtype, device, rows=141):
    """Every size of scale, exact ties, blocks of zeros and values that are not finite."""
    torch.manual_seed(0)
    x = torch.randn(rows, 208) * torch.logspace(-4.5, 4, rows)[:, None]
    x[3], x[4, :16], x[5, 16:32] = torch.arange(208) % 25 / 4 * (-1) ** torch.arange(208), 0.0, -0.0
    x[3, ::16] = 6
    x[6, 3], x[6, 20], x[6, 40], x[7, :2] = math.inf, -math.inf, math.nan, torch.tensor([-math.nan, math.inf])
    return x.to(device, dtype)


def check_quantize(device, rows=141, **knobs):
    for dtype, g in ((BF16, 1.0), (FP16, 1.0), (BF16, 37.3)):
        x, g = awkward_matrix(dtype, device, rows), torch.tensor([g], device=device)
        expected = nvfp4.quantize(x.cpu(), g.cpu()).values()
        for view in (x, x.T.contiguous().T):
            assert all(
                torch.equal(a.cpu(), b)
                for a, b in zip(triton_quantize.quantize(view, g, **knobs), expected, strict=True)
            )


def check_linear(device):
    """Every code under every scale decodes exactly, and the product passes."""
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8, device=device).repeat(
        128, 2
    )
    scales = nvfp4.swizzle(torch.arange(256, device=device).to(torch.uint8).view(128, 2))
    exact = nvfp4.decode(codes, scales, torch.float64)
    torch.testing.assert_close(triton_linear.decode(codes, scales).double(), exact, rtol=0, atol=0, equal_nan=True)
    make = partial(nvfp4.linear_inputs, 1, 141, 208, 176, 3, 48, BF16, device, "fc_out")
    for layout in (None, "interleaved"):
        record = trial(
            triton_linear.linear,
            make,
            nvfp4.linear,
            device,
            operator={"oracle": nvfp4.linear_oracle},
            recipe=Recipe(layout=layout),
            timer="none",
        )
        assert record["status"] == "pass", record["reason"]


if __name__ == "__main__":
    cpu = torch.device("cpu")
    for name in FUSIONS:
        for variant in VARIANTS[1:3]:
            check_fusion(name, variant, cpu)
    check_bad_index(cpu)
    check_quantize(cpu, rows=30)
    check_linear(cpu)
    print("all right")
