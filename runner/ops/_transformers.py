"""Our attention as an `attn_implementation` of Hugging Face's transformers.

A model asks once in each forward for a mask, and hands it to every layer. Ours is an empty tensor that carries the
arguments of `attention` which stand for that mask.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from runner.ops._attention import attention
from runner.references.fmha import visible

NAME = "kernel_runner"
UNSUPPORTED = {"position_bias": "a position bias", "s_aux": "attention sinks"}


def _refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"attn_implementation='{NAME}' does not take {what}")


def _pattern(function: Callable[..., Any], sizes: dict[str, Any], local_size: int | None) -> tuple[bool, int | None]:
    """Whether a mask is causal, and its window. Any but the two plain ones is written out and compared."""
    from transformers import masking_utils

    if function in (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function):
        return function is masking_utils.causal_mask_function, None
    mask: Any = masking_utils.sdpa_mask(**sizes, mask_function=function, allow_is_causal_skip=False)
    diagonal = int(sizes["q_offset"] - sizes["kv_offset"])
    for causal, window in ((True, local_size), (False, local_size and local_size + 1)):
        if (mask == visible(sizes["q_length"], sizes["kv_length"], diagonal, causal, window, mask.device)).all():
            return causal, window
    raise _refusal("this mask; it takes causal, bidirectional and sliding-window ones")


def _real_keys(padding: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Where each row's tokens start and end, or None where that is the row's own start or end in all of them."""
    starts, counts = padding.int().argmax(1).int(), padding.sum(1, dtype=torch.int32)
    ends, keys = starts + counts, torch.arange(padding.shape[1], device=padding.device)
    has_gaps = (padding != ((keys >= starts[:, None]) & (keys < ends[:, None]))).any()
    has_gaps, on_left, on_right = torch.stack([has_gaps, starts.any(), (ends < len(keys)).any()]).tolist()
    if has_gaps:
        raise _refusal("padding between a sequence's tokens; to generate, pad on the left")
    return starts if on_left else None, ends if on_right else None


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Tensor:
    lengths = {"q_length": q_length, "kv_length": kv_length, "q_offset": q_offset, "kv_offset": kv_offset}
    sizes = {"batch_size": batch_size, **lengths, "use_vmap": use_vmap, "device": device}
    causal, window = _pattern(mask_function, sizes, local_size)
    starts = ends = None
    if attention_mask is not None:
        starts, ends = _real_keys(attention_mask[:, kv_offset : kv_offset + kv_length])
    if causal or window:  # the last key must be the last query's own, though a static cache has room for more
        if ends is not None and not causal:
            raise _refusal("padding on the right under a bidirectional window")
        end = q_offset + q_length - kv_offset  # padding on the right is hidden from real tokens by the causal mask
        if not causal and end != kv_length:
            raise _refusal("a bidirectional window over keys that come after the queries")
        is_whole = not isinstance(end, Tensor) and end == kv_length
        ends = None if is_whole else torch.zeros(batch_size, dtype=torch.int32, device=device).add_(end)
    elif attention_mask is not None and ends is None and attention_mask.shape[1] < kv_offset + kv_length:
        ends = torch.full((batch_size,), attention_mask.shape[1] - kv_offset, dtype=torch.int32, device=device)
    mask: Any = torch.empty(batch_size, 1, 0, 0, dtype=torch.bool, device=device)
    mask.runner_arguments = causal, window, starts, ends
    return mask


def _forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if dropout:
        raise _refusal("dropout; call model.eval()")
    for name, what in UNSUPPORTED.items():
        if others.get(name) is not None:
            raise _refusal(what)
    if attention_mask is None:  # the model asked for no mask, as an encoder of images does not
        if others.get("sliding_window") is not None:
            raise _refusal("a sliding window from a model that makes no mask")
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        window = starts = ends = None
    elif hasattr(attention_mask, "runner_arguments"):
        causal, window, starts, ends = attention_mask.runner_arguments
        starts, ends = (x if x is None or x.device == query.device else x.to(query.device) for x in (starts, ends))
    else:
        raise _refusal("a mask that was made or changed outside transformers' mask functions")
    if query.is_cuda and torch.is_autocast_enabled("cuda"):
        query, key, value = (x.to(torch.get_autocast_dtype("cuda")) for x in (query, key, value))
    out, _ = attention(
        query, key, value, causal, scale=scaling, window=window, softcap=softcap, kv_starts=starts, kv_lens=ends
    )
    return out.transpose(1, 2).contiguous(), None


def register_with_transformers() -> str:
    """Make `attn_implementation="kernel_runner"` run a model's attention through `attention`.

    Returns:
        That name.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _forward)
    AttentionMaskInterface.register(NAME, _mask)
    return NAME
