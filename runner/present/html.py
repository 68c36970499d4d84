"""The report: one HTML file that holds its data, its scripts and Plotly."""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from runner.present import numbers
from runner.present.breakdown import breakdowns
from runner.records.schema import METRICS, NAMES, Record, variant_words

PAGE = Path(__file__).parent / "page"
MOST_MAPS = 200
# These change from case to case, so they belong to a case's details, not to its machine.
READINGS = (
    "sm_clock_mhz",
    "sm_clock_min_mhz",
    "memory_clock_mhz",
    "temperature_c",
    "throttling",
    "other_processes",
    "slurm_job",
)
KEPT = (
    *NAMES,
    *METRICS,
    "seed",
    "dims",
    "variant",
    "status",
    "reason",
    "baseline",
    "flags",
    "notes",
    "command",
    "sweep",
)


def _error_map(folder: Path, record: Record) -> str | None:
    """A record from elsewhere must not pull a file from outside its folder into the report."""
    path = (folder / record["error_map"]).resolve()
    if path.suffix != ".png" or not path.is_relative_to(folder.resolve()) or not path.is_file():
        return None
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"


def _cases(sweeps: Sequence[tuple[Path, list[Record]]], machines: dict[str, int]) -> Iterator[dict[str, Any]]:
    maps = 0
    names = [folder.resolve().name for folder, _ in sweeps]
    for name, (folder, records) in zip(names, sweeps, strict=True):
        source = "" if len(sweeps) == 1 else name if names.count(name) == 1 else str(folder)
        for record in records:
            env = record["env"]
            machine = json.dumps({key: value for key, value in env.items() if key not in READINGS})
            picture = _error_map(folder, record) if record["error_map"] and maps < MOST_MAPS else None
            maps += bool(picture)
            yield {key: record[key] for key in KEPT} | {
                "source": source,
                "words": " ".join(variant_words(record)),
                "machine": machines.setdefault(machine, len(machines)),
                "readings": {key: env[key] for key in READINGS if env.get(key) is not None},
                "errors": {name: output["rel_l2"] for name, output in record["outputs"].items()},
                "picture": picture,
                "text": {
                    "latency_us": numbers.duration(record["latency_us"]),
                    "wall_us": numbers.duration(record["wall_us"]),
                    "speedup": numbers.speedup(record),
                    "tflops": numbers.rate(record),
                    "roofline": f"{record['roofline']:.0%}" if record["roofline"] else "",
                    "peak_mib": numbers.memory(record["peak_mib"]),
                    "rel_l2": numbers.error(record["rel_l2"]),
                    "metrics": numbers.extras(record, ["metrics", "gradcheck"]),
                },
            }


def as_html(sweeps: Sequence[tuple[Path, list[Record]]]) -> str:
    machines: dict[str, int] = {}
    data = {"cases": list(_cases(sweeps, machines)), "machines": [json.loads(machine) for machine in machines]}
    data["breakdowns"] = [
        {"title": found.title, "parts": found.parts, "stacks": found.stacks, "rows": found.rows()}
        for folder, records in sweeps
        for found in breakdowns(folder, records)
    ]
    parts = {
        "STYLE": (PAGE / "report.css").read_text(encoding="utf-8"),
        "PLOTLY": get_plotlyjs(),
        "SCRIPT": "\n".join((PAGE / name).read_text(encoding="utf-8") for name in ("charts.js", "report.js")),
        "DATA": json.dumps(data).replace("<", "\\u003c"),  # so that no name can close the script element
    }
    return re.sub(
        r"@(STYLE|PLOTLY|SCRIPT|DATA)@", lambda slot: parts[slot[1]], (PAGE / "report.html").read_text(encoding="utf-8")
    )
