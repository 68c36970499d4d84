"""An operator made from Python objects: a reference, which may be a module, and a way to draw its arguments.

A module's state becomes further named inputs. The checks then widen it for the oracle, guard it, restore it before
each call and differentiate it, as they do any input.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.checking.inputs import is_float
from runner.checking.poison import bits
from runner.measure.calls import Adapted, Signature, Thunk, bind
from runner.measure.spec import Operator, Values
from runner.measure.state import BUFFER, PARAMETER, Held, Snapshot, State, match, state_of

WIDENING = (
    "The reference is also called with its inputs widened to float64. Weights that it finds elsewhere are not widened, "
    "so pass them as arguments, or make the module itself the reference."
)


def module_of(function: Any) -> nn.Module | None:
    """The module that this is, or whose method it is."""
    while isinstance(function, functools.partial):
        function = function.func
    owner = function.__self__ if inspect.ismethod(function) else function
    return owner if isinstance(owner, nn.Module) else None


class Loader:
    """Puts a call's weights in a module, before the call is timed."""

    def __init__(self, module: nn.Module, pairs: dict[Held, str], source: State, changed: Collection[str]) -> None:
        self.pairs = pairs
        self.changed = {held: name for held, name in pairs.items() if name in changed}
        self.recurrent = [owner for owner in module.modules() if isinstance(owner, nn.RNNBase)]
        # As load_state_dict does, keep a dtype or a memory layout that the module has chosen for itself.
        self.converted = {held for held, name in pairs.items() if _form(held.tensor) != _form(source[name].tensor)}
        self.recast = {held for held, name in pairs.items() if held.tensor.dtype != source[name].tensor.dtype}
        self._loaded: dict[Held, tuple[Tensor, Tensor]] = {}

    def __call__(self, values: Values, call: Thunk) -> Thunk:
        for held, name in self.pairs.items():
            if held in self.changed or self._loaded.get(held, (None,))[0] is not values[name]:
                self._loaded[held] = values[name], self._fitted(held, values[name])
            held.put(self._loaded[held][1])
        for owner in self.recurrent:
            owner._init_flat_weights()
        updates = [(held, values[name]) for held, name in self.changed.items()]

        def call_and_collect() -> Any:
            result = call()
            for held, buffer in updates:
                # It may have assigned a new tensor, and not written into the old one.
                if (now := held.get()) is not buffer and getattr(now, "shape", None) == buffer.shape:
                    buffer.detach().copy_(now.detach())
            return result

        return call_and_collect if updates else call

    def _fitted(self, held: Held, tensor: Tensor) -> Tensor:
        if held in self.converted:
            with torch.enable_grad():
                dtype = held.tensor.dtype if held in self.recast else tensor.dtype
                tensor = torch.empty_like(held.tensor, dtype=dtype, device=tensor.device).copy_(tensor)
        if held.kind != PARAMETER or tensor.requires_grad:
            return tensor
        parameter = nn.Parameter(tensor, held.tensor.requires_grad)
        vars(parameter).update(vars(held.tensor))
        return parameter


def _form(tensor: Tensor) -> tuple[torch.dtype, tuple[int, ...]]:
    return tensor.dtype, tensor.stride()


