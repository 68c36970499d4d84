"""Numbers with three significant digits and a unit."""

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


def speedup(record: Record) -> str:
    value, low, high = record["speedup"], record["speedup_low"], record["speedup_high"]
    if value is None:
        return ""
    if low == high:
        return "baseline"
    spread = 100 * (high / value - 1)
    return f"{digits(value)}× ±{spread:.1f}%" if spread < 9.95 else f"{digits(value)}× ±{spread:.0f}%"


def rate(record: Record) -> str:
    """The rate that is nearer to its ceiling."""
    tflops, gbps, copy = record["tflops"], record["gbps"], record["env"].get("copy_gbps")
    if gbps and (not tflops or (copy and record["roofline"] and gbps / copy >= 0.999 * record["roofline"])):
        return f"{digits(gbps)} GB/s"
    if not tflops:
        return ""
    return f"{digits(tflops)} TF/s" if tflops >= 1 else f"{digits(tflops * 1e3)} GF/s"


def metrics(record: Record) -> str:
    """The operator's own figures."""
    return ", ".join(
        f"{name} {digits(value) if isinstance(value, float) and value > 0 else value}"
        for name, value in record["metrics"].items()
    )
