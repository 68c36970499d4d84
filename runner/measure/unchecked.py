"""A case's inputs with no oracle, for calling a backend only to compile it or to show it to a profiler."""

from dataclasses import replace
from functools import partial

import torch

from runner.checking.inputs import named_inputs
from runner.checking.workload import Workload
from runner.measure import assemble
from runner.measure.spec import Backend
from runner.plan.trees import Tree


def unchecked_workload(config: Tree, backend: Backend, device: torch.device) -> Workload:
    """One draw, laid out as the case's own, so that a compiler specialises on the same strides and alignment."""
    operator = assemble.operator_of(config, device)
    operator = replace(operator, make_inputs=partial(named_inputs, operator), reference=None, check=None, metrics=None)
    return Workload(operator, assemble.conditions_of(config, device), backend, draws=1)
