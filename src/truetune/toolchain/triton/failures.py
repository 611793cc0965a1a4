"""Naming what goes wrong with a Triton kernel."""

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from truetune.core.faults import stop_if_printed, stop_if_raised
from truetune.core.trial import Cause, Failure, Status

_REJECTIONS = "CompileTimeAssertionFailure", "PTXASError"


def failure_of(error: BaseException, status: Status) -> Failure:
    """Return a failure told by its root cause: Triton wraps an error in source excerpts, call by call."""
    stop_if_raised(error)
    while isinstance(error, CompilationError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, OutOfResources):
        what = {"shared memory": "bytes of shared memory", "tensor memory": "columns of tensor memory"}
        needed = f"{error.required:,} {what.get(error.name, error.name)}"
        return Failure(Status.SCREENED, f"it needs {needed}, and the device allows {error.limit:,}.")
    missing = str(error.args[0]) if isinstance(error, KeyError) and error.args else ""
    if isinstance(vars(torch).get(missing), torch.dtype):
        advice = "Pass its bits as integers, as with .view(torch.uint8) or a quantized tensor's int_repr()."
        return Failure(status, f"this release of Triton takes no tensor of type {missing}. {advice}")
    message = getattr(error, "error_message", None) or str(error).strip()
    stop_if_printed(message)
    name, words = type(error).__name__, " ".join(message.split())[:400]
    is_interpreted_assertion = name == "InterpreterError" and words.startswith("AssertionError")
    cause = Cause.REJECTED if name in _REJECTIONS or is_interpreted_assertion else None
    return Failure(status, f"{name}: {words}", cause=cause)
