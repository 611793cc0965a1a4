"""Compiling one config, and naming what goes wrong with a Triton kernel."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from truetune.backends.triton.internals import ir_of
from truetune.backends.triton.precision import read_errors
from truetune.core.backend import Artifact
from truetune.core.errors import InputError
from truetune.core.faults import stop_if_printed, stop_if_raised
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.torch.timer import synchronize
from truetune.keys.digest import digest


@dataclass
class AbsentDriver:
    """Lets Triton compile for a device that this process does not open."""

    target: Any
    device: int = 0

    def get_current_device(self) -> int:
        return self.device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return self.target


def provide_allocator(device: Any) -> None:
    """Give a worker the allocator that descriptors made inside a kernel need. The user's own stays in their process."""
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))


def artifact_of(compiled: Any, code: bytes = b"", details: Mapping[str, Any] = {}) -> Artifact:
    metadata = compiled.metadata
    usage = {"shared_bytes": metadata.shared}
    if hasattr(compiled, "n_regs"):
        usage |= {"registers": compiled.n_regs, "spill_bytes": 4 * compiled.n_spills}
        usage["threads"] = metadata.num_warps * metadata.target.warp_size
    identity = digest(compiled.kernel, compiled.packed_metadata, metadata.shared)
    return Artifact(identity, code, usage, details, *read_errors(ir_of(compiled)))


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
    return Failure(status, f"{type(error).__name__}: {' '.join(message.split())[:400]}")


@contextmanager
def as_candidate_failure(device: Any) -> Iterator[None]:
    """Turn whatever a launch raises into a variant's failure: a crash if the device did not survive it."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise MemoryError from None
    except (CandidateError, InputError, MemoryError):
        raise
    except Exception as error:
        try:
            synchronize(device)
        except RuntimeError:
            cause = str(error).strip().splitlines()[0]
            raise CandidateError(Failure(Status.CRASHED, f"the device stopped it: {cause}."), fatal=True) from None
        raise CandidateError(failure_of(error, Status.LAUNCH_FAILED)) from None
