"""How far the runner's timings can be trusted on this GPU. docs/timing.md quotes the output.

Usage: python benchmarks/timing_quality.py OUT [self] [ncu]

self: one kernel against itself, in 20 fresh processes at each of three sizes.
ncu:  the runner's latency beside Nsight Compute's, for the same calls.
"""

import csv
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

from runner.records.folder import read_records
from runner.records.schema import Record

KERNEL = ["kernel=fmha", "impl=runner.kernels.fmha.sdpa:flash", "baseline=flash", "wandb.mode=disabled"]
SIZES = {
    "5us": ["shape=tiny", "shape.kv_len=64"],
    "100us": ["shape=hd128", "shape.q_len=2048", "shape.kv_len=2048"],
    "5ms": ["shape=hd128_4k", "shape.q_len=10240", "shape.kv_len=10240"],
}


def measured(out: Path, size: str, repeats: int) -> list[Record]:
    if not (out / size).exists():
        command = [sys.executable, "-m", "runner", *KERNEL, *SIZES[size], f"seed=range({repeats})", "-m"]
        subprocess.run([*command, f"out={out / size}"], check=True, capture_output=True)
    return list(read_records(out / size))


def against_itself(out: Path) -> None:
    print("| latency, µs | worst ratio | intervals over 1.0 | median half-width | latency range | cost of a case, s |")
    for size in SIZES:
        records = measured(out, size, 20)
        latencies = [record["latency_us"] for record in records]
        middle = statistics.median(latencies)
        worst = max(abs(record["speedup"] - 1) for record in records)
        covered = sum(record["speedup_low"] <= 1 <= record["speedup_high"] for record in records)
        width = statistics.median(record["speedup_high"] / record["speedup"] - 1 for record in records)
        costs = [r["seconds"]["total"] - r["seconds"]["timing"] - r["setup_s"] - r["baseline_setup_s"] for r in records]
        print(
            f"| {middle:.2f} | {worst:.2%} | {covered} of {len(records)} | {width:.2%} "
            f"| {(max(latencies) - min(latencies)) / middle:.2%} "
            f"| {statistics.median(costs):.2f}, at most {max(costs):.2f} |"
        )


def against_ncu(out: Path) -> None:
    print("| runner, µs | ncu, µs | difference |")
    for size in SIZES:
        records = measured(out, size, 1)
        ncu = "ncu --csv --clock-control none --cache-control all --metrics gpu__time_duration.sum -k regex:flash_fwd"
        rerun = [sys.executable, *shlex.split(records[0]["command"])[1:], "in_process=true", "timer=none"]
        command = [*ncu.split(), "--print-units", "base", *rerun, "wandb.mode=disabled", f"out={out / f'ncu-{size}'}"]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
        rows = csv.DictReader(line for line in lines if line.startswith('"'))
        theirs = statistics.median(float(row["Metric Value"].replace(",", "")) / 1e3 for row in rows)
        ours = statistics.median(record["latency_us"] for record in records)
        print(f"| {ours:.2f} | {theirs:.2f} | {ours - theirs:+.2f} µs, {ours / theirs - 1:+.1%} |")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for part in sys.argv[2:] or ("self", "ncu"):
        {"self": against_itself, "ncu": against_ncu}[part](Path(sys.argv[1]))
