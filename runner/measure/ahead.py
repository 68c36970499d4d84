"""A case's head start: import and compile its backends, wait for its turn, and then run it as any other."""

import contextlib
import gc
import importlib
import os
from typing import Any

import torch

from runner.checking.inputs import draw, is_float
from runner.checking.precision import full_precision
from runner.execute.tasks import AHEAD, WAITING, Announce
from runner.measure import assemble, targets
from runner.measure import job as jobs
from runner.measure.device import choose_device
from runner.measure.spec import is_private, synchronize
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
            with contextlib.suppress(NotImplementedError), full_precision():
                _call_once(config, node, device)
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return jobs.run_case(**announce(WAITING), announce=announce, started=started)


def _call_once(config: Tree, node: Tree, device: torch.device) -> None:
    """Nothing is checked. The turn calls the function afresh, and finds its kernels compiled."""
    operator, backend = assemble.operator_of(config, device), targets.backend_of(node)
    conditions, backward = assemble.conditions_of(config, device), config["mode"] != "fwd"
    function = operator.wrap(backend.load())
    values = draw(operator, conditions, 0, {**operator.cast, **backend.cast})
    values = {name: value for name, value in values.items() if not is_private(name)}
    values = backend.adapt_inputs(values) if backend.adapt_inputs else values
    args, keywords = operator.arguments(
        {
            n: x.requires_grad_(backward and n not in operator.no_gradient) if is_float(x) else x
            for n, x in values.items()
        }
    )
    with torch.set_grad_enabled(backward):
        result = function(*args, **keywords, **backend.knobs)
        result = result(*args, **keywords) if callable(result) else result
    first = result[0] if isinstance(result, tuple | list) else result
    if isinstance(first, torch.Tensor) and first.requires_grad:
        first.backward(torch.randn_like(first))
    synchronize(device)