class Model:
    """A reference with its arguments and its state.

    `holder` is the module whose state every backend gets. It is changed here, so a caller who wants it back as it was
    takes a Snapshot first. With `reveal`, weights that are all ones or all zeros get other values, since a kernel that
    ignored them would otherwise pass.
    """

    def __init__(
        self,
        reference: Callable[..., Any] | None,
        holder: nn.Module | None,
        signature: Signature,
        device: torch.device,
        reveal: bool = False,
    ) -> None:
        self.reference, self.holder, self.signature, self.device = reference, holder, signature, device
        self.state = state_of(holder, signature.names) if holder is not None else {}
        self.weights = {name: held.tensor.detach().to(device) for name, held in self.state.items()}
        self.revealed = [name for name, held in self.state.items() if reveal and _is_neutral(held)]
        generator = torch.Generator().manual_seed(0)
        for name in self.revealed:
            weight = self.weights[name]
            step = torch.rand(weight.shape, generator=generator, device="cpu").to(weight) / 2 + 1 / 8
            self.weights[name] = torch.empty_like(weight).copy_(weight + step)
        self.changed: list[str] = []  # the state that is judged after each call
        # What a call may overwrite, unjudged.
        self.scratch = [name for name, held in self.state.items() if held.kind != PARAMETER]
        self._snapshot = Snapshot(holder) if holder is not None else None

    def overwritten(self, values: Values) -> list[str]:
        """Call the reference once, to learn which of its arguments and its state it changes. Gives the arguments."""
        before = {name: x.detach().to(self.device) for name, x in values.items() if isinstance(x, Tensor)}
        before |= self.weights
        after = {name: x.clone() for name, x in before.items()}
        self.changed = [name for name, held in self.state.items() if held.kind == BUFFER]
        with torch.no_grad():
            self._evaluate(**values | after)
        differ = [name for name, x in before.items() if not torch.equal(bits(x), bits(after[name]))]
        state = {name: self.state[name] for name in differ if name in self.state}
        self.changed = [n for n, held in state.items() if held.kind in (PARAMETER, BUFFER) and not held.is_idle_counter]
        self.scratch = [name for name in state if name not in self.changed]
        return [name for name in differ if name not in state]

    def operator(
        self, draw: Callable[[], Values], dtype: torch.dtype, inplace: Collection[str] = (), **keys: Any
    ) -> Operator:
        """`draw` gives the arguments by name, and `inplace` names those that are judged after each call."""
        return Operator(
            make_inputs=lambda: draw() | self.weights,
            reference=self._evaluate if self.reference is not None else None,
            dtype=dtype,
            positional=(),
            constants=list(self.state),
            inplace=[*inplace, *self.changed],
            no_gradient=[name for name, held in self.state.items() if not _is_trained(held)],
            bind=bind,
            **keys,
        )

    def adapt(self, function: Callable[..., Any], who: str | None = None) -> Adapted:
        """A function of the operator's inputs. A module gets the state; a plain function finds it in the holder."""
        return Adapted(function, self.signature, self.state, self.scratch, self._loader(module_of(function), who))

    def remarks(self, status: str) -> list[str]:
        """Notes for a record of this status."""
        if status != "wrong" or not self.revealed:
            return []
        names = ", ".join(self.revealed[:3]) + ", …" * (len(self.revealed) > 3)
        return [f"weights that were all ones or all zeros, and so could hide a fault, got other values: {names}"]

    def _loader(self, module: nn.Module | None, who: str | None = None) -> Loader | None:
        if module is None or (self.holder is not None and module in self.holder.modules()):
            pairs = {held: name for name, held in self.state.items()}
            return None if self.holder is None else Loader(self.holder, pairs, self.state, self.changed)
        own = state_of(module)
        pairs = match(own, self.state, self.changed, who or type(module).__name__)
        for held in own.values():
            if held not in pairs:
                held.put(held.tensor.detach().to(self.device, copy=True))
        if self.holder is not None and module.training != self.holder.training:
            module.train(self.holder.training)
        return Loader(module, pairs, self.state, self.changed)

    def _evaluate(self, /, **values: Any) -> Any:
        """The reference, with nothing left in it from a call at another precision."""
        assert self.reference is not None
        args, keywords = self.signature.arguments(values)
        reference, loader = self.reference, self._loader(None)
        if not (loader and self._snapshot):
            try:
                return reference(*args, **keywords)
            except RuntimeError as error:
                if "double" in str(error).lower():
                    error.add_note(WIDENING)
                raise
        self._snapshot.restore_to_copies()
        is_oracle = any(is_float(x) and x.dtype == torch.float64 for x in values.values())
        try:
            with _WideFactories() if is_oracle else contextlib.nullcontext():
                return loader(values, lambda: reference(*args, **keywords))()
        finally:
            self._snapshot.restore_to_copies()
            if torch.is_grad_enabled():  # a checkpointed layer looks its weights up again in the backward
                loader(values, tuple)


def _is_trained(held: Held) -> bool:
    return held.kind == PARAMETER and held.tensor.requires_grad


def _is_neutral(held: Held) -> bool:
    """Whether this is a scale or a shift that still has the value at which it does nothing."""
    is_weight = held.kind == PARAMETER or held.places[0][2] in ("running_mean", "running_var")
    tensor = held.tensor
    return is_weight and is_float(tensor) and bool((tensor == 0).all() or (tensor == 1).all())


class _WideFactories(TorchFunctionMode):
    """For the oracle, the tensors that a forward makes for itself have to be as wide as its weights.

    They are widened once made. With float64 as the default dtype, `torch.randn` would draw other numbers.
    """

    FACTORIES = (
        *(torch.zeros, torch.ones, torch.empty, torch.full, torch.eye, torch.tensor),
        *(torch.rand, torch.randn, torch.arange, torch.linspace),
    )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_default = func in self.FACTORIES and (kwargs or {}).get("dtype") is None
        return result.double() if is_default and is_float(result) else result
