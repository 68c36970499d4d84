"""Achieved rates, from an operator's cost and a device's ceilings."""

from typing import Any


def rates(cost: dict[str, Any], latency_us: float | None, ceilings: dict[str, Any], dtype: str) -> dict[str, Any]:
    """`roofline` is the least time that the measured copy and matmul rates allow, over the latency."""
    fields: dict[str, Any] = {
        "metrics": {name: value for name, value in cost.items() if name not in ("flops", "fp8_flops", "bytes")}
    }
    if not latency_us:
        return fields
    shares, matmul = [], ceilings.get("matmul_tflops", {}).get(dtype)
    if matmul and cost.get("flops") and cost.get("fp8_flops"):  # at twice the rate of a 16-bit case's own
        matmul /= 1 - cost["fp8_flops"] / cost["flops"] / 2
    for name, amount, unit, ceiling in (
        ("tflops", cost.get("flops"), 1e6, matmul),
        ("gbps", cost.get("bytes"), 1e3, ceilings.get("copy_gbps")),
    ):
        if amount:
            fields[name] = amount / latency_us / unit
            shares.append(fields[name] / ceiling if ceiling else None)
    return fields | {"roofline": max(shares) if shares and None not in shares else None}  # type: ignore[type-var]
