"""DSA index scores: out[b,s,t] = Σ_h weights[s,b,h] · relu(q[s,b,h] · k[t,b]). docs/dsa_index.md says more."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

FP8 = torch.float8_e4m3fn
SCORES_PER_PIECE = 2**27
RANGES = ("none", "causal", "packed")


def key_ranges(kind: str, sq: int, sk: int) -> tuple[Tensor, Tensor]:
    """Row s sees keys start[s] ≤ t < end[s]. The last query is the last key; `packed` has four unequal documents."""
    end = (torch.arange(sq, device="cpu") + sk - sq + 1).clamp(min=0)
    start = torch.zeros_like(end)
    if kind == "packed":
        for border in (sk * 2 // 7, sk * 5 // 8, sk * 9 // 10):
            start[end > border] = border
    return start.int(), end.int()


def quantize(q: Tensor, weights: Tensor, k: Tensor) -> dict[str, Tensor]:
    """As DeepSeek V3.2 does: each vector to e4m3 by a power of two, with q's scale folded into the weights."""

    def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
        scale = (x.float().abs().amax(-1).clamp(min=1e-4) / 448).log2().ceil().exp2()
        return (x / scale[..., None]).clamp(-448, 448).to(FP8), scale

    (q, q_scale), (k, k_scale) = to_fp8(q), to_fp8(k)
    return {"q": q, "weights": weights * q_scale / math.sqrt(q.shape[2] * q.shape[3]), "k": k, "k_scale": k_scale}


def inputs(
    b: int,
    sq: int,
    sk: int,
    h: int,
    d: int,
    dtype: torch.dtype,
    device: torch.device,
    ranges: str = "none",
    signed: bool = True,
    mode: str = "fwd",
) -> dict[str, Tensor]:
    q, weights, k = (0.1 * torch.randn(shape, device=device) for shape in ((sq, b, h, d), (sq, b, h), (sk, b, d)))
    weights = weights if signed else weights.abs()
    if mode == "bwd":
        # On this grid every dot product is exact in fp32, so that no order of summation can move one across the
        # ReLU's kink and change a gradient by a whole term.
        q, k = ((x * 1024).round() / 1024 for x in (q, k))
    values = (
        quantize(q, weights, k) if dtype == FP8 else {"q": q.to(dtype), "weights": weights.to(dtype), "k": k.to(dtype)}
    )
    if ranges != "none":
        values["start"], values["end"] = (x.to(device) for x in key_ranges(ranges, sq, sk))
    return values


def finish(scores: Tensor, k_scale: Tensor | None, start: Tensor | None, end: Tensor | None) -> Tensor:
    if k_scale is not None:
        scores = scores * k_scale.T[:, None]
    if start is not None and end is not None:
        keys = torch.arange(scores.shape[2], device=scores.device)
        scores = scores.masked_fill((keys < start[..., None]) | (keys >= end[..., None]), -math.inf)
    return scores


def materialised(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None = None,
    start: Tensor | None = None,
    end: Tensor | None = None,
) -> Tensor:
    """The plain formula, with every head's scores in memory."""
    wide = torch.promote_types(weights.dtype, torch.float32)
    scores = torch.einsum("sbhd,tbd->bsht", q.to(wide), k.to(wide)).relu()
    return finish((scores * weights.transpose(0, 1)[..., None]).sum(2), k_scale, start, end)


def _on_fp8_tensor_cores(q: Tensor, weights: Tensor, k: Tensor) -> Tensor:
    """The plain formula at dtype fp8. Hopper's fp8 units keep about 14 bits of a sum, in cuBLAS as in any kernel."""
    (sq, b, h, d), sk, one = q.shape, k.shape[0], torch.ones((), device=q.device)
    items = []
    for item in range(b):
        rows, keys = (
            pad(x.view(torch.uint8), (0, -d % 16, 0, -len(x) % 16)).contiguous().view(FP8)
            for x in (q[:, item].flatten(0, 1), k[:, item])
        )
        scores = torch._scaled_mm(rows, keys.T, one, one, out_dtype=torch.float32)[: sq * h, :sk]
        items.append((scores.relu().view(sq, h, sk) * weights[:, item, :, None]).sum(1))
    return torch.stack(items)


def reference(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None = None,
    start: Tensor | None = None,
    end: Tensor | None = None,
) -> Tensor:
    """The plain formula, a block of queries at a time."""
    has_fp8_units = q.is_cuda and torch.cuda.get_device_capability(q.device) >= (8, 9)
    natively = q.dtype == FP8 and weights.dtype == torch.float32 and has_fp8_units and not weights.requires_grad
    formula = _on_fp8_tensor_cores if natively else materialised
    step = max(1, SCORES_PER_PIECE // (q.shape[1] * q.shape[2] * k.shape[0]))
    pieces = [formula(rows, factors, k) for rows, factors in zip(q.split(step), weights.split(step), strict=True)]
    return finish(torch.cat(pieces, dim=1), k_scale, start, end)


def cost(
    b: int, sq: int, sk: int, h: int, d: int, dtype: torch.dtype, ranges: str = "none", mode: str = "fwd"
) -> dict[str, float]:
    if ranges not in RANGES:
        raise ValueError(f"kernel.ranges must be one of {', '.join(RANGES)}, not '{ranges}'")
    pairs = sq * sk
    if ranges != "none":
        start, end = key_ranges(ranges, sq, sk)
        pairs = int((end - start).sum())
    factors = 4 * b * (sq * h + sk) if dtype == FP8 else b * sq * h * dtype.itemsize
    read, written = b * (sq * h + sk) * d * dtype.itemsize + factors, 4 * b * sq * sk
    return {
        "flops": 2 * b * pairs * h * d * (3 if mode == "bwd" else 1),  # the backward recomputes the scores
        "bytes": read * (2 if mode == "bwd" else 1) + written,
        "intermediate_mib": written * h / 2**20,
        "output_mib": written / 2**20,
    }
