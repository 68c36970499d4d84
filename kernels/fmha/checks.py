"""What our attention kernels have in common on the host: the arguments that they refuse, and their outputs."""

import torch
from torch import Tensor


def check_arguments(q: Tensor, k: Tensor, v: Tensor) -> None:
    if (
        not q.ndim == k.ndim == v.ndim == 4
        or k.shape[:3] != v.shape[:3]
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
        or 0 in (k.shape[1], k.shape[3], v.shape[3])
        or q.shape[1] % k.shape[1]
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise ValueError(f"expected q [B,H,T,D], k [B,Hkv,S,D], v [B,Hkv,S,Dv] with Hkv dividing H; got {shapes}")
    if not q.dtype == k.dtype == v.dtype or not q.device == k.device == v.device:
        raise ValueError("q, k and v must have one dtype and be on one device")
    if q.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise NotImplementedError(f"takes bf16, fp16 and fp32, not {q.dtype}")
    if max(q.shape[3], v.shape[3]) > 512:
        raise NotImplementedError("takes head dims up to 512")
    if q.shape[2] + k.shape[2] > 2**30:
        raise NotImplementedError("takes up to 2^30 queries and keys together")
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        raise NotImplementedError("has no backward")


def new_outputs(q: Tensor, shape: tuple[int, ...], normalize: bool) -> tuple[Tensor, ...]:
    """An empty `out` of that shape, and lse or else row_max and row_sum."""
    out, first = q.new_empty(shape), q.new_empty(shape[:-1], dtype=torch.float32)
    return (out, first) if normalize else (out, first, torch.empty_like(first))
