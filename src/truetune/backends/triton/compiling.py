"""Compiling one config."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton

from truetune.core.backend import Artifact
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.torch.timer import synchronize
from truetune.keys.digest import digest
from truetune.toolchain.triton import internals
from truetune.toolchain.triton.failures import failure_of as failure_of
from truetune.toolchain.triton.precision import read_errors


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
    identity, usage = digest(*internals.identity_of(compiled)), internals.usage_of(compiled)
    return Artifact(identity, code, usage, details, *read_errors(internals.ir_of(compiled)))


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
