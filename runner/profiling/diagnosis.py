"""One sentence on why a call takes as long as it does, from its record. Where no figure stands out, there is none."""

import math
from collections import Counter
from collections.abc import Iterator

from runner.plan.trees import Tree
from runner.present.labels import launch_name
from runner.present.numbers import duration
from runner.records.schema import Record

NEAR_THE_CEILING = 0.85
MOST = 0.5  # of the call's time, for a kernel to speak for it
MANY_LAUNCHES = 4
FEW_SPILLS = 32  # bytes a thread


def diagnose(record: Record) -> str | None:
    if not record["latency_us"]:
        return None
    rules = _on_gpu if record["env"]["device"] == "cuda" else _on_cpu
    return next(rules(record), None)


def _longest(launches: list[Tree]) -> tuple[Tree, float]:
    """The longest launch of the kernel that takes most time, and the share of all of that kernel's launches."""
    times: Counter[str] = Counter()
    for launch in launches:
        times[launch["name"]] += launch["us"]
    ((name, time),) = times.most_common(1)
    longest = max((launch for launch in launches if launch["name"] == name), key=lambda launch: launch["us"])
    return longest, time / (times.total() or 1)


def _on_cpu(record: Record) -> Iterator[str]:
    whole, inside = record["latency_us"], sum(launch["us"] for launch in record["launches"])
    if whole > 2 * inside + 20:
        yield f"{duration(whole - inside)} of its {duration(whole)} are outside torch's operators"
    elif record["launches"]:
        longest, share = _longest(record["launches"])
        if MOST < share < 1:
            yield f"{launch_name(longest['name'])} takes {share:.0%} of the time in operators"


def _on_gpu(record: Record) -> Iterator[str]:
    launches, host = record["launches"], record["host_us"]
    work = sum(launch["us"] for launch in launches)
    if host > 2 * work + 10 and host > 30:
        yield f"the host takes {duration(host)} round {duration(work)} of work"
    if (record["roofline"] or 0) >= NEAR_THE_CEILING:
        is_memory = (record["gbps"] or 0) / record["env"]["copy_gbps"] >= 0.999 * record["roofline"]
        yield f"at {record['roofline']:.0%} of {'copy bandwidth' if is_memory else 'the matmul rate'}"
    if launches:
        longest, share = _longest(launches)
        if share > MOST and "waves" in longest:
            name = f"{launch_name(longest['name'])}: " * (share < 1)
            yield from (name + fault for fault in _faults(longest, record["env"]["sms"]))
        if len(launches) >= MANY_LAUNCHES and (part := max(x["us"] for x in launches) / work) < MOST:
            yield f"{len(launches)} launches, of which the longest takes {part:.0%} of the time"


def _faults(launch: Tree, sms: int) -> Iterator[str]:
    """What is amiss in one launch, the surest sign first."""
    blocks, waves, counters = math.prod(launch["grid"]), launch["waves"], launch.get("counters", {})
    stall = next(iter(counters.get("stalls", ())), None)
    if blocks < 0.6 * sms:
        yield f"{blocks} block{'s' * (blocks > 1)} on {sms} SMs"
    # Local memory may belong to a branch that is never taken. Only the counters can tell.
    if (local := launch.get("local_bytes") or 0) > FEW_SPILLS and counters.get("local_loads", 1) > 0.01:
        yield f"each thread spills {local:,} bytes to local memory, with {launch['registers']} registers"
    if counters.get("bank_conflicts", 0) > 0.5 and stall in ("mio_throttle", "short_scoreboard"):
        yield f"{counters['bank_conflicts']:.0%} of its passes through shared memory are bank conflicts"
    if counters.get("load_efficiency", 1) < 0.4 and stall in ("long_scoreboard", "lg_throttle"):
        yield f"its loads are not coalesced, and use {counters['load_efficiency']:.0%} of the bytes that they fetch"
    if 1 < waves < 2 and waves / 2 < 0.65:
        yield f"{waves:.2f} waves of blocks, so most of the GPU is idle during the last"
    if launch["occupancy"] <= 0.125 and stall == "long_scoreboard" and counters.get("tensor", 0) < 0.1:
        yield f"{launch['limiter']} holds its occupancy to {launch['occupancy']:.0%}, too few warps to hide its loads"
