"""The data of the report's page: each case with its label, its figures as text, and its details."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.present import evidence, numbers, profiles, tuning
from runner.present.breakdown import breakdowns
from runner.present.flags import FLAGS, WARNINGS
from runner.present.labels import Label, joined, label, launch_name, reading_order, short_names, word
from runner.present.outcome import outcome, why_no_speedup
from runner.present.scores import score_lines
from runner.present.text import printable
from runner.records.folder import RESULTS, read_manifest
from runner.records.schema import FINE, Record, search_of, title

MOST_EVIDENCE = 300  # failed cases whose log and error map the page holds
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
NUMBERS = ("latency_us", "speedup", "speedup_low", "speedup_high", "tflops", "gbps", "roofline", "peak_mib", "rel_l2")
PAGE_FLAGS = FLAGS | {"slower_on_wall": "faster than its baseline on the device, but its caller waits longer"}
Sweep = tuple[Path, list[Record]]  # a results file and its records


def _sweep_names(sweeps: Sequence[Sweep]) -> list[str]:
    """For each record, its folder's name, and a number if the folder holds records of several sweeps."""
    paths = [str(file.resolve()).removesuffix(f"/{RESULTS}") for file, _ in sweeps]
    short, names = short_names(paths), []
    for path, (_, records) in zip(paths, sweeps, strict=True):
        order = {sweep: place for place, sweep in enumerate(dict.fromkeys(r["sweep"] for r in records), 1)}
        name = short[path] if len(sweeps) > 1 else "sweep"
        names += [name + f" {order[record['sweep']]}" * (len(order) > 1) for record in records]
    return names


def _launch(launch: dict[str, Any]) -> dict[str, Any]:
    start, time = (launch.get(key) or 0 for key in ("start_us", "us"))
    facts = [numbers.duration(time), *map(" ".join, (profiles.cells(launch) | profiles.counter_cells(launch)).items())]
    return {"name": launch_name(launch.get("name") or ""), "start": start, "us": time, "facts": "; ".join(facts)}


def _tuning(record: Record) -> dict[str, Any]:
    found = {key: record["tuning"].get(key) for key in ("space", "winner")}
    return found | {"id": record["id"], "verdict": tuning.verdict(record), "effort": tuning.effort(record)}


