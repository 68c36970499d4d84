"""The MiniMax-H3 references against their definitions, and the experiments on a CPU."""

import math

import pytest
import torch
from harness import QUICK, run

from runner.references import fp8_linear, modulate, nvfp4, qknorm_rope, swiglu

pytestmark = pytest.mark.slow
ONE, F64 = torch.ones(1), torch.float64


def test_the_fusions_element_by_element():
    values = modulate.residual_inputs(2, 5, 8, 3, F64, "cpu")
    x, branch, index, gate, weight, scale, shift = values.values()
    hidden, out = modulate.residual_modulate(**values).values()
    row, h = index[4], x[1, 4] + gate[index[4]] * branch[1, 4]
    normed = h / math.sqrt(sum(h**2) / 8 + 1e-6)
    torch.testing.assert_close((hidden[1, 4], out[1, 4]), (h, normed * weight * (1 + scale[row]) + shift[row]))

    assert float(swiglu.swiglu(torch.tensor([3.0, 2.0], dtype=F64))) == pytest.approx(3 * 2 / (1 + math.exp(-2)))

    x, weight, cos, sin = values = qknorm_rope.inputs(2, 3, 2, 128, 96, F64, "cpu").values()
    out, n = (
        qknorm_rope.qknorm_rope(*values)[1, 2, 1],
        x[1, 2, 1] / math.sqrt(sum(x[1, 2, 1] ** 2) / 128 + 1e-6) * weight,
    )
    expected = [n[5] * cos[2, 5] - n[53] * sin[2, 5], n[53] * cos[2, 53] + n[5] * sin[2, 53], n[96]]
    torch.testing.assert_close(out[[5, 53, 96]], torch.stack(expected))


def test_the_nvfp4_test_vector():
    x = torch.tensor([[0, 0.25, 0.5, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.3, -1, -2.4, -3, -5.5, -6]]).bfloat16()
    codes, scales = nvfp4.quantize(x, ONE).values()
    assert bytes(codes[0].tolist()).hex(" ") == "00 21 42 64 76 a9 dc ff"
    assert scales.shape == (128, 4) and scales.flatten().tolist() == [0x38] + [0] * 511


def test_the_scale_layout():
    scales = torch.randint(1, 256, (141, 7), dtype=torch.uint8)
    flat = nvfp4.swizzle(scales).flatten()
    for m, j in scales.nonzero().tolist():
        assert flat[512 * (m // 128 * 2 + j // 4) + 16 * (m % 32) + 4 * (m % 128 // 32) + j % 4] == scales[m, j]
    assert len(flat) == 256 * 8 and flat.count_nonzero() == scales.numel()


def test_zeros_infinities_and_nan():
    x = torch.zeros(4, 16)
    x[1, :2], x[2, :2], x[3] = torch.tensor([-math.inf, 448]), torch.tensor([math.nan, 1]), 6 * 2.0**-10
    decoded = nvfp4.decode(*nvfp4.quantize(x, ONE).values(), F64)
    assert not decoded[::3].any() and decoded[1, :2].tolist() == [-2688, 448] and decoded[2].isnan().all()
    assert nvfp4.weight_scale(torch.zeros(4, 16)) == 1


def test_costs_at_the_real_shapes():
    block = (1, 15100, 5376, 14336, 56, 128)
    assert (
        nvfp4.linear_cost(*block, "fc_in")["flops"]
        == fp8_linear.cost(*block, "fc_in")["flops"]
        == pytest.approx(4.66e12, rel=2e-3)
    )
    assert round(nvfp4.quantize_cost(*block, "fc_out")["bytes"] / 1e6) == 555
    assert round(qknorm_rope.cost(1, 15100, 56, 128, 96, torch.bfloat16)["bytes"] / 1e6) == 439


def test_the_experiments(tmp_path):
    done = run(
        tmp_path,
        "experiment=h3_linear",
        "shape=tiny",
        "device=cpu",
        "backend=eager,flashinfer",
        "kernel.linear=fc_in",
        "-m",
        *QUICK,
    )
    errors = {
        record["kernel"]: record["metrics"].get("rel_l2_unquantised")
        for record in done.records
        if record["status"] == "pass"
    }
    assert done.code == 0 and "rel_l2_unquantised" in done.out
    assert errors == {
        "nvfp4_quantize": None,
        "nvfp4_linear": pytest.approx(0.134, abs=0.004),
        "fp8_linear": pytest.approx(0.037, abs=0.003),
    }
    done = run(tmp_path, "experiment=h3_elementwise", "shape=tiny", "device=cpu", "backend=eager", "-m", *QUICK)
    assert done.code == 0 and "7 pass" in done.out
