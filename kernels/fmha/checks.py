"""What our attention kernels have in common on the host: the arguments that they refuse, and their outputs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from runner.kernels.common.devices import allocator
from runner.kernels.common.library import WITHOUT_GRADIENTS
from runner.kernels.common.plans import Run


class Problem(NamedTuple):
    """The arguments of an attention kernel's `plan`, before its knobs. The first TENSORS go to each call too."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    kv_starts: Tensor | None = None
    kv_lens: Tensor | None = None
    page_table: Tensor | None = None
    causal: bool = False
    normalize: bool = True
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.k.shape[2] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def indices(self) -> tuple[Tensor | None, ...]:
        return self.cu_seqlens_q, self.cu_seqlens_k, self.kv_starts, self.kv_lens, self.page_table

    @property
    def is_ragged(self) -> bool:
        """Whether the sequences have lengths of their own."""
        return any(x is not None for x in self.indices)

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys before its own a query sees, and how many from its own onwards."""
        q_len, window = self.q.shape[2], self.window or 2**31
        return min(window - 1, self.capacity), 1 if self.causal else min(window, q_len)

    @property
    def scales(self) -> tuple[float, float]:
        """The factors before a weight's base-2 exponential, and before the soft cap's tanh."""
        scale = 1 / math.sqrt(self.q.shape[3]) if self.scale is None else self.scale
        return math.log2(math.e) * (self.softcap or scale), scale / (self.softcap or 1)


TENSORS, ARGUMENTS = 8, len(Problem._fields)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, is_paged: bool) -> None:
    if (
        not q.ndim == k.ndim == v.ndim == 4
        or k.shape[:3] != v.shape[:3]
        or q.shape[3] != k.shape[3]
        or (q.shape[0] != k.shape[0] and not is_paged)
        or 0 in (k.shape[1], k.shape[3], v.shape[3])
        or q.shape[1] % k.shape[1]
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        axes = "pages,Hkv,page size" if is_paged else "B,Hkv,S"
        raise ValueError(f"expected q [B,H,T,D], k [{axes},D], v [{axes},Dv] with Hkv dividing H; got {shapes}")
    if not q.dtype == k.dtype == v.dtype or not q.device == k.device == v.device:
        raise ValueError("q, k and v must have one dtype and be on one device")
    if q.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise NotImplementedError(f"takes bf16, fp16 and fp32, not {q.dtype}")
    if max(q.shape[3], v.shape[3]) > 512:
        raise NotImplementedError("takes head dims up to 512")
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        raise NotImplementedError("has no backward")


def _check_indices(problem: Problem) -> None:
    q, batch = problem.q, problem.q.shape[0]
    given = {name: x for name, x in zip(Problem._fields[3:TENSORS], problem.indices, strict=True) if x is not None}
    for name, x in given.items():
        if x.dtype != torch.int32 or x.device != q.device:
            raise ValueError(f"{name} must be int32 on {q.device}, not {x.dtype} on {x.device}")
        if name in ("kv_starts", "kv_lens") and x.shape != (batch,):
            raise ValueError(f"expected {name} [{batch}], as q has a batch of {batch}; got {list(x.shape)}")
        if name == "page_table" and (x.ndim != 2 or len(x) != batch):
            raise ValueError(f"expected page_table [{batch}, pages], as q has a batch of {batch}; got {list(x.shape)}")
    if "page_table" in given and ("kv_lens" not in given or "kv_starts" in given):
        raise ValueError("page_table needs kv_lens, and does not go with kv_starts")
    if "cu_seqlens_q" in given or "cu_seqlens_k" in given:
        if given.keys() != {"cu_seqlens_q", "cu_seqlens_k"}:
            raise ValueError(f"packed sequences take cu_seqlens_q and cu_seqlens_k alone; got {', '.join(given)}")
        first, second = (list(x.shape) for x in given.values())
        if first != second or len(first) != 1 or not first[0]:
            raise ValueError(f"expected cu_seqlens_q and cu_seqlens_k [sequences + 1]; got {first} and {second}")
        if batch != 1:
            raise ValueError(f"packed sequences are one batch item, q [1,H,T,D]; got {list(q.shape)}")


def _is_modest(value: object) -> bool:
    """Such that the kernels' scales, of which two are multiplied, stay within fp32's range."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 1e-18 <= abs(value) <= 1e18


def check_problem(problem: Problem) -> None:
    _check_tensors(*problem[:3], problem.page_table is not None)
    _check_indices(problem)
    if problem.scale not in (None, 0) and not _is_modest(problem.scale):
        raise ValueError(f"scale must be 0, or of a size from 1e-18 to 1e18, not {problem.scale!r}")
    if problem.window is not None and (type(problem.window) is not int or problem.window < 1):
        raise ValueError(f"window must be a whole number above 0, or None, not {problem.window!r}")
    if problem.softcap is not None and not (_is_modest(problem.softcap) and problem.softcap > 0):
        raise ValueError(f"softcap must be from 1e-18 to 1e18, or None, not {problem.softcap!r}")
    if problem.q.shape[2] + problem.capacity > 2**30:
        raise NotImplementedError("takes up to 2^30 queries and keys together")


def check_differentiable(problem: Problem) -> None:
    """Refuses, in the forward, what the backward does not cover."""
    q, k, v = (x.detach() for x in problem[:3])
    check_problem(problem._replace(q=q, k=k, v=v))
    for is_missing, what in (
        (problem.page_table is not None, "a paged cache"),
        (not problem.normalize, "normalize=False"),
        (q.dtype == torch.float32, "fp32"),
        (any(x.shape[3] > 256 or x.shape[3] % 8 for x in (q, v)), "head dims above 256, or not multiples of 8"),
        (q.shape[2] + k.shape[2] > 2**29, "more than 2^29 queries and keys together"),
    ):
        if is_missing:
            raise NotImplementedError(f"attention has no backward for {what}; {WITHOUT_GRADIENTS}")


def with_positive_scale(problem: Problem, plan: Run) -> Run:
    """The kernels find a row's largest score before they scale it. So a scale's sign, or its 0, goes into q."""
    assert problem.scale is not None
    sign = math.copysign(problem.scale != 0, problem.scale)
    run = plan(problem._replace(q=problem.q * sign, scale=abs(problem.scale) or None))
    return lambda q, *rest: run(q * sign, *rest)


def output_allocator(
    q: Tensor, shape: tuple[int, ...], normalize: bool, keeps_statistics: bool = False
) -> Callable[[], tuple[Tensor, ...]]:
    """`new_outputs` for a plan, which runs on q's device."""
    out, row = allocator(shape, q.dtype, q.device), allocator(shape[:-1], torch.float32, q.device)
    if keeps_statistics:
        statistics = allocator((*shape[:-1], 2), torch.float32, q.device)
        return lambda: (out(), row(), statistics())
    return (lambda: (out(), row())) if normalize else lambda: (out(), row(), row())


def new_outputs(q: Tensor, shape: tuple[int, ...], normalize: bool) -> tuple[Tensor, ...]:
    """An empty `out` of that shape, and lse or else row_max and row_sum."""
    out, first = q.new_empty(shape), q.new_empty(shape[:-1], dtype=torch.float32)
    return (out, first) if normalize else (out, first, torch.empty_like(first))


def new_gradient(x: Tensor) -> Tensor:
    """Empty, with x's outer axes in their order in memory, which spares a copy to the backward of a transpose."""
    outer = sorted(range(3), key=lambda axis: -x.stride()[axis])
    return torch.empty_permuted(x.shape, [*outer, 3], dtype=x.dtype, device=x.device)
