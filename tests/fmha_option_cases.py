"""Checks of attention's options that any kernel must pass. As a script, it tries our Triton kernel on the CPU."""

import math

import torch
from attention_cases import BF16, FP16, failures, widened

from runner.references import fmha

CAUSAL, PACKED, PADDED, MIXED = {"causal": True}, *({"lengths": name} for name in ("packed", "padded", "mixed"))
PAGED = MIXED | {"page_size": 16}
# (batch, heads, kv_heads, q_len, kv_len, head_dim), dtype, how the inputs are drawn, options
FEW = [
    ((5, 2, 1, 50, 70, 64), BF16, PACKED, CAUSAL),
    ((35, 2, 1, 1, 2, 64), BF16, PACKED, {"scale": -0.3}),  # some sequences are empty
    ((3, 4, 1, 2, 300, 64), BF16, PAGED, CAUSAL),
    ((1, 4, 1, 8, 700, 64), BF16, PAGED | {"token_major": True}, CAUSAL | {"scale": 0}),
    ((2, 1, 1, 80, 600, 40), FP16, PADDED | {"deviation": 4}, CAUSAL | {"window": 290, "softcap": 20.0}),
    ((1, 1, 1, 200, 150, 40), FP16, PADDED, {"window": 30, "softcap": 1.5, "scale": 0.5}),
]
MANY = [
    ((2, 8, 2, 1500, 1700, 128), BF16, {}, CAUSAL | {"window": 600}),
    ((2, 8, 2, 700, 300, 128), BF16, {}, {"window": 1}),
    ((2, 8, 2, 300, 700, 128), BF16, {}, {"window": 2**40}),
    ((2, 8, 2, 1, 5000, 128), BF16, {}, CAUSAL | {"window": 3000}),
    ((2, 4, 2, 900, 900, 256), BF16, {"deviation": 16}, CAUSAL | {"window": 500, "softcap": 50.0}),
    ((2, 8, 2, 2000, 2000, 128), FP16, {"deviation": 16}, CAUSAL),
    ((2, 4, 4, 600, 600, 192), BF16, {"value_dim": 128}, CAUSAL),
    ((40, 8, 2, 300, 300, 128), BF16, PACKED | {"token_major": True}, CAUSAL),
    ((300, 8, 2, 7, 30, 128), BF16, PACKED, {}),
    ((6, 7, 1, 200, 330, 128), FP16, PACKED, CAUSAL | {"window": 150, "normalize": False}),
    ((5, 2, 1, 150, 150, 512), BF16, PACKED, CAUSAL),
    ((9, 9, 3, 300, 500, 64), BF16, PADDED, CAUSAL),
    ((70, 32, 8, 1, 900, 128), BF16, PAGED | {"token_major": True}, {}),
    ((2, 32, 8, 4, 9000, 128), BF16, PAGED, CAUSAL),
    ((3, 64, 4, 8, 1000, 128), BF16, MIXED | {"page_size": 256}, CAUSAL | {"window": 300}),
    ((3, 4, 2, 3, 500, 256), FP16, MIXED | {"page_size": 24}, CAUSAL | {"softcap": 30.0}),
]


def poison_unused(values):
    """NaN wherever a cache holds no key of any sequence, and nonsense in the page table's unused entries."""
    if "kv_lens" not in values:
        return
    k, v, lens, table = (values.get(name) for name in ("k", "v", "kv_lens", "page_table"))
    keys = torch.arange(k.shape[2] * (1 if table is None else table.shape[1]), device=k.device)
    unused = (keys >= lens[:, None]) | (keys < values.get("kv_starts", 0 * lens)[:, None])
    if table is not None:
        by_page = unused.view(*table.shape, -1)
        unused = by_page.flatten(0, 1)[table.flatten().argsort()]
        table[by_page.all(2)] = 2**31 - 1
    k.masked_fill_(unused[:, None, :, None], math.nan), v.masked_fill_(unused[:, None, :, None], math.nan)


def check_case(attention, case, device):
    sizes, dtype, drawing, options = case
    values = fmha.inputs(*sizes, dtype, device, **drawing)
    poison_unused(values)
    plain, true = (fmha.reference(**x, **options) for x in (values, widened(values)))
    assert not failures(attention(**values, **options), plain, true), case


def _int32(numbers, device):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def check_packed_sequences_are_apart(attention, device):
    """A neighbour's NaN stays there, and queries outside every sequence have no keys."""
    values = fmha.inputs(1, 2, 1, 120, 120, 64, BF16, device)
    values["cu_seqlens_q"] = values["cu_seqlens_k"] = _int32([3, 0, 40, 0, 70, 0, 110, 0], device)[::2]
    plain, true = (fmha.reference(**x, causal=True) for x in (values, widened(values)))
    values["k"][:, :, 40:70] = values["v"][:, :, 40:70] = math.nan
    out, lse = attention(**values, causal=True)
    assert out[:, :, 40:70].isnan().all() and not out[:, :, :3].any() and not out[:, :, 110:].any()
    out[:, :, 40:70], lse[:, :, 40:70] = (x[:, :, 40:70] for x in plain.values())
    assert not failures((out, lse), plain, true)


def check_bad_offsets(attention, device):
    """The emulator, or compute-sanitizer, would see an access out of bounds."""
    low, high = -(2**31), 2**31 - 1
    values = fmha.inputs(4, 4, 1, 2, 40, 64, BF16, device, **PAGED)
    values["page_table"][3] = _int32([-1, 12, high], device)
    out, _ = attention(**values | {"kv_lens": _int32([low, high, 41, 40], device)})
    true = fmha.reference(**widened(values | {"kv_lens": _int32([0, 48, 41, 0], device)}))["out"]
    torch.testing.assert_close(out.double(), true, atol=0.02, rtol=0)  # a page that does not exist holds zeros

    values = fmha.inputs(1, 2, 1, 70, 90, 64, BF16, device)
    for q_offsets, k_offsets in ([0, high, low, 50, 20, high], [low, 80, 7, high, -3, 91]), ([0, 70] * 4, [0, 90] * 4):
        offsets = {"cu_seqlens_q": _int32(q_offsets, device), "cu_seqlens_k": _int32(k_offsets, device)}
        assert attention(**values, **offsets)[0].shape == values["q"].shape


if __name__ == "__main__":
    from runner.kernels.fmha.triton_forward import attention

    cpu = torch.device("cpu")
    torch.manual_seed(0)
    for case in FEW:
        check_case(attention, case, cpu)
    check_packed_sequences_are_apart(attention, cpu)
    check_bad_offsets(attention, cpu)
    print("all right")
