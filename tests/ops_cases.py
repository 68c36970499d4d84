"""A small call of each function of `runner.ops`. As a script, it tries those that Triton's interpreter can run."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runner import ops
from runner.kernels.mamba3_mimo.checks import SCHEDULE
from runner.references import (
    dsa_index,
    fmha,
    mamba3_mimo,
    modulate,
    nvfp4,
    qknorm_rope,
    sparse_attention,
    swiglu,
    video_tiles,
    vsa,
)

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
VIDEO = (1, [9], 4, 4, 5, 64, 1, 64)


def _mamba(device):
    values = mamba3_mimo.inputs(1, 75, 2, 1, 128, 64, 4, 2, device)
    return {name: x if name in SCHEDULE else x.to(BF16) for name, x in values.items()}


def _fp8(device):
    x, weight = (torch.randn(rows, 64, device=device).to(FP8) for rows in (48, 32))
    return {
        "x": x,
        "x_scale": torch.rand((), device=device),
        "weight": weight,
        "w_scale": torch.ones((), device=device),
    }


def _nvfp4_operands(device):
    values = nvfp4.linear_inputs(1, 9, 48, 32, 2, 16, BF16, device, "fc_out")
    return {name: x for name, x in values.items() if not name.startswith("_")}


def _sdpa(device):
    values = fmha.inputs(1, 2, 1, 70, 90, 64, FP16, device).values()
    return dict(zip(("query", "key", "value"), values, strict=True)) | {"is_causal": True, "enable_gqa": True}


def _matrix(device):
    return {"x": torch.randn(37, 96, dtype=FP16, device=device), "global_scale": torch.ones(1, device=device)}


def _pooled(device):
    values = vsa.inputs(*VIDEO, FP16, device)
    tiled = {name: video_tiles.scatter(values[name], values["layout"]) for name in "qkv"}
    sizes = video_tiles.geometry(values["layout"], device).sizes
    tokens = {name: x.transpose(1, 2).contiguous() for name, x in tiled.items()} | {"q": values["q"]}
    return values | tokens | {f"{name}_means": video_tiles.pool(x, sizes).contiguous() for name, x in tiled.items()}


def _unpooled(device):
    layout = ops.Layout((9,), (2, 2, 3))
    return qknorm_rope.inputs(2, layout.tokens, 3, 40, 14, FP16, device) | {"layout": layout}


INPUTS = {
    "attention": lambda device: fmha.inputs(1, 2, 1, 70, 90, 64, FP16, device) | {"causal": True},
    "fp4_attention": lambda device: sparse_attention.inputs(*VIDEO, BF16, device) | {"smooth_q": "block"},
    "fp8_linear": _fp8,
    "index_scores": lambda device: dsa_index.inputs(2, 21, 40, 3, 16, FP16, device, "causal"),
    "index_topk": lambda device: dsa_index.inputs(1, 2, 40, 3, 16, FP16, device, "causal") | {"topk": 9},
    "mamba3_mimo": _mamba,
    "modulate_chain": lambda device: modulate.chain_inputs(2, 3, 304, 3, FP16, device),
    "modulate_quantize": lambda device: modulate.residual_inputs(2, 3, 304, 3, FP16, device) | {"to": "nvfp4"},
    "nvfp4_decode": lambda device: dict(
        zip(("codes", "scales"), nvfp4.quantize(**_matrix(device)).values(), strict=True)
    ),
    "nvfp4_linear": _nvfp4_operands,
    "nvfp4_quantize": _matrix,
    "qknorm_rope": lambda device: qknorm_rope.inputs(2, 3, 5, 40, 14, FP16, device),
    "quantize": lambda device: {"x": _matrix(device)["x"], "to": "nvfp4"},
    "residual_modulate": lambda device: modulate.residual_inputs(2, 3, 304, 3, FP16, device),
    "rmsnorm_modulate": lambda device: modulate.norm_inputs(2, 3, 304, 3, FP16, device),
    "scaled_dot_product_attention": _sdpa,
    "sparse_attention": lambda device: sparse_attention.inputs(*VIDEO, FP16, device),
    "swiglu": lambda device: swiglu.inputs(2, 3, 304, FP16, device),
    "swiglu_quantize": lambda device: swiglu.inputs(2, 3, 304, FP16, device) | {"to": "nvfp4"},
    "vsa": lambda device: vsa.inputs(*VIDEO, FP16, device),
    "vsa_attend": _pooled,
    "vsa_pool": _unpooled,
}
# The rest hold PTX, need Hopper, or are not ours.
INTERPRETED = [name for name in INPUTS if name not in ("fp4_attention", "mamba3_mimo", "fp8_linear")]
INTERPRETED = [name for name in INTERPRETED if name not in ("modulate_quantize", "swiglu_quantize", "vsa_pool")]  # slow


class Dispatched(TorchDispatchMode):
    """The last call of one of our ops."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "runner":
            self.call = op, args, kwargs
        return op(*args, **kwargs or {})


def assert_same(a, b):
    torch.testing.assert_close(tree_leaves(a), tree_leaves(b), atol=0, rtol=0)


def check_op(name, values, backend):
    """It passes opcheck, and gives the same result when it is compiled whole."""
    function = getattr(ops, name)
    with Dispatched() as seen:
        expected = function(**values)
    assert seen.call[0].name().startswith(f"runner::{name.removeprefix('scaled_dot_product_')}")
    tests = ["test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    torch.library.opcheck(*seen.call, test_utils=tests[name == "fp8_linear" :])  # test_schema cannot compare fp8
    torch.compiler.reset()
    assert_same(torch.compile(lambda x: function(**x), fullgraph=True, backend=backend)(values), expected)


if __name__ == "__main__":
    cpu = torch.device("cpu")
    for name in INTERPRETED:
        check_op(name, INPUTS[name](cpu), "aot_eager")
    paged = fmha.inputs(2, 2, 1, 2, 20, 16, FP16, cpu, lengths="mixed", page_size=8)
    check_op("attention", paged | {"window": 9, "softcap": 3.0, "scale": 0.5}, "aot_eager")
    values = INPUTS["index_scores"](cpu)
    check_op("index_scores", values | {"q": values["q"].requires_grad_()}, "aot_eager")
    print("all right")
