"""The whole MiniMax-H3 block, and the fused steps that it is made of: emulated, or on a GPU."""

import contextlib
import math

import pytest
import torch

from runner import ops
from runner.kernels.h3_layer import ours, peers
from runner.records.rates import rates
from runner.references import h3_layer, modulate, nvfp4, qknorm_rope, sparse_attention, swiglu, video_tiles
from runner.references.h3_layer import FORMATS, quantize

CPU, BF16 = torch.device("cpu"), torch.bfloat16
SMALL, RAGGED = (1, [9], 2, 3, 5, 64, 48, 32, 1, 64, 48, 3), (2, [70, 9], 9, 6, 10, 64, 208, 176, 3, 128, 96, 3)
QUANTISED = pytest.mark.parametrize("to", FORMATS[1:])


@pytest.fixture
def launches(device):
    pytest.importorskip("triton")
    from emulator.launchers import triton_launches

    torch.manual_seed(0)
    return contextlib.nullcontext if device.type == "cuda" else triton_launches


def widened(values):
    return {name: x.float() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in values.items()}


def split(values):
    """What a call takes, and what a set-up takes besides."""
    return list(values.values())[:6], dict(list(values.items())[6:])


def check_block(prepare, values, context=contextlib.nullcontext, **options):
    """With every tile kept, no near tie can add to the error, which must then be about the plain reference's."""
    (inputs, weights), options = split(values), {"sparsity": 0.0} | options
    exact, plain = h3_layer.block(**widened(values), **options), h3_layer.block(**values, **options)
    with context():
        out = prepare(*inputs, **weights, **options)(*inputs)
    assert out.dtype == BF16 and (out - exact).norm() <= 1.3 * (plain - exact).norm()


def test_the_reference_against_dense_attention():
    values = widened(h3_layer.inputs(*SMALL, BF16, CPU))
    (x, index, tables, cos, sin, layout), w = split(values)
    w["w_qkvg"][192:] = 0  # no gate, so no coarse branch
    tables = tables[:, index]
    y = torch.rms_norm(x, [48], w["norm_weights"][0], 1e-6) * (1 + tables[1]) + tables[0]
    q, k, v, _ = (y @ w["w_qkvg"].T)[:, :, None].chunk(4, 3)
    q, k = (qknorm_rope.qknorm_rope(z, weight, cos, sin) for z, weight in zip((q, k), w["qk_weights"], strict=True))
    x = x + tables[2] * (
        torch.nn.functional.scaled_dot_product_attention(*(z[:, :, 0] for z in (q, k, v))) @ w["w_out"].T
    )
    y = torch.rms_norm(x, [48], w["norm_weights"][1], 1e-6) * (1 + tables[4]) + tables[3]
    x = x + tables[5] * (swiglu.swiglu(y @ w["w_fc_in"].T) @ w["w_fc_out"].T)
    torch.testing.assert_close(h3_layer.block(**values, sparsity=0.0), x, atol=1e-4, rtol=1e-4)
    assert len(x[0]) == layout.tokens


def test_rounding_to_nvfp4_is_the_quantiser_and_its_decoder():
    x = torch.randn(40, 64).mul(torch.logspace(-4, 4, 40)[:, None]).bfloat16()
    decoded = nvfp4.decode(*nvfp4.quantize(x, torch.tensor([4.0])).values(), BF16)
    assert torch.equal(quantize(x, "nvfp4", 0.25), decoded)


def test_each_format_reports_its_error():
    values = h3_layer.inputs(*SMALL, BF16, CPU)
    named = {name: x for name, x in values.items() if name != "input_scales"}
    errors = [h3_layer.metrics(h3_layer.block(**values, linears=to), **named)["rel_l2_vs_bf16"] for to in FORMATS]
    assert errors[0] == 0 and 0.02 < errors[1] < 0.1 < errors[2] < 0.4


@pytest.mark.parametrize("linears", ["bf16", "nvfp4"])
def test_the_peers_steps_make_the_block(linears, monkeypatch):
    def around_the_plain_kernel(*inputs, **rest):
        return peers.compiled_around(lambda *x: sparse_attention.attention(*x)["out"], **rest)

    monkeypatch.setattr(peers, "compile_afresh", lambda step: step)
    for prepare in (peers.eager, around_the_plain_kernel):
        check_block(prepare, h3_layer.inputs(*SMALL, BF16, CPU), linears=linears)


def test_bad_arguments():
    inputs, weights = split(h3_layer.inputs(*SMALL, BF16, CPU))
    for change, words in (
        ({"w_out": weights["w_out"].T}, "expected weights"),
        ({"linears": "int8"}, "linears must be"),
        ({"input_scales": (1, 1, 0, 1)}, "four positive"),
    ):
        with pytest.raises(ValueError, match=words):
            ops.H3Layer(**weights | change)
    with pytest.raises(NotImplementedError, match="x in bf16"):
        ops.H3Layer(**weights)(inputs[0].float(), *inputs[1:])
    with pytest.raises(ValueError, match="multiple of 16"):
        ops.swiglu_quantize(torch.ones(3, 48, device="meta"), "nvfp4")


