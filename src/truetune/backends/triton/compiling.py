"""Compiling one config, and naming what goes wrong with a Triton kernel."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from truetune.backends.triton.internals import compiler_identity, interpreting
from truetune.backends.triton.precision import read_errors
from truetune.core.backend import Artifact
from truetune.core.digest import code_of, digest
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.torch.timer import synchronize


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


def innermost(kernel: Any) -> Any:
    """Return the function that `triton.jit` made, from under any heuristics."""
    while hasattr(kernel.fn, "arg_names"):
        kernel = kernel.fn
    return kernel


def kernel_fingerprint(kernel: Any) -> str:
    """Return a hash of the kernel, the functions that it calls, its heuristics, Triton and Triton's settings."""
    heuristics, inner = [], kernel
    while hasattr(inner.fn, "arg_names"):
        heuristics += [(name, code_of(rule)) for name, rule in getattr(inner, "values", {}).items()]
        inner = inner.fn
    if interpreting():
        return digest(heuristics, triton.__version__, _interpreted_sources(inner.fn, set()))
    compiler, variables = compiler_identity()
    return digest(heuristics, compiler, inner.cache_key, variables)


def _interpreted_sources(function: Any, seen: set[Any]) -> list[Any]:
    seen.add(function)
    used = [function.__globals__.get(name) for name in function.__code__.co_names]
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    called = [each.fn for each in used if hasattr(each, "arg_names")]
    constants = [repr(each) for each in used if isinstance(each, int | float | triton.language.constexpr)]
    return [function.__code__, constants, *(_interpreted_sources(each, seen) for each in called if each not in seen)]


def artifact_of(compiled: Any, code: bytes = b"", details: Mapping[str, Any] = {}) -> Artifact:
    metadata = compiled.metadata
    usage = {"shared_bytes": metadata.shared}
    if hasattr(compiled, "n_regs"):
        usage |= {"registers": compiled.n_regs, "spill_bytes": 4 * compiled.n_spills}
        usage["threads"] = metadata.num_warps * metadata.warp_size
    identity = digest(compiled.kernel, compiled.packed_metadata, metadata.shared)
    return Artifact(identity, code, usage, details, *read_errors(compiled.asm.get("ttir", "")))


def failure_of(error: BaseException, status: Status) -> Failure:
    """Return a failure told by its root cause: Triton wraps an error in source excerpts, call by call."""
    while isinstance(error, CompilationError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, OutOfResources):
        what = {"shared memory": "bytes of shared memory", "tensor memory": "columns of tensor memory"}
        needed = f"{error.required:,} {what.get(error.name, error.name)}"
        return Failure(Status.SCREENED, f"it needs {needed}, and the device allows {error.limit:,}.")
    message = getattr(error, "error_message", None) or str(error).strip()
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
