"""FastVideo's FP4 attention for sm_120, from fastvideo-kernel. Written against its source; it has never been run."""

from attn_qat_infer import api
from torch import Tensor

from runner.references.quadrants import to_blocks


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, sizes: Tensor | None = None, two_level: bool = False
) -> Tensor:
    if q.shape[3] not in (64, 128):  # from 256, it would run ordinary attention instead
        raise NotImplementedError("FastVideo's FP4 attention takes head dims 64 and 128")
    if mask is None or sizes is None:
        return api.sageattn_blackwell(q, k, v, single_level_p_quant=not two_level)
    if not hasattr(api, "sageattn_blackwell_sparse"):
        raise NotImplementedError("this release of fastvideo-kernel has no sparse FP4 attention")
    lists = (x if x is None else x.contiguous() for x in to_blocks(mask, sizes, q.shape[2] // len(sizes)))
    return api.sageattn_blackwell_sparse(q, k, v, *lists, single_level_p_quant=not two_level, validate=False)
