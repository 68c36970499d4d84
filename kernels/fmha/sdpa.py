"""PyTorch's scaled_dot_product_attention, held to one kernel so that it cannot fall back to another."""

from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import scaled_dot_product_attention

# torch's own `sdpa_kernel` flips these too, but slowly, and that would count in the peer's wall time.
SWITCHES = {
    "cudnn_attention": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    "flash_attention": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "efficient_attention": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "math": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
}


def cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, *, scale: float | None = None) -> Tensor:
    return _attention("cudnn_attention", q, k, v, causal, scale)


def flash(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, *, scale: float | None = None) -> Tensor:
    return _attention("flash_attention", q, k, v, causal, scale)


def efficient(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, *, scale: float | None = None) -> Tensor:
    # This kernel has no grouped heads. Each group becomes a batch item whose heads share k and v by a zero stride.
    batch, kv_heads = k.shape[:2]
    grouped = q.unflatten(1, (kv_heads, -1)).flatten(0, 1)
    k, v = (x.flatten(0, 1)[:, None].expand(-1, grouped.shape[1], -1, -1) for x in (k, v))
    out = _attention("efficient_attention", grouped, k, v, causal, scale)
    return out.unflatten(0, (batch, kv_heads)).flatten(1, 2)


def _attention(kernel: str, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> Tensor:
    (_, heads, q_len, _), (_, kv_heads, kv_len, _) = q.shape, k.shape
    mask = None
    if scale is not None and scale <= 0:
        raise NotImplementedError("SDPA's fused kernels take a scale above 0")
    if causal and q_len > kv_len:
        raise NotImplementedError("SDPA leaves rows with no keys undefined (causal with q_len > kv_len)")
    if causal and 1 < q_len < kv_len:  # is_causal would align the diagonal with the first key, not the last
        from torch.nn.attention.bias import causal_lower_right

        mask = causal_lower_right(q_len, kv_len)
    flipped = [(enable, name == kernel) for name, (is_on, enable) in SWITCHES.items() if is_on() != (name == kernel)]
    for enable, wanted in flipped:
        enable(wanted)
    try:
        return scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal and q_len == kv_len, scale=scale, enable_gqa=heads != kv_heads
        )
    except RuntimeError as error:
        if "No available kernel" not in str(error) and "No viable backend" not in str(error):
            raise
        raise NotImplementedError(
            f"SDPA's {kernel} refuses these inputs (head_dim {q.shape[-1]}, strides {q.stride()})"
        ) from error
    finally:
        for enable, wanted in flipped:
            enable(not wanted)
