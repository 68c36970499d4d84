"""Whether any right kernel, ours or a peer's, is ever called wrong. docs/figures.md quotes the output.

Usage: python benchmarks/false_alarms.py [OVERRIDE…]

It checks every backend that can run here at its operator's `tiny` shape over 20 seeds, untimed. One process takes all
the seeds of a backend, so that it compiles once. Overrides such as kernel=fmha or mode=bwd narrow or change the cases.
"""

import multiprocessing
import os
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed

from runner.execute.ahead import worker_count
from runner.execute.support import why_unsupported
from runner.measure.device import choose_device, describe
from runner.measure.job import measure_case
from runner.plan.axes import read_axes
from runner.plan.catalog import Catalog
from runner.plan.expand import expand
from runner.plan.trees import Tree

DEFAULTS = {"kernel": "glob(*)", "shape": "tiny", "seed": "range(20)", "baseline": "none", "timer": "none"}


def verdicts(configs: list[Tree]) -> list[tuple[str, str]]:
    """The status of each case, `weak` for a weak pass, and what was said of it."""
    found = []
    os.environ |= {name: str(value) for name, value in configs[0]["backend"]["environ"].items()}
    with tempfile.TemporaryDirectory() as folder:
        for config in configs:
            fields = measure_case(config, None, f"{folder}/case", lambda phase: None)
            status = "weak" if "weak" in fields.get("flags", ()) and fields["status"] == "pass" else fields["status"]
            found.append((status, f"seed={config['seed']}: {fields.get('reason') or fields.get('notes')}"))
    return found


def main(words: list[str]) -> int:
    typed = {word.partition("=")[0] for word in words}
    words = [*(f"{key}={value}" for key, value in DEFAULTS.items() if key not in typed), *words]
    catalog, facts = Catalog(()), describe(choose_device("auto"))
    plan, groups = expand(catalog, read_axes(catalog, words, True)[0]), defaultdict(list)
    for case in plan.cases:
        if not why_unsupported(case.config["backend"], case.head["dtype"], facts):
            name = " ".join(case.head[key] for key in ("kernel", "shape", "dtype", "backend"))
            groups[name].append(case.config | {"device": facts["device"]})

    total: Counter[str] = Counter()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["runner.measure.job"])
    with ProcessPoolExecutor(worker_count(plan.settings["compile_workers"]), context, max_tasks_per_child=1) as pool:
        names = {pool.submit(verdicts, configs): name for name, configs in groups.items()}
        for future in as_completed(names):
            counts = Counter(status for status, _ in future.result())
            example = next((said for status, said in future.result() if status != "pass"), "")
            print(f"{names[future]}: {dict(counts)} {example}", flush=True)
            total += counts
    print(f"{len(groups)} backends on {facts['gpu'] or facts['cpu']}: {dict(total)}")
    return bool(total.keys() - {"pass", "weak", "unsupported"})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
