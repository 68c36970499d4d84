"""The pass rule: an output's errors against the oracle, and the limits that the plain reference earns it."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

PIECE = {"cpu": 2**17, "cuda": 2**24}  # elements compared at a time, in float64
SHORT_ROW = 8  # a shorter row says no more than its elements do
# For each gate: the multiple of the plain reference's error, and the floor in units of rounding.
GATES = {"whole": (3, 2), "row": (4, 4), "element": (4, 8)}
WHOLE_CAP = 0.25  # however badly the plain reference does, zeros never pass
FAINT_ROW = 0.5  # a row far smaller than the others may be noisy, but not lost
SIGMAS = 5  # a bias counts only beyond so many standard errors
# A better-rounded reference brings a limit down to these at most. They leave room for one rounding more than its own.
TIGHTEST = {"whole": 0.05, "row": 0.1, "element": 0.25, "faint_row": FAINT_ROW, "bias": 2**-6}
LOOSE = {"row": 0.25, "element": 0.75}  # above these, a better-rounded reference is tried; above twice, a pass is weak
NEAR_MISS = 2  # further draws may widen the limit of the worst row or element this many times at most


def rounding_unit(dtype: torch.dtype) -> float:
    """Narrow types round once, from an fp32 sum. Wide ones carry the rounding of a whole sum, in any order."""
    unit = torch.finfo(dtype).eps / 2
    return unit * 64 if dtype.itemsize >= 4 else unit


@dataclass(frozen=True)
class Errors:
    max_abs: float = 0.0
    max_rel: float = 0.0
    rel_l2: float = 0.0
    cosine: float = 1.0
    gates: dict[str, float] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)
    mismatches: int = 0  # NaN or infinity where the oracle has none or the reverse; unequal integers
    typical: float = 0.0  # the error that nine rows in ten stay within
    slope: float = 0.0  # how much too large the magnitudes are, on the whole

    def without_limits(self) -> "Errors":
        return replace(self, limits={}, mismatches=0)

    @property
    def failed(self) -> list[str]:
        return [gate for gate, limit in self.limits.items() if not self.gates[gate] <= limit]

    @property
    def accepted(self) -> bool:
        return not self.mismatches and not self.failed

    @property
    def is_near_miss(self) -> bool:
        """Whether only the worst row or element is beyond its limit, and not by much."""
        return 1 < self.over_limit <= NEAR_MISS and set(self.failed) <= LOOSE.keys()

    @property
    def over_limit(self) -> float:
        """The largest ratio of an error to its limit."""
        ratios = (_ratio(self.gates[gate], limit) for gate, limit in self.limits.items())
        return math.inf if self.mismatches else max(ratios, default=0.0)


def real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _pieces(x: Tensor, device: torch.device) -> Iterator[Tensor]:
    width = x.shape[-1] if x.ndim > 1 else 1
    size = PIECE.get(device.type, PIECE["cuda"])
    return iter(x.reshape(-1, width).split(max(1, size // width))) if x.numel() else iter(())


def _ratio(a: float, b: float) -> float:
    return a / b if b else math.inf if a else 0.0


def _row_rms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, keepdim=True) / math.sqrt(x.shape[1])


@dataclass
class _Piece:
    """Some rows of the truth and of an output, in float64, with zeros where either is not finite."""

    true: Tensor
    out: Tensor
    difference: Tensor
    mismatch: Tensor | None = None
    excused: Tensor | None = None


class Truth:
    """One output of the oracle."""

    def __init__(self, oracle: Tensor, dtype: torch.dtype, is_gradient: bool = False) -> None:
        self.shape, self.dtype, self.device = oracle.shape, dtype, oracle.device
        self.exact = not (dtype.is_floating_point or dtype.is_complex)
        self.is_gradient = is_gradient
        self.limits: dict[str, float] = {}
        self.tight: dict[str, float] = {}  # the better-rounded reference's limits, where it was needed
        self.plain = Errors()
        self.unit = self.noise = 0.0  # differences up to the noise count for nothing
        self.nans, self.rms = 0.0, 0.0
        self._excused: Tensor | None = None  # rows that even the plain reference loses or swamps
        self.value = self.stored(oracle)
        if self.exact:
            return
        kind, self.unit = torch.finfo(dtype), rounding_unit(dtype.to_real())
        self.noise = kind.tiny * kind.eps if dtype.itemsize == 1 or dtype == torch.float16 else kind.tiny
        squares, count = 0.0, self.value.numel()
        for piece in _pieces(self.value, self.device):
            norm = float(torch.linalg.vector_norm(piece, dtype=torch.float64))
            if not math.isfinite(norm):
                norm = float(torch.linalg.vector_norm(piece.nan_to_num(0, 0, 0), dtype=torch.float64))
                self.nans += int(piece.isnan().sum())
                count -= int((~piece.isfinite()).sum())
            squares += norm * norm
        self.rms = math.sqrt(squares / max(count, 1))

    def stored(self, x: Tensor) -> Tensor:
        """`x` in the form of `value`: real, and wide enough for this output's type."""
        x = real(x.detach())
        return x if self.exact else x.to(torch.float32 if self.dtype.itemsize < 4 else torch.float64)

    def output(self) -> Tensor:
        """The value in the shape of an output."""
        return torch.view_as_complex(self.value.contiguous()) if self.dtype.is_complex else self.value

    def rounded(self) -> Tensor:
        return self.output().to(self.dtype)

    def with_value(self, value: Tensor) -> "Truth":
        """The same limits around another answer, which is given in stored form."""
        other = copy.copy(self)
        other.value = value
        return other

    def calibrate(self, plain: Tensor, tolerance: float) -> None:
        """Set the limits from the error that the plain reference's output makes."""
        self.limits, self.tight, self._excused = {}, {}, None
        self.plain = self.errors(plain)
        if self.exact or not self.value.numel():
            return
        self.limits = self._earned(self.plain, tolerance)
        if self.plain.gates["lost_row"] or self.plain.gates["faint_row"] > FAINT_ROW:
            sizes = torch.cat([_row_rms(piece.out) / _row_rms(piece.true) for piece in self._compared(plain)])
            self._excused = ~((sizes > 1 / 4) & (sizes < 4))

    def tighten(self, better: Tensor, tolerance: float) -> None:
        """Learn what the reference earns when it computes in fp32 and rounds once."""
        earned = self._earned(self.errors(better.to(self.dtype)), tolerance)
        self.tight = {
            gate: min(limit, max(earned[gate], TIGHTEST.get(gate, 0) * tolerance))
            for gate, limit in self.limits.items()
        }

    def allow(self, other: Errors, tolerance: float) -> None:
        """Let the worst row and element be as far off as the plain reference's errors on another draw would allow."""
        if self.limits and not self.tight:
            own, theirs = self._earned(self.plain, tolerance), self._earned(other, tolerance)
            for gate, most in LOOSE.items():
                self.limits[gate] = max(self.limits[gate], min(theirs[gate], NEAR_MISS * own[gate], most * tolerance))

    def _earned(self, errors: Errors, tolerance: float) -> dict[str, float]:
        gates, unit = errors.gates, self.unit
        limits = {gate: max(times * gates[gate], floor * unit) for gate, (times, floor) in GATES.items()}
        limits["whole"] = min(limits["whole"], max(WHOLE_CAP, 2 * unit))
        if not self.is_gradient:  # rows of a gradient can cancel to nothing, leaving only noise
            limits["faint_row"] = max(4 * gates["faint_row"], FAINT_ROW)
        # In 16 bits, a rounded constant or a truncating cast leans by a unit each, and does no harm.
        floor = unit / 4 if self.dtype.itemsize == 1 else max(2**-7, gates["whole"])
        limits |= {"bias": max(3 * gates["bias"], floor), "lost_row": 0.0}
        return {gate: limit * tolerance for gate, limit in limits.items()}

    def is_loose(self, limits: dict[str, float], times: float = 1.0) -> bool:
        """Whether the plain reference's own error has made these limits far wider than the type's rounding."""
        return any(limits.get(gate, 0) > times * max(LOOSE[gate], GATES[gate][1] * self.unit) for gate in LOOSE)

    def _limits_for(self, typical: float) -> dict[str, float]:
        """An output whose typical row is far better than the plain reference's cannot claim that one's worst."""
        if not self.tight:
            return self.limits
        share = min(1.0, 2 * _ratio(typical, self.plain.typical)) if self.plain.typical else 1.0
        return {gate: max(self.tight[gate], share * limit) for gate, limit in self.limits.items()}

    def _compared(self, output: Tensor) -> Iterator[_Piece]:
        first = 0
        pairs = zip(_pieces(self.value, self.device), _pieces(real(output.detach()), self.device), strict=True)
        for narrow_true, narrow_out in pairs:
            true, out = narrow_true.double(), narrow_out.double()
            piece = _Piece(true, out, out - true)
            if self.exact:
                piece.mismatch = narrow_true != narrow_out
            elif not math.isfinite(piece.difference.sum()):
                piece = self._without_infinities(true, out)
            if self._excused is not None:
                piece.excused = self._excused[first : first + len(true)]
            first += len(true)
            yield piece

    def _without_infinities(self, true: Tensor, out: Tensor) -> _Piece:
        finite = (true - out).isfinite()
        agree = finite | (true == out) | (true.isnan() & out.isnan())
        if self.dtype.itemsize > 1:  # at the edge of the type's range, rounding decides whether a value overflows
            edge = torch.finfo(self.dtype).max * (1 - 8 * self.unit)
            agree |= (torch.minimum(true, out) > edge) | (torch.maximum(true, out) < -edge)
        true, out = torch.where(finite, true, 0.0), torch.where(finite, out, 0.0)
        return _Piece(true, out, out - true, ~agree)

    def _by_row(self, piece: _Piece, size: Tensor, excess: Tensor) -> dict[str, Tensor]:
        """The error of each element and of each row. `size` is |true|, and `excess` the difference beyond noise."""
        row_rms, row_excess, width = _row_rms(size), _row_rms(excess), size.shape[1]
        scale = row_rms.clamp(min=max(self.rms, 1e-300))
        is_full = torch.count_nonzero(size, 1)[:, None] >= SHORT_ROW
        faint = self.rms * (4 * self.unit if self.is_gradient else 0)
        matters = (is_full & (row_rms > faint)) | (row_rms > self.rms / 2)
        lost = matters & (_row_rms(piece.out) == 0) & (row_excess > row_rms / 2)
        return {
            "element": excess / torch.maximum(size, scale),
            "any_row": _row_rms(piece.difference) / scale,  # noise and all, since its floor is learnt later
            "row": row_excess / scale * (width >= SHORT_ROW),
            "faint_row": torch.where(is_full, row_excess / row_rms, 0.0),
            "lost_row": (lost if piece.excused is None else lost & ~piece.excused).double(),
        }

    def errors(self, output: Tensor) -> Errors:
        """How far `output`, of this shape, is from the truth, and the limits that it is held to."""
        if self.exact and torch.equal(self.value, output.to(self.value.dtype)):
            return Errors()
        sums = torch.zeros(8, dtype=torch.float64, device=self.device)
        peaks = torch.zeros(6, dtype=torch.float64, device=self.device)
        rows = [peaks[:1]]
        for piece in self._compared(output):
            size, distance = piece.true.abs(), piece.difference.abs()
            excess = (distance - self.noise).clamp_(min=0)
            found = self._by_row(piece, size, excess)
            lean, mass = (piece.difference * piece.true.sign()).sum(1), size.sum(1)
            row_bias = sums[0] * 0
            if self.dtype.itemsize == 1:  # in fp8, a row that is a tenth too small is within every other limit
                spread = torch.linalg.vector_norm(distance, dim=1)
                row_bias = ((lean.abs() - SIGMAS * spread - self.noise * size.shape[1]) / mass).nan_to_num(0, 0, 0)
            squares = (torch.dot(x.flatten(), x.flatten()) for x in (distance, excess, size, piece.out))
            mismatches = sums[0] * 0 if piece.mismatch is None else piece.mismatch.sum()
            sums += torch.stack([*squares, lean.sum(), mass.sum(), found["lost_row"].sum(), mismatches])
            worst = (distance, size, found["element"], found["row"], found["faint_row"], row_bias)
            peaks = torch.maximum(peaks, torch.stack([x.amax() for x in worst]))
            rows.append(found["any_row"][:: 1 + len(size) // 1024, 0].clone())
        wrong2, excess2, true2, out2, leaning, total, lost, mismatched = sums.tolist()
        max_abs, largest, worst_element, worst_row, worst_faint, worst_bias = peaks.tolist()
        norms, sampled = math.sqrt(true2) * math.sqrt(out2), torch.cat(rows)
        typical = float(sampled.kthvalue(math.ceil(0.9 * len(sampled))).values)
        # The lean of a tensor whose differences are all noise, such as fp16's subnormals, counts for nothing.
        bias = max(abs(leaning) - SIGMAS * math.sqrt(wrong2), 0) * math.sqrt(_ratio(excess2, wrong2))
        return Errors(
            max_abs=max_abs,
            max_rel=_ratio(max_abs, largest),
            rel_l2=math.sqrt(_ratio(wrong2, true2)),
            cosine=min((true2 + out2 - wrong2) / 2 / norms, 1.0) if norms else float(true2 == out2),
            gates={
                "whole": math.sqrt(_ratio(excess2, true2)),
                "row": worst_row,
                "faint_row": worst_faint,
                "element": worst_element,
                "bias": max(_ratio(bias, total), worst_bias / 4),
                "lost_row": lost,
            },
            limits=self._limits_for(typical),
            mismatches=int(mismatched),
            typical=typical,
            slope=leaning / total if total else 0.0,
        )

    def movement(self, output: Tensor) -> float:
        """The largest ratio of an error to its limit. The first rows settle it if they are far beyond."""
        if not self.exact and self.value.numel() > 2 * PIECE["cpu"] and not self.dtype.is_complex:
            true, out = (next(_pieces(x, torch.device("cpu"))) for x in (self.value, output))
            start = self.with_value(true)
            start._excused = None
            errors = start.errors(out)
            if (ratio := _ratio(errors.gates["element"], errors.limits["element"])) > 2:
                return ratio
        return self.errors(output).over_limit

    def ratios(self, output: Tensor, errors: Errors) -> Tensor:
        """Each element's error over its limit: above 1 is wrong, and a mismatch is infinite."""
        failed, limits, pieces = set(errors.failed), errors.limits, []
        diffuse = min((limits[gate] for gate in failed), default=0) if failed <= {"whole", "bias"} else 0
        for piece in self._compared(output):
            ratio = torch.zeros_like(piece.true)
            if not self.exact:
                found = self._by_row(piece, piece.true.abs(), (piece.difference.abs() - self.noise).clamp_(min=0))
                ratio = found["element"] / max(diffuse or limits["element"], 1e-300)
                for gate in failed & {"row", "faint_row"} if "element" not in failed else ():
                    ratio = torch.maximum(ratio, found[gate] / max(limits[gate], 1e-300))
                ratio = torch.maximum(ratio, 2 * found["lost_row"])
            ratio = ratio.clamp(max=1e30).float()
            pieces.append(ratio if piece.mismatch is None else ratio.masked_fill(piece.mismatch, math.inf))
        ratios = torch.cat(pieces).view(self.value.shape)
        return ratios.amax(-1) if self.dtype.is_complex else ratios
