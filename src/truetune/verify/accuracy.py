"""An output's accuracy as the user is told it: both sides' errors, the limit and its reason, and a likely cause."""

import math

from truetune.core.accuracy import Accuracy, Errors
from truetune.core.dtypes import DTYPES
from truetune.verify.buffer import Buffer
from truetune.verify.errors import Measured, Yardstick, bias_limit, is_biased

_MOST_USEFUL = 0.25  # a tolerance that is wider would pass most wrong outputs
_EXPLAINED = 0.8  # the share of the squared errors that a constant factor must explain to be named as the cause
_LIKE_TF32 = DTYPES["float16"].epsilon / 32, DTYPES["float16"].epsilon  # rms errors; TF32 has float16's precision
_TAIL = 0.25  # the largest share of an axis that counts as its tail


def accuracy_of(
    buffer: Buffer, ours: Measured, yardstick: Yardstick | None, against: str, is_refused: bool
) -> Accuracy:
    """Return the accuracy of an output with these errors. Without a yardstick, `against` names the right values."""
    limit, reason = _limit(buffer, yardstick)
    is_useful = is_refused and buffer.dtype.kind == "f" and ours.worst < _MOST_USEFUL
    is_useful &= not (buffer.has_own_atol or buffer.raised_bound)  # beside huge scales, any error looks small
    # Without a reference, a tolerance applies to the distance from the baseline, which has its own error.
    apart = ours.worst + (yardstick.baseline.worst if yardstick and buffer.spec.expected is None else 0)
    return Accuracy(
        **_errors(buffer, ours),
        against=yardstick.against if yardstick else against,
        baseline=_errors(buffer, yardstick.baseline) if yardstick else None,
        limit=limit,
        reason=reason,
        tolerance=_rounded_up(apart) if is_useful else None,
        cause=_cause(buffer, ours) if is_refused else "",
    )


def explained(buffer: Buffer, ours: Measured, accuracy: Accuracy) -> str:
    """Return the sentences that follow a refusal's first difference."""
    if buffer.dtype.kind != "f" or accuracy["worst"] is None:
        return _sentence_of(accuracy["cause"])
    text = f" Against {accuracy['against']}, it has {_shown(accuracy)}"
    if accuracy["baseline"]:
        text += f"; the baseline has {_shown(accuracy['baseline'])}"
    text += f". The limit is {accuracy['limit']:.2g}, {accuracy['reason']}"
    if not buffer.spec.tolerance and is_biased(buffer, ours):
        text += f", and a bias of {bias_limit(buffer):.1%}"
    text += f".{_sentence_of(accuracy['cause'])}"
    return f"{text} It would pass with tolerance={accuracy['tolerance']:g}." if accuracy["tolerance"] else text


def _sentence_of(cause: str) -> str:
    return f" The likely cause is {cause}." if cause else ""


def _shown(errors: Errors) -> str:
    worst = "a wrong NaN or infinity" if errors["worst"] is None else f"a worst error of {errors['worst']:.2g}"
    place = f" at {errors['worst_at']}" if errors["worst_at"] else ""
    bias = f"{errors['bias']:+.2%}" if abs(errors["bias"]) < 100 else f"{100 * errors['bias']:+.2g}%"
    return f"{worst}{place}, rms {errors['rms']:.2g} and bias {bias}"


def _errors(buffer: Buffer, found: Measured) -> Errors:
    worst = found.worst if math.isfinite(found.share) else None
    return Errors(worst=worst, worst_at=found.worst_at, rms=found.rms, bias=found.gain.value)


def _limit(buffer: Buffer, yardstick: Yardstick | None) -> tuple[float, str]:
    if buffer.spec.tolerance:
        return buffer.rtol or buffer.atol, "the tolerance that was given"
    if not buffer.rtol:
        return 0.0, f"as {buffer.layout.dtype} values must be equal"
    if yardstick and yardstick.factor * yardstick.baseline.worst > buffer.rtol:
        return yardstick.factor * yardstick.baseline.worst, f"which is {yardstick.factor:.2g} times the baseline's own"
    if buffer.rtol > buffer.dtype.tolerance:
        return buffer.rtol, "which allows for sums, products or casts that are coarser than the output's type"
    return buffer.rtol, f"the default for {buffer.layout.dtype}"


def _rounded_up(value: float) -> float | None:
    """Return a value with two digits that is a little larger, since other cases have other worst errors.

    >>> _rounded_up(0.01234)
    0.019
    """
    if not 0 < value < math.inf:
        return None
    step = 10.0 ** (math.floor(math.log10(1.5 * value)) - 1)
    return float(f"{math.ceil(1.5 * value / step) * step:.2g}")


def _cause(buffer: Buffer, ours: Measured) -> str:
    sums, gain = ours.sums, ours.gain.value
    if tail := _tail(buffer, ours):
        return tail
    if buffer.dtype.kind != "f" or not math.isfinite(ours.share):
        return ""
    if abs(gain) > ours.gain.noise and gain * sums.errors_times_values > _EXPLAINED * sums.squared_errors:
        return f"a constant factor: the output is {1 + gain:.4g} times the right one" if gain > -1 + 1e-6 else ""
    if buffer.dtype.name == "float32" and _LIKE_TF32[0] < ours.rms < _LIKE_TF32[1] and ours.worst < 16 * ours.rms:
        return "a product in TF32, or a step in half precision: the errors are of that size throughout"
    return ""


def _tail(buffer: Buffer, ours: Measured) -> str:
    """Recognise wrong elements that are few, and begin only near the end of some axis."""
    layout, (wrong,) = buffer.layout, buffer.memory.scan([ours.probe])
    if not wrong.count or layout.record is not None:
        return ""
    total = buffer.spec.size // buffer.dtype.size
    index = layout.indices_at(buffer.byte_in_whole(wrong.first * buffer.dtype.size))
    for axis, (first, extent) in enumerate(zip(index, layout.shape, strict=True)):
        share = 1 - first / extent
        if share <= _TAIL and share / 2 < wrong.count / total <= share * (1 + 1e-9):
            return f"a tail that is not handled: the errors begin at index {first:,} of {extent:,} on axis {axis}"
    return ""
