"""PyTorch's scaled_dot_product_attention, held to one kernel so that it cannot fall back to another."""

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


def cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    return _attention(SDPBackend.CUDNN_ATTENTION, q, k, v, causal)


def flash(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    return _attention(SDPBackend.FLASH_ATTENTION, q, k, v, causal)


def efficient(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    # This kernel has no grouped heads. Each group becomes a batch item whose heads share k and v by a zero stride.
    batch, kv_heads = k.shape[:2]
    grouped = q.unflatten(1, (kv_heads, -1)).flatten(0, 1)
    k, v = (x.flatten(0, 1)[:, None].expand(-1, grouped.shape[1], -1, -1) for x in (k, v))
    out = _attention(SDPBackend.EFFICIENT_ATTENTION, grouped, k, v, causal)
    return out.unflatten(0, (batch, kv_heads)).flatten(1, 2)


def _attention(kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q_len, kv_len = q.shape[2], k.shape[2]
    mask = None
    if causal and q_len > kv_len:
        raise NotImplementedError("SDPA leaves rows with no keys undefined (causal with q_len > kv_len)")
    if causal and 1 < q_len < kv_len:  # is_causal would align the diagonal with the first key, not the last
        from torch.nn.attention.bias import causal_lower_right

        mask = causal_lower_right(q_len, kv_len)
    try:
        with sdpa_kernel(kernel):
            return scaled_dot_product_attention(
                q, k, v, mask, is_causal=causal and q_len == kv_len, enable_gqa=q.shape[1] != k.shape[1]
            )
    except RuntimeError as error:
        if "No available kernel" not in str(error) and "No viable backend" not in str(error):
            raise
        raise NotImplementedError(
            f"SDPA's {kernel.name.lower()} refuses these inputs (head_dim {q.shape[-1]}, strides {q.stride()})"
        ) from error
