"""How far an element may lie from its right value. The CUDA and OpenCL kernels in `devices` repeat the formula."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.memory import Limit

_MARGIN = 2  # an element's scale is twice its measured move
_MOST_LIFT = 64  # random jiggles can cancel, so a move below the median is raised towards it, by up to this factor


def allowed(want: NDArray[Any], limit: Limit, moves: NDArray[Any] | None = None) -> NDArray[Any]:
    """Return `rtol * (|want| + scale) + atol` for each element.

    The scale is the size of the terms that were summed to make an element. It lets a sum cancel.
    """
    size = np.abs(want)
    if moves is not None:
        scale = np.maximum(_MARGIN * moves, np.minimum(limit.typical, _MOST_LIFT * moves))
        size = size + np.maximum(np.minimum(scale, limit.ceiling), np.minimum(limit.uncapped * scale, limit.highest))
    found: NDArray[Any] = limit.rtol * size + limit.atol
    return found


def error_shares(
    got: NDArray[Any], want: NDArray[Any], limit: Limit, moves: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Return each error as a share of what is allowed. NaN matches only NaN, and infinity only itself.

    >>> error_shares(np.array([1.5, np.nan, 1.0]), np.array([1.0, np.nan, np.inf]), Limit(rtol=1.0)).tolist()
    [0.5, 0.0, inf]
    """
    with np.errstate(all="ignore"):
        shares: NDArray[Any] = np.abs(got - want) / allowed(want, limit, moves)
    if not np.isnan(shares).any():
        return shares
    equal = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(equal, 0, np.where(np.isnan(shares), np.inf, shares))


def magnitude(values: NDArray[Any], share: float = 0.5) -> float:
    """Return the size that this share of the finite, nonzero values lie below; 0 if there are none."""
    sizes = np.sort(np.abs(values[np.isfinite(values) & (values != 0)].astype(np.float64)))
    return float(sizes[int(share * (sizes.size - 1))]) if sizes.size else 0.0


def guessed_scale(want: NDArray[Any]) -> float:
    """Return one scale for all of an output whose elements' scales cannot be measured.

    For normally distributed values it is about their standard deviation. It is worked out from the small values, so
    that a few large ones excuse no errors in the rest.
    """
    return min(8 * magnitude(want, 0.1), 1.5 * magnitude(want))
