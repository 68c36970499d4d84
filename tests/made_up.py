"""Invented records, for the code that only reads records."""

from runner.records.folder import as_line
from runner.records.schema import new_record

ENV = {"gpu": "Test GPU", "timer": "cupti", "torch": "2", "copy_gbps": 3000, "matmul_tflops": {"bfloat16": 700}}
LAUNCH = {"name": "work", "us": 100, "start_us": 0, "grid": [8192, 1, 1], "block": [256, 1, 1], "registers": 32}
LAUNCH |= {"shared_bytes": 0, "local_bytes": 0, "occupancy": 1, "limiter": "warps", "waves": 7.76}


def record(latency=100.0, spread=0.01, size=64, **fields):
    backend = fields.get("backend", "ours")
    case = {
        "kernel": "op",
        "shape": "s",
        "dtype": "bf16",
        "backend": backend,
        "mode": "fwd",
        "recipe": "usual",
        "seed": 0,
    }
    case |= {"id": f"{backend}-{size}", "dims": {"n": size}, "variant": {"shape.n": size}, "sweep": "sweep", "env": ENV}
    if fields.get("status", "pass") != "pass":
        return new_record(case, {"reason": "check: it broke"}, fields)
    times = {"latency_us": latency, "latency_low": latency / (1 + spread), "latency_high": latency * (1 + spread)}
    speedup = {"baseline": "peer", "speedup": 100 / latency, "speedup_low": 99 / latency, "speedup_high": 101 / latency}
    rest = {
        "status": "pass",
        "peak_mib": 10.0,
        "rel_l2": 1e-3,
        "tflops": size / latency,
        "gbps": 900 / latency,
        "roofline": 0.5,
    }
    return new_record(case, times, speedup, rest, fields)


def store(folder, *records):
    folder.mkdir(exist_ok=True)
    (folder / "results.jsonl").write_text("".join(map(as_line, records)))
    return str(folder)
