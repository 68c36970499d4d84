"""Giving every call the same random numbers, the oracle's included."""

import random
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.checking.watching import Function, Watcher, is_in_place
from runner.measure.spec import Values

SAMPLERS = ("bernoulli", "multinomial", "poisson", "binomial")  # a rounded probability would change their samples


class Generators:
    """torch's generators for the CPU and the device, any among the inputs, and Python's and NumPy's once in use."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.seed = (seed * 1009 + 1000) % 2**32  # not that of any draw of the inputs
        self.uses_host = False
        self._own = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self._own.append(torch.cuda.default_generators[device.index or 0])
        self._active = self._own

    def reset(self, values: Values) -> None:
        self._active = self._own + [value for value in values.values() if isinstance(value, torch.Generator)]
        for generator in self._active:
            generator.manual_seed(self.seed)
        if self.uses_host:
            random.seed(self.seed)
            np.random.seed(self.seed)

    def state(self) -> list[bytes]:
        return [generator.get_state().numpy().tobytes() for generator in self._active]


def host_state() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), *rest


class Tape(Watcher):
    """Notes the calls of the plain reference that draw numbers, with their dtypes."""

    def __init__(self, generators: Generators) -> None:
        self.generators = generators
        self.counts: Counter[str] = Counter()
        self.draws: dict[tuple[str, int], tuple[dict[Any, torch.dtype], Any]] = {}

    def call(self, name: str, function: Function, args: list[Any], keywords: dict[str, Any]) -> Any:
        self.counts[name] += 1
        before = self.generators.state()
        result = function(*args, **keywords)
        if self.generators.state() != before:
            dtypes = {key: getattr(x, "dtype", x) for key, x in (*enumerate(args), *keywords.items())}
            sample = result.detach().clone() if name.rstrip("_") in SAMPLERS else None
            self.draws[name, self.counts[name]] = (
                {key: dtype for key, dtype in dtypes.items() if isinstance(dtype, torch.dtype)},
                sample,
            )
        return result


class Replay(Watcher):
    """Makes the same calls at the same dtypes in the oracle, since float64 would draw other numbers."""

    def __init__(self, tape: Tape, precision: torch.dtype) -> None:
        self.tape, self.precision = tape, precision
        self.counts: Counter[str] = Counter()

    def call(self, name: str, function: Function, args: list[Any], keywords: dict[str, Any]) -> Any:
        self.counts[name] += 1
        if (noted := self.tape.draws.get((name, self.counts[name]))) is None:
            return function(*args, **keywords)
        dtypes, sample = noted
        widened = False

        def narrow(key: Any, x: Any) -> Any:
            nonlocal widened
            if key not in dtypes or getattr(x, "dtype", x) == dtypes[key]:
                return x
            widened = True
            return x.to(dtypes[key]) if isinstance(x, Tensor) else dtypes[key]

        narrowed = [narrow(place, x) for place, x in enumerate(args)]
        result = function(*narrowed, **{key: narrow(key, x) for key, x in keywords.items()})
        if sample is not None and sample.shape == result.shape:
            result = sample.clone()
        if is_in_place(name):
            return args[0] if result is args[0] else args[0].copy_(result)
        if not widened:
            return result
        return tuple(map(self._widen, result)) if isinstance(result, tuple) else self._widen(result)

    def _widen(self, x: Any) -> Any:
        return x.to(self.precision) if isinstance(x, Tensor) and x.is_floating_point() else x
