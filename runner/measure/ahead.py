"""A case's head start: import and compile its backends, wait for its turn, and then run it as any other."""

import contextlib
import gc
import importlib
import os
from typing import Any

import torch

from runner.checking.subject import Subject
from runner.execute.tasks import AHEAD, WAITING, Announce
from runner.measure import job as jobs
from runner.measure import targets
from runner.measure.device import choose_device
from runner.measure.trial import measuring
from runner.measure.unchecked import unchecked_workload
from runner.plan.trees import Tree


def compile_then_run(config: Tree, backends: list[Tree], job: Any, announce: Announce) -> dict[str, Any]:
    started = jobs.enter(job)
    targets.extend_path(config["search_path"])
    device = choose_device(config["device"])
    torch.zeros(1, device=device)
    for node in backends:
        announce(("setup" if node["name"] == config["backend"]["name"] else f"baseline {node['name']}") + AHEAD)
        for name, value in node["environ"].items():
            os.environ.setdefault(name, str(value))
        for name in node["requires"]:
            with contextlib.suppress(Exception):  # a backend may import only a part that works
                importlib.import_module(name)
        if node["compile_ahead"]:
            with contextlib.suppress(NotImplementedError), measuring():  # the turn calls it afresh, and checks it
                backend = targets.backend_of(node)
                Subject(backend, unchecked_workload(config, backend, device)).set_up()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return jobs.run_case(**announce(WAITING), announce=announce, started=started)