@pytest.mark.slow
@QUANTISED
def test_quantising_is_exact(device, launches, to):
    x = torch.randn(45, 48).mul(torch.logspace(-5, 5, 45)[:, None]).bfloat16().to(device)
    x[20, :3], x[21, :16], x[22, 17] = torch.tensor([math.inf, -math.inf, -0.0]), 0, math.nan
    with launches():
        out = ops.quantize(x, to, 0.25)
    torch.testing.assert_close(out.float(), quantize(x, to, 0.25).float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.gpu
@QUANTISED
@pytest.mark.parametrize("width", [16, 304, 5376])
def test_fused_quantising_rounds_the_unrounded_result(hopper, to, width):
    values, x = modulate.residual_inputs(2, 67, width, 3, BF16, hopper), torch.randn(3, 50, 2 * width).to(hopper, BF16)
    norm = {name: values[name] for name in ("x", "index", "weight", "scale", "shift")}
    hidden, out = ops.modulate_quantize(**values, to=to, input_scale=0.3)
    assert torch.equal(hidden, ops.residual_modulate(**values)[0])
    for result, exact in (
        (out, modulate.residual_modulate(**widened(values))["out"]),
        (ops.modulate_quantize(**norm, to=to, input_scale=0.3), modulate.rmsnorm_modulate(**widened(norm))),
        (ops.swiglu_quantize(x, to, 0.3), swiglu.swiglu(x.float())),
    ):
        assert (result.float() != quantize(exact, to, 0.3).float()).float().mean() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize(
    ("tile", "heads", "head_dim", "rotary_dim"), [(64, 8, 128, 96), (256, 3, 40, 14), (64, 1, 8, 0)]
)
def test_pooling_inside_the_norm(hopper, tiled, tile, heads, head_dim, rotary_dim):
    layout = ops.Layout.of([70, 9], 5, 6, 7, tile)
    values = qknorm_rope.inputs(2, layout.tokens, 2 * heads, head_dim, rotary_dim, BF16, hopper)
    values["x"] = values["x"][:, :, heads:]
    out, means = ops.vsa_pool(**values, layout=layout, tiled=tiled)
    exact = qknorm_rope.qknorm_rope(**widened(values))
    in_tiles = video_tiles.scatter(exact, layout)
    torch.testing.assert_close(out.float(), in_tiles.transpose(1, 2) if tiled else exact, atol=1e-5, rtol=2**-8)
    torch.testing.assert_close(means, video_tiles.pool(in_tiles, video_tiles.geometry(layout, hopper).sizes))


@pytest.mark.slow
def test_our_block_emulated():
    pytest.importorskip("triton")
    from emulator.launchers import triton_launches

    def prepare(*inputs, **rest):
        return ours.prepare(*inputs, **rest, language="triton")

    check_block(prepare, h3_layer.inputs(*SMALL, BF16, CPU), triton_launches, linears="nvfp4")


@pytest.mark.gpu
@pytest.mark.parametrize("linears", FORMATS)
@pytest.mark.parametrize("language", ["cute", "triton"])
def test_our_block_on_a_gpu(hopper, language, linears):
    def prepare(*inputs, **rest):
        return ours.prepare(*inputs, **rest, language=language)

    check_block(prepare, h3_layer.inputs(*RAGGED, BF16, hopper), linears=linears)


@pytest.mark.gpu
def test_our_block_under_torch_compile_and_in_a_cuda_graph(hopper):
    inputs, weights = split(h3_layer.inputs(*RAGGED, BF16, hopper))
    layer, graph = ops.H3Layer(**weights, linears="fp8"), torch.cuda.CUDAGraph()
    expected = layer(*inputs)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs), expected)
    with torch.cuda.graph(graph):
        out = layer(*inputs)
    graph.replay()
    assert torch.equal(out, expected)


def test_fp8_linears_count_at_twice_the_rate_in_the_roofline():
    sizes, ceilings = (1, [70, 9], 5, 6, 7, 64, 208, 176, 2, 64, 48, torch.bfloat16), {"matmul_tflops": {"bf16": 1e-3}}
    plain, fp8 = (rates(h3_layer.cost(*sizes, x) | {"bytes": 0}, 1.0, ceilings, "bf16") for x in ("bf16", "fp8"))
    linears = 2 * 289 * 208 * (5 * 128 + 3 * 176)
    assert plain["tflops"] == fp8["tflops"] and fp8["metrics"] == {"tokens": 289}
    assert plain["roofline"] - fp8["roofline"] == pytest.approx(linears / 2 / 1e3)
