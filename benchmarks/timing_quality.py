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

EXAMPLE = Path(__file__).parents[1] / "examples" / "softmax"
SOFTMAX = f"--config-dir={EXAMPLE} kernel=softmax impl=my_softmax:fused baseline=fused"
FLASH = "kernel=fmha impl=runner.kernels.fmha.sdpa:flash baseline=flash"
SIZES = {
    "5us": f"{SOFTMAX} shape.rows=2048 shape.columns=512",
    "100us": f"{FLASH} shape=hd128 shape.q_len=2048 shape.kv_len=2048",
    "5ms": f"{FLASH} shape=hd128_4k shape.q_len=10240 shape.kv_len=10240",
}
BRIEF = ("sampling.budget_s=0.5", "wandb.mode=disabled")  # a third of the usual budget
# ncu's Duration, and what gives the time for which the busiest SM was active.
DURATION, CYCLES, CLOCK = METRICS = (
    "gpu__time_duration.sum",
    "sm__cycles_active.max",
    "sm__cycles_elapsed.avg.per_second",
)


def measured(out: Path, size: str, repeats: int) -> list[Record]:
    if not (out / size).exists():
        command = [
            sys.executable,
            "-m",
            "runner",
            *SIZES[size].split(),
            *BRIEF,
            f"seed=range({repeats})",
            "-m",
        ]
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
    print("| runner, µs | ncu's Duration, µs | difference | ncu's busiest SM, µs |")
    ncu = ["ncu", "--csv", "--print-units=base", "--clock-control=none", "--cache-control=all"]
    ncu += ["--kernel-name=regex:flash_fwd|softmax_warp", f"--metrics={','.join(METRICS)}"]
    for size in SIZES:
        records = measured(out, size, 1)
        rerun = [sys.executable, *shlex.split(records[0]["command"])[1:], "in_process=true", "timer=none"]
        command = [*ncu, *rerun, "wandb.mode=disabled", f"out={out / f'ncu-{size}'}"]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
        rows = list(csv.DictReader(line for line in lines if line.startswith('"')))
        seen = {
            name: statistics.median(
                float(row["Metric Value"].replace(",", "")) for row in rows if row["Metric Name"] == name
            )
            for name in METRICS
        }
        ours, theirs = statistics.median(record["latency_us"] for record in records), seen[DURATION] / 1e3
        difference = f"{ours - theirs:+.2f} µs, {ours / theirs - 1:+.1%}"
        print(f"| {ours:.2f} | {theirs:.2f} | {difference} | {1e6 * seen[CYCLES] / seen[CLOCK]:.2f} |")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for part in sys.argv[2:] or ("self", "ncu"):
        {"self": against_itself, "ncu": against_ncu}[part](Path(sys.argv[1]))
