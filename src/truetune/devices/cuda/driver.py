"""Calls into the CUDA driver, with errors as exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from truetune.core.trial import CandidateError, Failure, Status

__all__ = ["CudaError", "as_candidate_failure", "cu", "ok"]


class CudaError(RuntimeError):
    def __init__(self, code: Any) -> None:
        meaning = cu.cuGetErrorString(code)[1]
        super().__init__(f"{meaning.decode() if meaning else 'a CUDA error'} ({code.name})")
        self.code = code


def ok(returned: tuple[Any, ...]) -> Any:
    """Return what a driver call gave besides its status."""
    if returned[0]:
        raise CudaError(returned[0])
    return returned[1] if len(returned) == 2 else returned[1:]


@contextmanager
def as_candidate_failure() -> Iterator[None]:
    """Turn a driver error into a variant's failure: a crash if the context did not survive it."""
    try:
        yield
    except CudaError as error:
        if error.code == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError from None
        if cu.cuCtxSynchronize()[0]:
            raise CandidateError(Failure(Status.CRASHED, f"the device stopped it: {error}."), fatal=True) from None
        raise CandidateError(Failure(Status.LAUNCH_FAILED, f"the driver refused it: {error}.")) from None
