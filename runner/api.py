"""Measuring a callable from a notebook or a test, in this process."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from runner.checking.given import varied
from runner.checking.inputs import is_float
from runner.execute.support import choose_timer
from runner.measure.device import describe
from runner.measure.spec import Backend, Conditions, Operator, Sampling, Wrong
from runner.measure.trial import Trial
from runner.records.schema import Record, new_record


def benchmark(
    function: Callable[..., Any],
    *inputs: Any,
    reference: Callable[..., Any],
    baseline: Callable[..., Any] | None = None,
    mode: str = "fwd",
    timer: str = "auto",
    inplace: Sequence[str] = (),
    budget_s: float = Sampling.budget_s,
) -> Record:
    """Check `function(*inputs)` against `reference`, and time it against `baseline` (by default, the reference).

    Returns a record, as in results.jsonl, whose `status` is 'pass' or 'wrong'; exceptions are raised. Your tensors
    are copied and never changed. `inplace` names, as the reference's signature does, inputs that may be overwritten.
    """
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    if not tensors:
        raise ValueError("pass the function's tensors as inputs, so that their values can be varied and checked")
    if mode not in ("fwd", "bwd"):
        raise ValueError(f"mode must be 'fwd' or 'bwd', not {mode!r}")
    device = tensors[0].device
    dtype = next((x.dtype for x in tensors if is_float(x)), tensors[0].dtype)
    timer = choose_timer(timer, device.type, mode)
    peer = baseline or reference
    trial = Trial(
        Operator(varied(inputs), reference, dtype),
        Backend(_name(function), lambda: function, inplace=inplace),
        Conditions(device, timer, mode == "bwd", sampling=dataclasses.replace(Sampling(), budget_s=budget_s)),
        baselines=[Backend(_name(peer), lambda: peer, inplace=inplace)],
    )
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []), torch.cuda.device(device if on_gpu else -1):
        try:
            fields = trial.run()
        except Wrong as wrong:
            fields = trial.failed(wrong)
    head = {"backend": _name(function), "dtype": str(dtype).removeprefix("torch."), "mode": mode}
    return new_record(head, fields | {"env": describe(device) | fields["env"] | {"timer": timer}})


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)
