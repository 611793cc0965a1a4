"""Whether a job's functions hold arrays that would not reach a worker as they are."""

import itertools
from typing import Any

import numpy as np

from truetune.cases.arrays import LIBRARIES, is_array, library_of, why_unreadable
from truetune.core.memory import LARGE
from truetune.workers.code_pickling import CodePickler, dumps_with_code
from truetune.workers.pickling import reference_to


def holds_live_arrays(functions: list[Any]) -> bool:
    """Return whether a copy of some functions would take large arrays along, or lose their strides or shared memory."""
    found: list[Any] = []

    class Finder(CodePickler):
        def reducer_override(self, value: Any) -> Any:
            if is_array(value) and not why_unreadable(value):
                found.append(value)
            if is_array(value) or reference_to(value):
                return tuple, ()
            return super().reducer_override(value)

    dumps_with_code(functions, [each for each in functions if callable(each)], Finder)
    if any(library_of(each) not in LIBRARIES for each in found) or sum(each.nbytes for each in found) >= LARGE:
        return True
    if any(isinstance(each, np.ndarray) and not each.flags.forc for each in found):
        return True
    spans = sorted(_span(each) for each in found if library_of(each) != "jax")
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))


def _span(array: Any) -> tuple[int, int]:
    if library_of(array) == "torch":
        storage = array.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    start = (getattr(array, "__array_interface__", None) or array.__cuda_array_interface__)["data"][0]
    return start, start + array.nbytes
