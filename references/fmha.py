"""Attention: q [B,H,T,D] against k and v [B,Hkv,S,D]. docs/fmha.md defines the operator."""

import math
from typing import Any

import torch
from torch import Tensor

from runner.references import fmha_layouts

SCORES_PER_PIECE = 2**27  # 1 GiB in float64


def inputs(
    batch: int,
    heads: int,
    kv_heads: int,
    q_len: int,
    kv_len: int,
    head_dim: int,
    dtype: torch.dtype,
    device: torch.device,
    token_major: bool = False,
    deviation: float = 1.0,
    score: float | None = None,
    value_dim: int | None = None,
    lengths: str = "equal",
    page_size: int | None = None,
    mode: str = "fwd",
) -> dict[str, Tensor]:
    """Normal q, k and v, whose scores have that standard deviation. `token_major` stores them as [B,tokens,heads,D].

    With `score`, every score is about that number. They are all exactly equal, so that no rounding can reorder them.
    """

    def normal(items: int, count: int, length: int, width: int) -> Tensor:
        if token_major:
            return torch.randn(items, length, count, width, dtype=dtype, device=device).transpose(1, 2)
        return torch.randn(items, count, length, width, dtype=dtype, device=device)

    indices: dict[str, Any] = dict(fmha_layouts.offsets(batch, q_len, kv_len, lengths, page_size))
    if lengths == "packed":
        batch, q_len, kv_len = 1, batch * q_len, batch * kv_len
    cache = batch, kv_heads, kv_len
    if page_size:
        indices["page_table"] = fmha_layouts.shuffled_pages(batch, kv_len, page_size)
        cache = batch * math.ceil(kv_len / page_size), kv_heads, page_size
    q = normal(batch, heads, q_len, head_dim).mul_(deviation)
    k, v = normal(*cache, head_dim), normal(*cache, value_dim or head_dim)
    if score is not None:
        # The keys get as little of it as can be. What they all share cancels in dq, and leaves only its rounding error.
        product = score * math.sqrt(head_dim)
        size = min(abs(product), 2**13 if dtype == torch.float16 else math.inf) or 1
        if mode != "fwd" and abs(product) > 4 * size:
            raise NotImplementedError("in fp16 such scores need keys so large that dq is lost in their rounding error")
        q.zero_()[..., 0], k[..., 0] = size, product / size
    return {"q": q, "k": k, "v": v} | {
        name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in indices.items()
    }


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    normalize: bool = True,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    in_pieces: bool = True,
    deterministic: bool = False,
) -> dict[str, Tensor]:
    """The plain formula, a sequence and a block of its query rows at a time, so that long sequences fit.

    It is deterministic whether or not that is asked for.
    """

    def attend(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
        q_len, kv_len = max(q.shape[2], 1), k.shape[2]
        step = max(1, SCORES_PER_PIECE // max(q.shape[0] * q.shape[1] * kv_len, 1)) if in_pieces else q_len
        pieces = []
        for first in range(0, q_len, step):
            rows = q[:, :, first : first + step]
            scores = _scores(rows, k, scale, softcap)
            if causal or window:
                scores = scores.masked_fill(
                    ~visible(rows.shape[2], kv_len, first + kv_len - q_len, causal, window, q.device), -math.inf
                )
            pieces.append(_weighted(scores, v, normalize))
        return _joined(pieces, 2)

    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        return _joined([attend(*x) for x in fmha_layouts.packed_sequences(q, k, v, cu_seqlens_q, cu_seqlens_k)], 2)
    if kv_starts is not None or kv_lens is not None:
        return _joined([attend(*x) for x in fmha_layouts.cached_sequences(q, k, v, kv_starts, kv_lens, page_table)], 0)
    return attend(q, k, v)


def attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, normalize: bool = True, **options: Any
) -> dict[str, Tensor]:
    """The plain formula, with every score in memory."""
    return reference(q, k, v, causal, normalize, **options, in_pieces=False)


def visible(rows: int, keys: int, diagonal: int, causal: bool, window: int | None, device: torch.device) -> Tensor:
    """Which keys each row sees, if row i's own key is i + diagonal."""
    seen = torch.ones(rows, keys, dtype=torch.bool, device=device)
    if window:
        reach = min(window, rows + keys + abs(diagonal)) - 1
        seen = seen.triu(diagonal - reach).tril(diagonal + reach)
    return seen.tril(diagonal) if causal else seen


def _joined(pieces: list[dict[str, Tensor]], axis: int) -> dict[str, Tensor]:
    return {name: torch.cat([x[name] for x in pieces], axis) for name in pieces[0]} if pieces[1:] else pieces[0]


def _scores(q: Tensor, k: Tensor, scale: float | None, softcap: float | None) -> Tensor:
    (batch, heads, rows, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    scores = (q.reshape(batch, kv_heads, heads // kv_heads * rows, head_dim) @ k.mT).view(batch, heads, rows, keys)
    scores = scores.to(torch.promote_types(q.dtype, torch.float32))
    scores = scores / math.sqrt(head_dim) if scale is None else scores * scale
    return softcap * (scores / softcap).tanh() if softcap else scores


def _weighted(scores: Tensor, v: Tensor, normalize: bool) -> dict[str, Tensor]:
    (batch, heads, rows, keys), (_, kv_heads, _, value_dim) = scores.shape, v.shape
    row_max = scores.amax(-1) if keys else scores.new_full((batch, heads, rows), -math.inf)
    empty = row_max == -math.inf
    weights = (scores - row_max.masked_fill(empty, 0)[..., None]).exp()
    row_sum = weights.sum(-1)
    if v.is_cpu and v.itemsize == 2:  # without 16-bit matrix units, torch is ten times as fast on columns
        v = v.mT.contiguous().mT
    out = (weights.to(v.dtype).view(batch, kv_heads, heads // kv_heads * rows, keys) @ v).view(
        batch, heads, rows, value_dim
    )
    if not normalize:
        return {"out": out, "row_max": row_max, "row_sum": row_sum}
    divisor = row_sum.masked_fill(empty, 1)
    return {"out": (out / divisor[..., None]).to(v.dtype), "lse": row_max + divisor.log()}


def ranges(q: Tensor, k: Tensor, v: Tensor, out: Tensor, causal: bool = False, **outputs: Tensor) -> dict[str, float]:
    """The range of a result beside the true one, and its first row's LSE if it has statistics."""
    true = reference(q.double(), k.double(), v.double(), causal, normalize="row_sum" not in outputs)["out"]
    figures = {"out_min": out.min(), "out_max": out.max(), "true_min": true.min(), "true_max": true.max()}
    lse = outputs["row_max"] + outputs["row_sum"].log() if "row_sum" in outputs else outputs.get("lse")
    if lse is not None:
        figures |= {"lse": lse[0, 0, 0], "exp_lse": lse[0, 0, 0].double().exp()}
    return {name: float(value) for name, value in figures.items()}


def cost(
    batch: int,
    heads: int,
    kv_heads: int,
    q_len: int,
    kv_len: int,
    head_dim: int,
    dtype: torch.dtype,
    mode: str = "fwd",
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    value_dim: int | None = None,
    lengths: str = "equal",
    page_size: int | None = None,
) -> dict[str, float]:
    """Of the pairs of a query and a key that it sees, and of the keys that any query sees."""
    if heads % kv_heads:
        raise ValueError(f"kv_heads={kv_heads} does not divide heads={heads}")
    for name, value in {"window": window, "value_dim": value_dim}.items():
        if value is not None and (type(value) is not int or value < 1):
            raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
    if scale is not None and type(scale) not in (int, float):
        raise ValueError(f"scale must be a number, not {scale!r}")
    if softcap is not None and (type(softcap) not in (int, float) or softcap <= 0):
        raise ValueError(f"softcap must be a number above 0, not {softcap!r}")
    given = fmha_layouts.offsets(batch, q_len, kv_len, lengths, page_size)
    pairs = keys = 0
    for rows, length in fmha_layouts.sequence_sizes(batch, q_len, kv_len, given):
        reach = window or rows + length
        pairs += _keys_before(rows, length, 1 if causal else reach) - _keys_before(rows, length, 1 - reach)
        keys += min(length, rows + reach - 1)
    width = head_dim + (value_dim or head_dim)
    flops = 2 * heads * pairs * width
    moved = (batch * heads * q_len + kv_heads * keys) * width * dtype.itemsize + 4 * batch * heads * q_len
    if mode == "bwd":  # five products against the forward's two, and a gradient for every tensor
        return {"flops": flops + 2 * heads * pairs * (width + head_dim), "bytes": 2 * moved}
    return {"flops": flops, "bytes": moved}


def _keys_before(rows: int, keys: int, ahead: int) -> int:
    """The sum, over the rows, of the keys that lie before the one that is `ahead` of the row's own."""

    def triangle(n: int) -> int:
        return max(n, 0) * (n + 1) // 2

    last = keys + ahead - 1
    return triangle(last) - triangle(last - rows) - triangle(last - keys) + triangle(last - keys - rows)
