"""The FLOPs and bytes of a call whose operator does not state them, counted while the reference runs once."""

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from runner.checking.inputs import draw, is_float
from runner.checking.results import leaves, name_outputs
from runner.measure.spec import Conditions, Operator, is_private

aten = torch.ops.aten


def _attention_flops(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> int:
    return 2 * q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1])


def _attention_backward_flops(upstream: Tensor, *inputs: Any, **options: Any) -> int:
    return 5 * _attention_flops(*inputs) // 2


class _FlopCounter(TorchDispatchMode):
    """Adds up torch's own formulas. Its FlopCounterMode also tracks modules, which `autograd.grad` does not allow."""

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry  # late, because it imports Triton

        super().__init__()
        self.flops = 0
        self.formulas: dict[Any, Callable[..., int]] = flop_registry | {
            aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
            aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward_flops,
        }

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first operation imports Dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := self.formulas.get(func.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


def _bytes(values: Iterable[Any]) -> int:
    """An expanded axis is stored once, so it counts once."""
    tensors = (x for x in values if isinstance(x, Tensor))
    return sum(
        x.itemsize * torch.Size(n for n, step in zip(x.shape, x.stride(), strict=True) if step).numel() for x in tensors
    )


def counted_cost(operator: Operator, conditions: Conditions, function: Callable[..., Any]) -> dict[str, float]:
    """`flops` of the matmuls, convolutions and attention in `function`; `bytes` of its inputs and outputs, once each.

    A backward reads the inputs and the upstream gradients, and writes the inputs' gradients. Code that cannot be
    counted has no cost, and so no rates; its other figures stand.
    """
    try:
        return _count(operator, conditions, function)
    except Exception:
        return {}


def _count(operator: Operator, conditions: Conditions, function: Callable[..., Any]) -> dict[str, float]:
    values = {
        name: x.clone().requires_grad_(conditions.backward and is_float(x) and name not in operator.no_gradient)
        if isinstance(x, Tensor)
        else x
        for name, x in draw(operator, conditions, 0, operator.cast).items()
        if not is_private(name)
    }
    args, keywords = operator.arguments(values)
    eagerly = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()
    with eagerly, torch.set_grad_enabled(conditions.backward), _FlopCounter() as counter:
        outputs = list(leaves(name_outputs(function(*args, **keywords))).values())
        forward = {"flops": counter.flops, "bytes": _bytes([*values.values(), *outputs])}
        if not conditions.backward:
            return dict(forward)
        roots, sources = ([x for x in xs if is_float(x) and x.requires_grad] for xs in (outputs, values.values()))
        gradients = torch.autograd.grad(roots, sources, [torch.ones_like(x) for x in roots], allow_unused=True)
    backward = {"flops": counter.flops - forward["flops"], "bytes": _bytes([*values.values(), *roots, *gradients])}
    return {key: backward[key] + forward[key] * conditions.with_forward for key in forward}
