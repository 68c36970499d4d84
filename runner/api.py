"""Measuring functions and modules from a notebook or a test, in this process."""

import contextlib
import logging
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from runner.execute.support import choose_timer
from runner.measure import naming, replay
from runner.measure.arguments import Given
from runner.measure.cost import counted_cost
from runner.measure.device import choose_device
from runner.measure.modules import Model, module_of
from runner.measure.rivals import run_together
from runner.measure.spec import Backend, Conditions, Operator, Sampling, Wrong
from runner.measure.state import Snapshot
from runner.measure.trial import Trial
from runner.records.captured import read_capture
from runner.records.schema import title
from runner.result import Results, opened, result_of, store

Function = Callable[..., Any]
MODES = ("fwd", "bwd", "fwdbwd")

# Silent unless logging is set up, as pytest does: it shows these lines under a test that fails.
log = logging.getLogger("runner")
log.addHandler(logging.NullHandler())


def benchmark(
    function: Function | Sequence[Function] | Mapping[str, Function],
    *args: Any,
    reference: Function | None = None,
    baseline: Function | None = None,
    kwargs: Mapping[str, Any] | None = None,
    inputs: Callable[[], Any] | str | os.PathLike[str] | None = None,
    mode: str = "fwd",
    tolerance: float = 1.0,
    check: Function | None = None,
    inplace: Sequence[str] = (),
    flops: float | None = None,
    bytes: float | None = None,
    timer: str = "auto",
    budget_s: float = Sampling.budget_s,
    seed: int = 0,
    name: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Any:
    """Check `function(*args, **kwargs)` against `reference`, and time it in turn with `baseline`.

    Your tensors and modules are never changed. docs/api.md has an example of each argument.

    Args:
        function: A function or an `nn.Module`; or a list of them, or a dict of them by name.
        *args: Its arguments. Tensors may have any shape, strides and dtype, and may be inside lists and dicts.
        reference: The plain PyTorch version. A module's state is loaded into `function`. With no reference, the
            function is only timed, and the record has the flag `unchecked`.
        baseline: What the speed is compared with. By default it is the reference, or else the first of a list.
        kwargs: Keyword arguments for the function, the reference and the baseline.
        inputs: In place of `args`, a function that draws a fresh, valid list of arguments at each call; or a folder
            that `capture` wrote, whose every call is then measured.
        mode: "fwd" times the forward, "bwd" the backward, and "fwdbwd" both together.
        tolerance: Multiplies every limit of the pass rule.
        check: Your own pass rule, `check(output, expected)`.
        inplace: The names, in the reference's signature, of the inputs that may be overwritten.
        flops: The floating-point operations of one timed call. By default they are counted in the reference.
        bytes: The bytes that one timed call must move. By default, those of its inputs and outputs.
        timer: "auto", "cupti", "events", "graph", "sustained", "wall" or "none".
        budget_s: The most seconds to spend sampling each function.
        seed: Seeds torch before `inputs` is called.
        name: The record's `kernel`. By default it is the reference's name.
        out: A folder to add the records to, for `report`, `compare` and `publish`.

    Returns:
        A record, which is a dict that prints as a table; for several functions or a capture, a list of records.
        A single function's status is "pass" or "wrong", and its exceptions are raised. Among several, an exception
        becomes that function's status, so that the others are still measured.
    """
    if isinstance(inputs, str | os.PathLike):
        settings = {key: value for key, value in locals().items() if key not in ("function", "args", "inputs")}
        return _replay(function, args, inputs, **settings)
    several = isinstance(function, Sequence | Mapping)
    functions = _by_name(function)
    _refuse_bad_settings(mode, tolerance=tolerance, budget_s=budget_s, flops=flops, bytes=bytes)
    _refuse_uncallable(reference=reference, baseline=baseline, inputs=inputs, check=check)
    leader = reference if reference is not None else functions[0][1]
    if baseline is None and (reference is not None or several):
        baseline = leader

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
        given = Given(leader, args, kwargs or {}, inputs)
        device, inplace = given.device, given.tensors_named(inplace)
        stack.enter_context(torch.cuda.device(device if device.type == "cuda" else -1))
        sampling = Sampling(budget_s=budget_s * len(functions))
        timer = choose_timer(timer, device.type, mode)
        conditions = Conditions(device, timer, mode != "fwd", seed, sampling=sampling, with_forward=mode == "fwdbwd")

        model = _model(reference, [*(callee for _, callee in functions), baseline], given, stack)
        overwritten = model.overwritten(given.example) if reference is not None and (model.state or inplace) else []
        judged = [name for name in overwritten if name in inplace]
        rules = {"tolerance": tolerance, "check": check, "only_drawn": inputs is not None}
        operator = model.operator(given.draw, given.dtype, judged, **rules)
        backends = [_backend(label, callee, model, inplace) for label, callee in functions]
        peers = [backends[i] for i, (_, callee) in enumerate(functions) if several and callee is baseline][:1]
        if baseline is not None and not peers:
            peers = [_backend(naming.name_of(baseline), baseline, model, inplace)]

        folder = stack.enter_context(opened(out)) if out is not None else None
        trials = [
            Trial(operator, backend, conditions, peers, remarks=model.remarks, log=lambda _: None)
            for backend in backends
        ]
        found = run_together(trials, Exception if several else Wrong)
        timed = [backend for backend, fields in zip(backends, found, strict=True) if fields.get("latency_us")]
        cost = _cost(operator, conditions, timed[0], flops=flops, bytes=bytes) if timed else {}

        records = Results()
        for (label, callee), fields in zip(functions, found, strict=True):
            head = naming.head_of(name, leader, label, callee, given, conditions)
            records.append(result_of(head, fields, conditions, cost))
        if folder:
            store(folder, records)
    for record in records:
        if record["status"] != "pass":
            log.warning("%s: %s: %s", record["status"], title(record), record["reason"])
    return records if several else records[0]


def _replay(function: Any, args: Sequence[Any], folder: Any, kwargs: Any, out: Any, **settings: Any) -> Results:
    """Each captured call in turn, on the GPU if there is one."""
    if args:
        raise ValueError("give the arguments themselves or inputs=, not both")
    capture, records = read_capture(folder), Results()
    with opened(out) if out is not None else contextlib.nullcontext() as stored:
        for index, call in enumerate(capture.calls):
            positional, keywords = replay.rebuild(capture, index, choose_device("auto"))
            found = benchmark(function, *positional, kwargs={**keywords, **(kwargs or {})}, **settings)
            for record in (found := found if isinstance(found, list) else [found]):
                record.update(count=call["count"], notes=record["notes"] + replay.remarks(capture, index))
            if stored:
                store(stored, found)
            records += found
    return records


def _by_name(function: Any) -> list[tuple[str, Function]]:
    if isinstance(function, Mapping):
        named = [(str(name), callee) for name, callee in function.items()]
    else:
        listed = function if isinstance(function, Sequence) and not isinstance(function, str) else [function]
        named = list(zip(naming.names_of(listed), listed, strict=True))
    if not named:
        raise ValueError("there is no function to measure")
    for _, callee in named:
        if callee is None:
            raise TypeError("what is measured must be a function, not None")
        _refuse_uncallable(**{"what is measured": callee})
    return named


def _refuse_bad_settings(mode: str, **amounts: float | None) -> None:
    if mode not in MODES:
        raise ValueError(f"mode must be 'fwd', 'bwd' or 'fwdbwd', not {mode!r}")
    for key, amount in amounts.items():
        if amount is not None and not (isinstance(amount, numbers.Real) and 0 <= amount < math.inf):
            raise ValueError(f"{key} must be a number from 0, not {amount!r}")


def _refuse_uncallable(**roles: Any) -> None:
    for role, value in roles.items():
        if value is not None and not callable(value):
            raise TypeError(f"{role} must be a function, not {type(value).__name__}")
        if isinstance(value, type) and issubclass(value, torch.nn.Module):
            raise TypeError(f"{role} must be a module, not its class: write {value.__name__}(…)")


def _model(reference: Function | None, measured: list[Any], given: Given, stack: contextlib.ExitStack) -> Model:
    """Borrow the caller's modules until the stack closes, and choose the one whose state they all get."""
    modules = [module for callee in (reference, *measured) if (module := module_of(callee)) is not None]
    modules = list(dict.fromkeys(modules))
    for module in modules:
        snapshot = Snapshot(module)
        stack.callback(snapshot.restore)
        snapshot.restore_to_copies()
    holder = modules[0] if modules else None
    if reference is None and len(modules) > 1:  # nothing compares them, so each keeps its own
        holder = torch.nn.ModuleList(modules)
    # A plain function may hold the weights' tensors themselves, and would not see other values.
    reveal = all(module_of(callee) is not None for callee in (reference, *measured))
    return Model(reference, holder, given.signature, given.device, reveal)


def _backend(label: str, function: Function, model: Model, inplace: Sequence[str]) -> Backend:
    adapted = model.adapt(function, label)
    return Backend(label, lambda: adapted, inplace=inplace)


def _cost(operator: Operator, conditions: Conditions, backend: Backend, **stated: float | None) -> dict[str, float]:
    known = {key: float(amount) for key, amount in stated.items() if amount is not None}
    if len(known) == len(stated):
        return known
    return counted_cost(operator, conditions, operator.reference or backend.load()) | known
