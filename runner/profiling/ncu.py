"""The hardware's counters for each launch, from Nsight Compute's `ncu`. It runs the call in a process of its own."""

import csv
import io
import itertools
import math
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from runner.execute.helper import ROOT
from runner.measure.device import toolkit_program
from runner.plan.trees import Tree

MOST_LAUNCHES = 32  # ncu replays each some twenty times
SECTIONS = ("SpeedOfLight", "LaunchStats", "Occupancy", "ComputeWorkloadAnalysis", "MemoryWorkloadAnalysis")
PERCENTAGES = {
    "tensor": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "dram": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "l2": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "l2_hits": "lts__t_sector_hit_rate.pct",
    "load_efficiency": "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct",
}
RATIOS = {
    "bank_conflicts": (
        "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
        "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    ),
    "local_loads": ("smsp__inst_executed_op_local_ld.sum", "smsp__inst_executed.sum"),
}
STALL = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio")
TOP_STALLS = 3
DENIED = "the driver keeps them for root; run as root, or load it with NVreg_RestrictProfilingToAdminUsers=0"
Row = dict[str, str]  # a launch's metrics, by name


class Unavailable(Exception):
    """The message says why there are no counters."""


def _ncu(*arguments: str | Path, timeout: float | None = None) -> str:
    if not (program := toolkit_program("ncu")):
        raise Unavailable("there is no ncu; install Nsight Compute, or set CUDA_HOME")
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    try:
        ended = subprocess.run([program, *arguments], capture_output=True, timeout=timeout, env=environ)
    except subprocess.TimeoutExpired:
        raise Unavailable(f"ncu was not done after {timeout:.0f} s; give the case a longer timeout") from None
    out, err = (text.decode(errors="replace") for text in (ended.stdout, ended.stderr))
    errors = re.findall(r"==ERROR== (.*)", out + err)
    if ended.returncode or errors:
        print(out, err, file=sys.stderr)
        cause = f"ncu says: {errors[0]}" if errors else f"ncu exited with code {ended.returncode}"
        raise Unavailable(DENIED if "ERR_NVGPUCTRPERM" in out + err else cause)
    return out


def collect(config: Tree, report: Path) -> None:
    """The caches are emptied before each launch, and the clocks are left as they are."""
    report.unlink(missing_ok=True)
    with tempfile.NamedTemporaryFile() as case:
        case.write(pickle.dumps(config | {"import_path": sys.path}))
        case.flush()
        _ncu(
            *("--profile-from-start", "off", "--clock-control", "none", "--launch-count", str(MOST_LAUNCHES)),
            *(word for section in (*SECTIONS, "WarpStateStats") for word in ("--section", section)),
            *("--metrics", ",".join(itertools.chain(PERCENTAGES.values(), *RATIOS.values()))),
            *("--export", str(report).replace("%", "%%")),
            *(sys.executable, "-P", "-m", "runner.profiling.target", case.name),
            timeout=config["timeout"] / 2,
        )
    if not report.exists():
        raise Unavailable("ncu saw no kernel")


def read(report: Path) -> list[Row]:
    table = _ncu("--import", report, "--page", "raw", "--csv", "--print-units", "base")
    return list(csv.DictReader(io.StringIO(table)))[1:]  # the first row has the units


def number(text: str | None) -> float:
    """NaN for a metric that this GPU lacks."""
    try:
        return float((text or "").replace(",", ""))
    except ValueError:
        return math.nan


def _counters(row: Row) -> Tree:
    """Shares, from 0 to 1. A warp that is `selected` is issuing, which is no stall."""
    shares = {name: number(row.get(metric)) / 100 for name, metric in PERCENTAGES.items()}
    shares |= {name: number(row.get(part)) / max(number(row.get(whole)), 1) for name, (part, whole) in RATIOS.items()}
    shares["load_efficiency"] = shares["load_efficiency"] or math.nan  # as where only TMA loads
    cycles = {found[1]: number(text) for name, text in row.items() if (found := STALL.fullmatch(name))}
    cycles = {name: value for name, value in cycles.items() if value > 0}
    top = sorted(cycles.keys() - {"selected"}, key=cycles.__getitem__, reverse=True)[:TOP_STALLS]
    stalls = {name: cycles[name] / sum(cycles.values()) for name in top}
    return {name: share for name, share in shares.items() if not math.isnan(share)} | {"stalls": stalls}


def add_counters(launches: list[Tree], rows: list[Row]) -> list[str]:
    """Pair the rows with the kernels in order, by their grids and blocks. Gives a note on the kernels that get none."""
    waiting, kernels = list(rows), [launch for launch in launches if "registers" in launch]
    for launch in kernels:
        size = [*launch["grid"], *launch["block"]]
        sizes = (list(map(int, re.findall(r"\d+", row["Grid Size"] + row["Block Size"]))) for row in waiting)
        if (place := next((place for place, other in enumerate(sizes) if other == size), None)) is not None:
            launch["counters"] = _counters(waiting.pop(place))
    missing = sum("counters" not in launch for launch in kernels)
    why = f"ncu takes the first {MOST_LAUNCHES}" if len(kernels) > MOST_LAUNCHES else "under ncu, the call ran others"
    return [f"no counters for {missing} of its {len(kernels)} kernels: {why}"] * bool(missing)
