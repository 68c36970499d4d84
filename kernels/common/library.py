"""Making a kernel a `torch.library` op, `torch.ops.runner.<name>`, that picks one of our implementations."""

import functools
import operator
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.devices import expect_hopper
from runner.kernels.common.plans import Run, planned

LIBRARY = torch.library.Library("runner", "FRAGMENT")
HOPPER_ONLY = ("cute", "cuda", "tilelang")
LANGUAGE = "str? language=None"
WITHOUT_GRADIENTS = "call it under torch.no_grad(), or detach its inputs"
PLAIN_TYPES: dict[str, tuple[type, ...]] = {kind.__name__: (kind,) for kind in (bool, int, float, str)}
PLAIN_TYPES["Tensor"] = Tensor, torch.nn.Parameter
PLAIN_TYPES |= {f"Optional[{name}]": (*kinds, type(None)) for name, kinds in PLAIN_TYPES.items()}
Plan = Callable[..., Run]


def imported(name: str) -> Any:
    """`module:attribute`, under runner.kernels."""
    return pkgutil.resolve_name(f"runner.kernels.{name}")


def plan_in(name: str) -> Plan:
    """A kernel's plan, whose module is imported when it is first needed."""
    return lambda *arguments: imported(name)(*arguments)


def without_plan(name: str, tensors: int) -> Plan:
    """For a function that does its host work at every call. Its first arguments are that many tensors."""

    def plan(*arguments: Any) -> Run:
        function, options = imported(name), arguments[tensors:]
        return lambda *given: function(*given, *options)

    return plan


def _refuse_gradients(name: str, arguments: tuple[Any, ...]) -> None:
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments):
        raise NotImplementedError(f"{name} has no backward; {WITHOUT_GRADIENTS}")


def first_that_takes(name: str, plans: dict[str, Plan], language: str | None, *arguments: Any) -> Run:
    """The plan of the first language that does not refuse the arguments, or of the one that is asked for."""
    if language is not None and language not in plans:
        raise ValueError(f"language must be {' or '.join(map(repr, plans))}, not {language!r}")
    reasons = []
    for candidate in [language] if language else plans:
        try:
            if candidate in HOPPER_ONLY:  # before the seconds that its import takes
                expect_hopper(arguments[0])
            return plans[candidate](*arguments)
        except NotImplementedError as error:
            reasons.append(f"{candidate}: {error}")
        except ModuleNotFoundError as error:
            reasons.append(f"{candidate}: needs the module {error.name}, which is not installed")
    raise NotImplementedError(f"{name} has no kernel for these inputs ({'; '.join(reasons)})")


def _is_watched() -> bool:
    """Whether a mode, a transform, a tracer or the profiler wants to see each op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch._C._autograd._profiler_enabled()
    )


def _with_shortcut(op: Any, run: Run) -> Run:
    """The dispatcher takes a third of a call's host time. Where it would only pass the arguments on, it is left out."""
    allowed = [PLAIN_TYPES.get(str(argument.type), ()) for argument in op._schema.arguments]

    @functools.cache
    def are_plain(*types: type) -> bool:
        return len(types) == len(allowed) and all(map(operator.contains, allowed, types))

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or not are_plain(*map(type, arguments)) or _is_watched():
            return op(*arguments)
        return (run if arguments[0].is_cuda else op)(*arguments)

    return call


def define(
    name: str, parameters: str, returns: str, fake: Callable[..., Any], plan: Plan, backward: bool = False
) -> Any:
    """The op `name(parameters, language) -> returns`; `parameters` may instead have LANGUAGE among them. `plan` takes
    the tensors, then the other arguments, then the language.

    `fake` takes them but for the language, and makes empty outputs. Unless the caller is going to register a
    `backward`, the op refuses an input that needs a gradient.
    """
    parameters = parameters if LANGUAGE in parameters else f"{parameters}, {LANGUAGE}"
    LIBRARY.define(f"{name}({parameters}) -> {returns}")
    op = getattr(torch.ops.runner, name).default
    defaults = tuple(argument.default_value for argument in op._schema.arguments)
    ranks = [("Tensor" not in str(x.type), x.name == "language") for x in op._schema.arguments]
    in_order = operator.itemgetter(*sorted(range(len(ranks)), key=ranks.__getitem__))
    tensors = parameters.count("Tensor")
    has_lists = "[]" in parameters

    def checked_plan(*arguments: Any) -> Run:
        if not backward:
            _refuse_gradients(name, arguments)
        return plan(*arguments)

    call = planned(checked_plan)

    def run(*arguments: Any) -> Any:
        arguments = in_order(arguments + defaults[len(arguments) :])  # the dispatcher drops those at their defaults
        if has_lists:
            arguments = tuple(tuple(x) if isinstance(x, list) else x for x in arguments)
        return call(arguments[:tensors], *arguments[tensors:])

    def run_fake(*arguments: Any) -> Any:
        if not backward:
            _refuse_gradients(name, arguments)
        return fake(*in_order(arguments + defaults[len(arguments) :])[:-1])

    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    if not backward:  # the op itself refuses gradients, so PyTorch's stand-in for a backward would only cost time
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(op, run_fake, lib=LIBRARY)
    return op if backward else _with_shortcut(op, run)


def define_choice(name: str, parameters: str, returns: str, fake: Callable[..., Any], **plans: Plan) -> Any:
    """An op with no backward. `plans` are by language, fastest first."""
    return define(name, parameters, returns, fake, lambda *given: first_that_takes(name, plans, given[-1], *given[:-1]))
