"""The pass rule: an output's errors against the oracle, and the limits that the plain reference earns it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

PIECE = 2**24  # elements compared at a time, in float64
SHORT_ROW = 8  # a shorter row says no more than its elements do
# For each gate: the multiple of the plain reference's error, and the floor in units of rounding.
GATES = {"whole": (3, 2), "row": (4, 4), "element": (4, 8)}
WHOLE_CAP = 0.25  # however badly the plain reference does, zeros never pass
FAINT_ROW = 0.5  # a row far smaller than the others may be noisy, but not lost


def rounding_unit(dtype: torch.dtype) -> float:
    """Narrow types round once, from an fp32 sum. Wide ones carry the rounding of a whole sum, in any order."""
    unit = torch.finfo(dtype).eps / 2
    return unit * 64 if dtype.itemsize >= 4 else unit


@dataclass(frozen=True)
class Errors:
    max_abs: float
    max_rel: float
    rel_l2: float
    cosine: float
    gates: dict[str, float]
    mismatches: int  # NaN or infinity where the oracle has none or the reverse; unequal integers


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _pieces(x: Tensor) -> Iterator[Tensor]:
    width = x.shape[-1] if x.ndim > 1 else 1
    return iter(x.reshape(-1, width).split(max(1, PIECE // width))) if x.numel() else iter(())


def _ratio(a: float, b: float) -> float:
    return a / b if b else math.inf if a else 0.0


class Truth:
    """One output of the oracle."""

    def __init__(self, oracle: Tensor, dtype: torch.dtype, is_gradient: bool = False) -> None:
        self.shape, self.dtype, self.device = oracle.shape, dtype, oracle.device
        self.exact = not (dtype.is_floating_point or dtype.is_complex)
        self.is_gradient = is_gradient
        self.limits: dict[str, float] = {}
        self.noise = 0.0  # differences up to this size count for nothing
        self.value = _real(oracle.detach())
        if not self.exact:
            kind = torch.finfo(dtype)
            self.noise = kind.tiny * kind.eps if dtype.itemsize == 1 or dtype == torch.float16 else kind.tiny
            self.value = self.value.to(torch.float32 if dtype.itemsize < 4 else torch.float64)
            if dtype.itemsize > 1:  # what overflows the output's type is rightly infinite
                for sign in (1, -1):
                    overflows = (torch.gt if sign > 0 else torch.lt)(self.value, sign * kind.max * (1 + kind.eps / 4))
                    self.value = self.value.masked_fill(overflows, sign * math.inf) if overflows.any() else self.value
        totals = torch.zeros(3, dtype=torch.float64, device=self.device)
        for piece in _pieces(self.value):
            wide = piece.double()
            finite = wide.nan_to_num(0, 0, 0)
            totals += torch.stack([(finite * finite).sum(), (finite == wide).sum(), (wide != wide).sum()])
        squares, finite_count, self.nans = totals.tolist()
        self.rms = math.sqrt(squares / max(finite_count, 1))

    def calibrate(self, plain: Errors, tolerance: float) -> None:
        if self.exact:
            return
        unit = rounding_unit(self.dtype.to_real())
        limits = {gate: max(times * plain.gates[gate], floor * unit) for gate, (times, floor) in GATES.items()}
        limits["whole"] = min(limits["whole"], max(WHOLE_CAP, 2 * unit))
        if not self.is_gradient:  # rows of a gradient can cancel to nothing, leaving only noise
            limits["faint_row"] = max(4 * plain.gates["faint_row"], FAINT_ROW)
        self.limits = {gate: limit * tolerance for gate, limit in limits.items()}

    def accepts(self, errors: Errors) -> bool:
        return not errors.mismatches and all(errors.gates[gate] <= limit for gate, limit in self.limits.items())

    def _differences(self, output: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Pieces of the truth and of the output, zero where either is not finite, and where they then disagree."""
        for true, out in zip(_pieces(self.value), _pieces(_real(output.detach())), strict=True):
            if self.exact:
                yield true.double(), out.double(), true != out
                continue
            true, out = true.double(), out.double()
            finite = (true - out).abs() < math.inf
            agree = finite | (true == out) | ((true != true) & (out != out))
            yield torch.where(finite, true, 0.0), torch.where(finite, out, 0.0), ~agree

    def _scaled(self, true: Tensor, out: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The difference beyond noise, and from it the errors of elements, rows and faint rows."""
        excess = ((out - true).abs() - self.noise).clamp(min=0)
        row_rms = (true * true).mean(1, keepdim=True).sqrt()
        typical = row_rms.clamp(min=max(self.rms, 1e-300))
        row_excess = (excess * excess).mean(1, keepdim=True).sqrt() * (true.shape[1] >= SHORT_ROW)
        is_full = (true != 0).sum(1, keepdim=True) >= SHORT_ROW
        faint = torch.where(is_full, row_excess / row_rms, 0.0)
        return excess, excess / torch.maximum(true.abs(), typical), row_excess / typical, faint

    def errors(self, output: Tensor) -> Errors:
        sums = torch.zeros(6, dtype=torch.float64, device=self.device)
        peaks = torch.zeros(5, dtype=torch.float64, device=self.device)
        for true, out, mismatch in self._differences(output):
            difference = (out - true).abs()
            excess, element, row, faint = self._scaled(true, out)
            pairs = ((difference, difference), (excess, excess), (true, true), (out, out), (true, out))
            sums += torch.stack([*((a * b).sum() for a, b in pairs), mismatch.sum()])
            peaks = torch.maximum(peaks, torch.stack([x.amax() for x in (difference, true.abs(), element, row, faint)]))
        wrong2, excess2, true2, out2, product, mismatches = sums.tolist()
        max_abs, largest, worst_element, worst_row, worst_faint = peaks.tolist()
        norms = math.sqrt(true2) * math.sqrt(out2)
        return Errors(
            max_abs=max_abs,
            max_rel=_ratio(max_abs, largest),
            rel_l2=math.sqrt(_ratio(wrong2, true2)),
            cosine=min(product / norms, 1.0) if norms else float(true2 == out2),
            gates={
                "whole": math.sqrt(_ratio(excess2, true2)),
                "row": worst_row,
                "faint_row": worst_faint,
                "element": worst_element,
            },
            mismatches=int(mismatches),
        )

    def ratios(self, output: Tensor, errors: Errors) -> Tensor:
        """Each element's error over its limit: above 1 is wrong, and a mismatch is infinite."""
        failed = {gate for gate, limit in self.limits.items() if errors.gates[gate] > limit}
        pieces = []
        for true, out, mismatch in self._differences(output):
            ratio = torch.zeros_like(true)
            if not self.exact:
                _, element, row, faint = self._scaled(true, out)
                ratio = element / self.limits["whole" if failed == {"whole"} else "element"]
                for gate, by_row in (("row", row), ("faint_row", faint)):
                    if gate in failed and "element" not in failed:
                        ratio = torch.maximum(ratio, by_row / self.limits[gate])
            pieces.append(ratio.clamp(max=1e30).float().masked_fill(mismatch, math.inf))
        ratios = torch.cat(pieces).view(self.value.shape)
        return ratios.amax(-1) if self.dtype.is_complex else ratios
