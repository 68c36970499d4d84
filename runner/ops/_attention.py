"""Attention, dense and sparse, and the scores that choose the keys for DeepSeek's sparse attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.library import LANGUAGE, define_choice, imported, plan_in, without_plan
from runner.kernels.common.plans import Run
from runner.kernels.dsa_index import scores
from runner.kernels.fmha import training
from runner.kernels.fmha.checks import TENSORS, Problem, new_outputs
from runner.references.video_tiles import Layout

QKV = "Tensor q, Tensor k, Tensor v"
SPARSE = {"cute": "sparse_attention.cute.forward", "triton": "sparse_attention.triton_forward"}


def _plan_vsa(language: str, *arguments: Any) -> Run:
    *_, prefix, video, tile, sparsity = arguments
    imported(f"{SPARSE[language]}:attend")  # a missing language must show now, while another can still be chosen
    return partial(imported("vsa.layer:vsa"), layout=Layout(prefix, video, tile), sparsity=sparsity, language=language)


def _fake_attention(*arguments: Any) -> list[Tensor]:
    problem = Problem(*arguments)
    return list(new_outputs(problem.q, (*problem.q.shape[:-1], problem.v.shape[-1]), problem.normalize))


_attention = define_choice(
    "attention",
    f"{QKV}, bool causal=False, bool normalize=True, {LANGUAGE}, float? scale=None, int? window=None, "
    f"float? softcap=None, {', '.join(f'Tensor? {name}=None' for name in Problem._fields[3:TENSORS])}",
    "Tensor[]",
    _fake_attention,
    cute=plan_in("fmha.cute.forward:plan"),
    triton=plan_in("fmha.triton_forward:plan"),
)
_sparse_attention = define_choice(
    "sparse_attention",
    f"{QKV}, Tensor mask, Tensor sizes",
    "(Tensor, Tensor)",
    lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)),
    **{language: without_plan(f"{module}:sparse_attention", 5) for language, module in SPARSE.items()},
)
_vsa = define_choice(
    "vsa",
    f"{QKV}, Tensor gate, int[] prefix, int[] video, int[] tile, float sparsity=0.8",
    "Tensor",
    lambda q, *_: q.new_empty(q.shape),
    **{language: partial(_plan_vsa, language) for language in SPARSE},
)
_fp4_attention = define_choice(
    "fp4_attention",
    f"{QKV}, Tensor? mask=None, Tensor? sizes=None, str smooth_q='none', bool smooth_k=False, bool two_level=False",
    "Tensor",
    lambda q, *_: q.new_empty(q.shape),
    triton=without_plan("fp4_attention.triton_forward:fp4_attention", 5),
)


def attention(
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
    language: str | None = None,
) -> tuple[Tensor, ...]:
    """softmax(scale · q·kᵀ) · v, for multi-head, grouped-query and multi-query attention.

    Query i's own key is i + S − T, where T and S are the lengths of its sequence. So the last query's is the last key.
    In 'cute' both results have a backward, for head dims up to 256, unless the cache is paged or `normalize` is off.

    Args:
        q: [B,H,T,D], bf16, fp16 or fp32, with any strides. D and Dv are at most 512.
        k: [B,Hkv,S,D], in q's dtype. Hkv divides H.
        v: [B,Hkv,S,Dv], in q's dtype.
        causal: a query sees no key after its own.
        normalize: whether to divide by each row's sum of weights.
        scale: of the scores, by default 1 / √D.
        window: a query sees only keys that are less than this far from its own; if causal, that many keys.
        softcap: a scaled score s becomes softcap · tanh(s / softcap).
        cu_seqlens_q, cu_seqlens_k: int32 [N + 1], where each of N packed sequences starts, and the last ends. B is 1.
        kv_starts, kv_lens: int32 [B]. Sequence b has only the keys from kv_starts[b] up to kv_lens[b].
        page_table: int32 [B,pages for each], with kv_lens. Then k and v are [pages,Hkv,page size,D], and key j of
            sequence b is row j % page size of page page_table[b, j // page size].
        language: 'cute' or 'triton'. By default, the first of those that takes the inputs.

    Returns:
        (out, lse), or (out, row_max, row_sum) if not normalised. `out` is [B,H,T,Dv] in q's dtype. The statistics are
        fp32 [B,H,T], in natural logarithms. A row with no keys has out = 0 and lse = −∞.
    """
    indices = cu_seqlens_q, cu_seqlens_k, kv_starts, kv_lens, page_table
    if language in (None, "cute") and training.needs_gradient(q, k, v):
        return training.attention(Problem(q, k, v, *indices, causal, normalize, scale, window, softcap))
    return tuple(_attention(q, k, v, causal, normalize, language, scale, window, softcap, *indices))


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor, *, language: str | None = None
) -> tuple[Tensor, Tensor]:
    """Block-sparse attention. Tile i attends to the first sizes[j] keys of each tile j with mask[i,j].

    Args:
        q, k, v: [B,H,n·E,D], bf16 or fp16, and finite. A tile's E slots are 64, 128 or 256, and D is a multiple of 8
            up to 128.
        mask: bool [B,H,n,n].
        sizes: int32 [n], the real tokens at the front of each tile.
        language: 'cute' or 'triton'. By default, the first of those that takes the inputs.

    Returns:
        out, like q, and lse, fp32 [B,H,n·E]. A row with no keys has out = 0 and lse = −∞.
    """
    return _sparse_attention(q, k, v, mask, sizes, language)


def vsa(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, layout: Layout, sparsity: float = 0.8, *, language: str | None = None
) -> Tensor:
    """A layer of video sparse attention: pooling, choosing tiles, attending, and the gated coarse branch.

    Args:
        q, k, v, gate: [B,L,H,D], bf16 or fp16, in the order that `layout` describes. D is a multiple of 8 up to 128.
        layout: the prefix segments, the video and the shape of a tile, such as `Layout((256, 414), (37, 15, 26))`.
        sparsity: the share of the video's tiles that a video tile leaves out.
        language: of the attention kernel, 'cute' or 'triton'. By default, the first of those that takes the inputs.

    Returns:
        [B,L,H,D], in q's dtype.
    """
    return _vsa(q, k, v, gate, list(layout.prefix), list(layout.video), list(layout.tile), sparsity, language)


def fp4_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    sizes: Tensor | None = None,
    smooth_q: str = "none",
    smooth_k: bool = False,
    two_level: bool = False,
    *,
    language: str | None = None,
) -> Tensor:
    """SageAttention3's FP4 attention, quantisation included, emulated on 16-bit tensor cores.

    Args:
        q, k, v: bf16 [B,H,L,D]. D is a multiple of 16 up to 128.
        mask, sizes: bool [B,H,n,n] and int32 [n], as for `sparse_attention`. They make it block-sparse.
        smooth_q: subtract the mean of each 128 queries ('block'), of all of them ('all'), or nothing ('none').
        smooth_k: subtract k's mean over the tokens first.
        two_level: scale the weights by 2688 before they are rounded.
        language: 'triton' is the only one.

    Returns:
        bf16 [B,H,L,D].
    """
    return _fp4_attention(q, k, v, mask, sizes, smooth_q, smooth_k, two_level, language)


def index_scores(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None = None,
    start: Tensor | None = None,
    end: Tensor | None = None,
    *,
    language: str | None = None,
) -> Tensor:
    """out[b,s,t] = Σ_h weights[s,b,h] · relu(q[s,b,h] · k[t,b]). It has a backward, except in fp8.

    Args:
        q: [sq,b,h,d], bf16, fp16, fp32, fp64 or fp8 e4m3. h is at most 128, and d at most 256.
        weights: [sq,b,h], in q's dtype; fp32 if that is fp8.
        k: [sk,b,d], in q's dtype.
        k_scale: fp32 [sk,b], with fp8 and only then. Column t is multiplied by k_scale[t,b].
        start, end: int32 [sq] or [b,sq]. Row s is −∞ outside start[s] ≤ t < end[s].
        language: 'cuda' or 'triton'. By default, the first of those that takes the inputs.

    Returns:
        [b,sq,sk], in fp32; fp64 for fp64 inputs.
    """
    return scores.index_scores(q, weights, k, k_scale, start, end, language=language)
