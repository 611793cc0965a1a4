"""How close an output is to its right values, in the form that results, JSON and the store all use."""

from typing import TypedDict


class Errors(TypedDict):
    """Each element's error counts as a share of its size plus its scale. None stands for a wrong NaN or infinity."""

    worst: float | None
    worst_at: str
    rms: float
    bias: float  # the share by which the output as a whole is too large


class Accuracy(Errors):
    against: str  # what stood for the right values
    baseline: Errors | None  # its own errors, where something more exact than it was to be had
    limit: float  # on the worst error
    reason: str
    tolerance: float | None  # the least `tolerance=` that a refused output would pass, if that would mean anything
    cause: str  # of a refusal, where the evidence shows one