def _case(record: Record, names: Label, show: Sequence[str]) -> dict[str, Any]:
    result, env, wall, theirs = outcome(record), record["env"], record["wall_us"], record["baseline_wall_us"]
    flags = record["flags"] * (record["status"] != "unsupported")
    flags += ["slower_on_wall"] * bool(result == "win" and wall and theirs and wall > 1.05 * theirs)
    why = "" if record["speedup"] else why_no_speedup(record)
    notes = [note for note in record["notes"] if note not in why]
    varied = {key: value for key, value in record["variant"].items() if key.split(".")[0] not in ("shape", "baseline")}
    facts = {
        "notes": "\n".join(record["notes"]),
        "sizes": joined(*(word(*pair) for pair in record["dims"].items())),
        "options": joined(*(word(*pair) for pair in (record["options"] | record["knobs"]).items())),
        "latency, 95%": " to ".join(filter(None, (numbers.duration(record[f"latency_{x}"]) for x in ("low", "high")))),
        "samples": record["samples"],
        "wall time": numbers.duration(wall),
        "host time": numbers.duration(record["host_us"]),
        "diagnosis": record["diagnosis"],
        "under load": numbers.load(record),
        "baseline's latency": numbers.duration(record["baseline_latency_us"]),
        "baseline's wall time": numbers.duration(theirs),
        "set-up": numbers.duration(record["setup_s"] and 1e6 * record["setup_s"]),
        "calls in the model": record["count"],
        "errors": numbers.extras(record, ["outputs"]),
        "sensitivity": record["sensitivity"],
        "not timed": record["untimed"],
        "readings": {key: env[key] for key in READINGS if key in env},
        "file": record["impl"] or record["problem"],
        "log": record["log"],
        "Nsight Compute": record["ncu_report"],
        "sweep": record["sweep"],
    }
    return (
        vars(names)
        | {key: record[key] for key in (*NUMBERS, "shape", "dtype", "edges", "command", "wrong")}
        | {
            "title": title(record),
            "status": "unchecked" if record["status"] == "pass" and "unchecked" in flags else record["status"],
            "reason": printable(record["reason"] or ""),
            "outcome": result,
            "why": printable(why),
            "remarks": "; ".join(filter(None, [*notes, numbers.extras(record, show)])),
            "flags": flags,
            "settings": record["dims"] | varied | {key: record[key] for key in ("dtype", "mode", "recipe", "seed")},
            "facts": facts,
            "launches": list(map(_launch, record["launches"])),
            "search": search_of(record),
            "tuning": _tuning(record) if record["tuning"].get("space") else None,
            "text": {
                "latency_us": numbers.duration(record["latency_us"]),
                "span": numbers.duration(
                    max((x["start"] + x["us"] for x in map(_launch, record["launches"])), default=None)
                ),
                "interval": numbers.spread(record, "latency_us", "latency_high"),
                "speedup": numbers.speedup(record),
                "tflops": numbers.digits(record["tflops"]) if record["tflops"] else "",
                "gbps": numbers.digits(record["gbps"]) if record["gbps"] else "",
                "rate": numbers.rate(record),
                "roofline": f"{record['roofline']:.0%}" if record["roofline"] else "",
                "peak_mib": numbers.memory(record["peak_mib"]),
                "rel_l2": numbers.error(record["rel_l2"]),
                "metrics": numbers.extras(record, ["metrics", "gradcheck"]),
            },
        }
    )


def _columns(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Rows without their repetitions, which would triple the time that a large page takes to open."""
    table: dict[str, Any] = {"length": len(rows), "same": {}, "varied": {}, "nested": {}}
    for key in rows[0]:
        column = [row[key] for row in rows]
        if key in ("text", "facts"):
            table["nested"][key] = _columns(column)
            continue
        places: dict[str, int] = {}
        picks = [places.setdefault(repr(value), len(places)) for value in column]
        if len(places) == 1:
            table["same"][key] = column[0]
        else:
            table["varied"][key] = [list(dict(zip(picks, column, strict=True)).values()), picks]
    return table


def page_data(sweeps: Sequence[Sweep]) -> dict[str, Any]:
    records = [record for _, found in sweeps for record in found]
    folders = [file.parent for file, found in sweeps for _ in found]
    shows = {folder: read_manifest(folder).get("show", ()) for folder in set(folders)}
    sources = _sweep_names(sweeps)
    labels, backends = label(records, sources), short_names(record["backend"] or "" for record in records)
    machines: dict[str, int] = {}
    cases, room = [], MOST_EVIDENCE
    for i in reading_order(labels):
        record = records[i]
        machine = json.dumps({key: value for key, value in record["env"].items() if key not in READINGS})
        shown = record["status"] not in FINE and (room := room - 1) >= 0
        extra = {
            "source": sources[i],
            "series": backends[record["backend"] or ""],
            "machine": machines.setdefault(machine, len(machines)),
            "picture": evidence.error_map(folders[i], record["error_map"]) if shown and record["error_map"] else None,
            "tail": evidence.log_tail(folders[i], record["log"]) if shown and record["log"] else None,
        }
        cases.append(_case(record, labels[i], shows[folders[i]]) | extra)
    return {
        "cases": _columns(cases),
        "machines": list(map(json.loads, machines)),
        "flags": PAGE_FLAGS,
        "warnings": WARNINGS,
        "scores": [
            f"{file.parent.name}: " * (len(sweeps) > 1) + line for file, some in sweeps for line in score_lines(some)
        ],
        "breakdowns": [
            vars(found) | {"rows": found.rows()} for file, some in sweeps for found in breakdowns(file.parent, some)
        ],
    }
