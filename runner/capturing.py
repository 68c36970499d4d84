"""Recording the calls that a running model makes to one function, for `inputs=DIR` to replay."""

import contextlib
import functools
import inspect
import json
import math
import numbers
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from runner.records.captured import FORMAT, MANIFEST, STATISTICS, checksum, values_file
from runner.records.folder import write_atomically

ALIGNMENT = 16  # bytes; the widest load that a kernel makes


@contextlib.contextmanager
def capture(owner: Any, name: str, folder: str | os.PathLike[str], max_mib: float = 256) -> Iterator[None]:
    """Inside, record the calls to `owner.name`. The function still runs, and gives its usual results.

    Calls that agree in their tensors' shapes, strides and dtypes and in their other arguments are one distinct call
    with a count. The values are those of its first occurrence.

    Args:
        owner: The Python module, class or object on which the callers look the function up.
        name: The function's name there.
        folder: Where to write. It must not hold a capture already.
        max_mib: The most MiB of values to store in all. Beyond it, a tensor keeps only its mean, spread and range.
    """
    function = getattr(owner, name)
    if not callable(function):
        raise TypeError(f"{name} is no function, but a {type(function).__name__}")
    path = Path(folder).expanduser()
    if (path / MANIFEST).exists():
        raise FileExistsError(f"{path} already holds a capture; remove it, or choose another folder")
    path.mkdir(parents=True, exist_ok=True)
    recorder = _Recorder(path, max_mib * 2**20)
    record = torch.compiler.disable(recorder.record)  # a compiled model must call it, and not trace it
    as_defined, is_own = inspect.getattr_static(owner, name, None), name in vars(owner)
    is_method = inspect.isclass(owner) and inspect.isfunction(as_defined)

    @functools.wraps(function, updated=())
    def recording(*args: Any, **kwargs: Any) -> Any:
        record(args[is_method:], kwargs)  # without `self`
        return function(*args, **kwargs)

    # A module's children are no ordinary attributes, but an entry in its __dict__ hides one.
    assign = functools.partial(setattr, owner) if inspect.isclass(owner) else owner.__dict__.__setitem__
    assign(name, staticmethod(recording) if inspect.isclass(owner) and not is_method else recording)
    try:
        yield
    finally:
        if is_own:
            assign(name, as_defined)
        elif inspect.isclass(owner):
            delattr(owner, name)
        else:
            del vars(owner)[name]
        recorder.close(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    if not recorder.calls:
        cause = f"code that ran `from … import {name}` keeps the original, so capture it on the module that imported it"
        warnings.warn(f"nothing called {name}, and nothing is stored in {path}; {cause}", stacklevel=3)


class _Recorder:
    def __init__(self, folder: Path, room: float) -> None:
        self.folder, self.room = folder, room
        self.calls: dict[str, dict[str, Any]] = {}
        self._lock = threading.RLock()
        self._busy = self._closed = False

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self._lock, torch.no_grad():
            if self._busy or self._closed:  # storing a tensor may itself use the captured function
                return
            self._busy = True
            try:
                self._count(args, kwargs)
            finally:
                self._busy = False

    def _count(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors: list[Tensor] = []
        call: dict[str, Any] = {"args": [_encoded(value, tensors) for value in args]}
        call["kwargs"] = {key: _encoded(kwargs[key], tensors) for key in sorted(kwargs)}
        call["tensors"] = [_form(x) for x in tensors]
        key = json.dumps(call)
        if key not in self.calls:
            self.calls[key] = {"count": 0} | call | {"sha256": self._store(tensors, call["tensors"])}
        self.calls[key]["count"] += 1

    def _store(self, tensors: list[Tensor], forms: list[dict[str, Any]]) -> str | None:
        """The smallest go first, since they are often offsets and lengths that no random values could stand in for."""
        stored = {}
        for index, x in sorted(enumerate(map(_distinct, tensors)), key=lambda entry: entry[1].nbytes):
            forms[index] |= _statistics(x) | {"stored": x.nbytes <= self.room}
            if x.nbytes <= self.room:
                self.room -= x.nbytes
                stored[str(index)] = x.to("cpu", memory_format=torch.contiguous_format, copy=True)
        if not stored:
            return None
        file = values_file(self.folder, len(self.calls))
        file.write_bytes(save(stored))  # save_file would make it readable by its owner alone
        return checksum(file)

    def close(self, function: str) -> None:
        self._closed = True
        if self.calls:
            manifest = {"format": FORMAT, "function": function, "calls": list(self.calls.values())}
            write_atomically(self.folder / MANIFEST, [json.dumps(manifest, indent=1), "\n"])


def _encoded(value: Any, tensors: list[Tensor]) -> Any:
    """An argument as JSON. Its tensors are appended to `tensors`; of any other object only the type is kept."""
    if type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_meta:
        tensors.append(value.detach())
        return {"tensor": len(tensors) - 1}
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": str(float(value))}
    if isinstance(value, tuple | list):
        return {"list" if isinstance(value, list) else "tuple": [_encoded(item, tensors) for item in value]}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _encoded(item, tensors) for key, item in value.items()}}
    if isinstance(value, torch.dtype | torch.device):
        return {type(value).__name__: str(value).removeprefix("torch.")}
    return {"object": type(value).__name__}


def _form(x: Tensor) -> dict[str, Any]:
    """`offset` is how many elements past an aligned address it starts."""
    form = {"shape": list(x.shape), "strides": list(x.stride()), "dtype": str(x.dtype).removeprefix("torch.")}
    return form | {"offset": x.data_ptr() % ALIGNMENT // x.itemsize}


def _distinct(x: Tensor) -> Tensor:
    """Without the repeats along an expanded axis."""
    return x[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in x.stride())]


def _statistics(x: Tensor) -> dict[str, float]:
    """Of a sample of its finite values, so that a large tensor needs little more memory."""
    while x.numel() > 2**22:
        longest = max(range(x.ndim), key=x.size)
        x = x[(slice(None),) * longest + (slice(None, None, 2),)]
    values = (x.real if x.is_complex() else x).cpu().double()
    values = values[values.isfinite()]
    if not values.numel():
        return dict.fromkeys(STATISTICS, 0.0)
    figures = values.mean(), values.std(correction=0), values.min(), values.max()
    return dict(zip(STATISTICS, map(float, figures), strict=True))
