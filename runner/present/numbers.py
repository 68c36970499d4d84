"""Numbers with three significant digits and a unit."""

from collections import Counter
from collections.abc import Sequence

from runner.records.schema import Record


def digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.001 else f"{value:.1g}"


def duration(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    scale, unit = (1e6, "s") if microseconds >= 999_500 else (1e3, "ms") if microseconds >= 999.5 else (1, "µs")
    return f"{digits(microseconds / scale)} {unit}"


def memory(mib: float | None) -> str:
    if mib is None:
        return ""
    scale, unit = (1024, "GiB") if mib >= 1000 else (1, "MiB") if mib >= 1 else (1 / 1024, "KiB")
    return f"{digits(mib / scale)} {unit}"


def error(value: float | None) -> str:
    return "" if value is None else "0" if value == 0 else f"{value:.1e}"


def spread(record: Record, estimate: str, high: str) -> str:
    """How far the 95% interval reaches from its estimate."""
    if not (record[estimate] and record[high]):
        return ""
    percent = 100 * (record[high] / record[estimate] - 1)
    return f"±{percent:.1f}%" if percent < 9.95 else f"±{percent:.0f}%"


def is_baseline(record: Record) -> bool:
    return record["speedup"] == record["speedup_low"] == record["speedup_high"] == 1


def speedup(record: Record) -> str:
    if record["speedup"] is None:
        return ""
    if is_baseline(record):
        return "baseline"
    return f"{digits(record['speedup'])}× {spread(record, 'speedup', 'speedup_high')}".rstrip()


def rate(record: Record) -> str:
    """The rate that is nearer to its ceiling."""
    tflops, gbps, copy = record["tflops"], record["gbps"], record["env"].get("copy_gbps")
    if gbps and (not tflops or (copy and record["roofline"] and gbps / copy >= 0.999 * record["roofline"])):
        return f"{digits(gbps)} GB/s"
    if not tflops:
        return ""
    return f"{digits(tflops)} TF/s" if tflops >= 1 else f"{digits(tflops * 1e3)} GF/s"


def edges(record: Record) -> str:
    counts = Counter(edge.get("status") for edge in record["edges"])
    return "edges: " * bool(counts) + ", ".join(f"{count} {status}" for status, count in counts.most_common())


def load(record: Record) -> str:
    """What timer=sustained read from NVML."""
    units = {"clock_mhz": "MHz", "power_w": "W", "energy_mj": "mJ a call", "baseline_energy_mj": "mJ for the baseline"}
    keys = [key for key in units if record[key] and not (key == "baseline_energy_mj" and is_baseline(record))]
    return ", ".join(f"{digits(record[key])} {units[key]}" for key in keys)


def _spelled(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_spelled(item)}" for name, item in value.items() if item is not None)
    if isinstance(value, float):
        return "0" if value == 0 else "-" * (value < 0) + digits(abs(value))
    return str(value)


def extras(record: Record, fields: Sequence[str]) -> str:
    """Those fields as text. `outputs` stands for each output's rel_l2 and max_rel."""
    parts = []
    for key in (key for key in fields if record.get(key) not in (None, {}, [])):
        if key == "outputs":
            for kind in ("rel_l2", "max_rel"):
                errors = (f"{name} {error(output.get(kind))}" for name, output in record[key].items())
                parts.append(f"{kind}: {', '.join(errors)}")
        elif key == "cosine":
            parts.append(f"cosine {record[key]:.6f}")
        else:
            parts.append(_spelled(record[key] if key == "metrics" else {key: record[key]}))
    return "; ".join(parts)
