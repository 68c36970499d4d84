"""Making a kernel a `torch.library` op, `torch.ops.runner.<name>`, that picks one of our implementations."""

import functools
import operator
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from runner.kernels.common.devices import expect_hopper
from runner.kernels.common.plans import Kept, Run, kept_by_types, picker, planned

LIBRARY = torch.library.Library("runner", "FRAGMENT")
HOPPER_ONLY = ("cute", "cuda", "tilelang")
LANGUAGE = "str? language=None"
WITHOUT_GRADIENTS = "call it under torch.no_grad(), or detach its inputs"
PLAIN_TYPES: dict[str, tuple[type, ...]] = {kind.__name__: (kind,) for kind in (bool, int, float, str)}
PLAIN_TYPES["Tensor"] = Tensor, torch.nn.Parameter
PLAIN_TYPES |= {f"Optional[{name}]": (*kinds, type(None)) for name, kinds in PLAIN_TYPES.items()}
WATCHERS = (  # whether a mode, a transform, a tracer or the profiler wants to see each op
    torch._C._len_torch_dispatch_stack,
    torch._C._len_torch_function_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
    torch._C._autograd._profiler_enabled,
)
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


def _places(op: Any) -> tuple[list[int], list[int]]:
    """Where the op's tensors are among its arguments, and where the others are, with the language last."""
    arguments = op._schema.arguments
    tensors = [place for place, x in enumerate(arguments) if "Tensor" in str(x.type)]
    others = [place for place in range(len(arguments)) if place not in tensors]
    return tensors, sorted(others, key=lambda place: arguments[place].name == "language")


def _with_shortcut(op: Any, kept_for: Callable[..., Kept]) -> Run:
    """The dispatcher takes a third of a call's host time. Where it would only pass the arguments on, it is left out."""
    allowed = [PLAIN_TYPES.get(str(argument.type), ()) for argument in op._schema.arguments]
    tensors_of, options_of = map(picker, _places(op))

    @functools.cache
    def direct_for(*types: type) -> Kept | None:
        if len(types) != len(allowed) or not all(map(operator.contains, allowed, types)):
            return None
        return kept_for(len(tensors_of(types)), *tensors_of(types), *options_of(types))

    def call(*arguments: Any) -> Any:
        if is_compiling() or not (direct := direct_for(*map(type, arguments))) or not arguments[0].is_cuda:
            return op(*arguments)
        for is_watching in WATCHERS:
            if is_watching():
                return op(*arguments)
        return direct(tensors_of(arguments), options_of(arguments))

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
    tensors_of, options_of = map(picker, _places(op))
    has_lists = "[]" in parameters

    def checked_plan(*arguments: Any) -> Run:
        if not backward:
            _refuse_gradients(name, arguments)
        return plan(*arguments)

    kept_for = kept_by_types(checked_plan)
    call = planned(checked_plan, kept_for)

    def run(*arguments: Any) -> Any:
        arguments += defaults[len(arguments) :]  # the dispatcher drops those at their defaults
        if has_lists:
            arguments = tuple(tuple(x) if isinstance(x, list) else x for x in arguments)
        return call(tensors_of(arguments), *options_of(arguments))

    def run_fake(*arguments: Any) -> Any:
        if not backward:
            _refuse_gradients(name, arguments)
        arguments += defaults[len(arguments) :]
        return fake(*tensors_of(arguments), *options_of(arguments)[:-1])

    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    if not backward:  # the op itself refuses gradients, so PyTorch's stand-in for a backward would only cost time
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(op, run_fake, lib=LIBRARY)
    return op if backward else _with_shortcut(op, kept_for)


def define_choice(name: str, parameters: str, returns: str, fake: Callable[..., Any], **plans: Plan) -> Any:
    """An op with no backward. `plans` are by language, fastest first."""
    return define(name, parameters, returns, fake, lambda *given: first_that_takes(name, plans, given[-1], *given[:-1]))
