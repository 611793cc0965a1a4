"""What the tuner learns of a case that is made elsewhere."""

from typing import NamedTuple

from truetune.cases.recipe import Made
from truetune.core.arguments import Case
from truetune.keys.cases import case_key, inputs_key, shape_key

_CHEAP_TO_KEEP = 64 << 20  # bytes


class CaseKeys(NamedTuple):
    shape: str
    inputs: str
    case: str
    without_right_values: str


class Outline(NamedTuple):
    shape: Case  # without its data
    keys: CaseKeys
    is_referenced: bool  # the reference gives every output that is an argument


def outline_of(made: Made) -> Outline:
    case, digests = made
    keys = CaseKeys(shape_key(case), inputs_key(case, digests), case_key(case, digests), case_key(case, digests, False))
    is_referenced = all(each.expected is not None for each in case.held if each.role.is_output)
    return Outline(case.without_data(), keys, is_referenced)


def is_worth_keeping(case: Case) -> bool:
    """Return whether sending a case to each worker is quicker than making it there, and costs little memory."""
    arrays = *case.held, *case.returned
    if any(each.origin.on_gpu for each in arrays):
        return False
    return case.nbytes < _CHEAP_TO_KEEP or any(each.expected is not None for each in arrays)
