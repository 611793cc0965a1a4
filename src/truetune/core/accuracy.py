"""How close an output is to its right values, in the form that results, JSON and the store all use."""

from typing import TypedDict


class Errors(TypedDict):
    """An output's errors, each as a share of the element's size plus its scale."""

    worst: float | None  # None for a wrong NaN or infinity
    worst_at: str
    rms: float
    bias: float  # the share by which the output as a whole is too large


class Accuracy(Errors):
    against: str  # what stood for the right values
    baseline: Errors | None  # the baseline's own errors, if there are more exact values to measure them against
    limit: float  # on the worst error
    reason: str
    tolerance: float | None  # a `tolerance=` that a refused output would pass, unless it would be uselessly wide
    cause: str  # of a refusal, where the evidence shows one
