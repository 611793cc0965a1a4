"""What runs on a cluster's nodes.

Ray's processes run no variant themselves: they start the same worker processes as a local run. So a variant that
crashes or hangs gets its usual status, and the death of a Ray process means that the node has a problem.
"""

import functools
import os
import pickle
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from truetune.core.backend import Backend, Device
from truetune.core.errors import InputError
from truetune.core.traits import Traits
from truetune.core.trial import CandidateError
from truetune.core.worker import Worker
from truetune.keys.digest import digest
from truetune.workers.inline import InlineWorker
from truetune.workers.process import ProcessWorker
from truetune.workers.ray.environment import variables
from truetune.workers.ray.packing import call_packed, sealed
from truetune.workers.server import WorkerOptions

Reply = tuple[bool, Any]  # whether it succeeded, and its value or exception

_SHUTDOWN_S = 3.0
_BUILDER_NICENESS = 4  # on top of Ray's own, so that measuring workers come first
# Each vendor's variable for hiding GPUs. All are set, since the one that Ray sets is ignored by AMD's OpenCL.
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"
_NO_GPU = "-1"  # to AMD's runtime, an empty list means all
_IDLE_S = 30.0  # after which a builder is closed. Ray keeps its own process, which never hears that a job has ended
_builders: dict[str, Worker] = {}  # at most one, by its state's key
_closing: threading.Timer | None = None  # started by the latest request


@dataclass(frozen=True)
class RemoteCall:
    call: bytes  # a function and its arguments
    limit_s: float | None


@functools.cache
def own_code() -> str:
    """Return a hash of truetune's source, since pickles pass only between equal versions."""
    package = Path(__file__).parents[2]
    files = sorted(each for each in package.rglob("*") if each.suffix in (".py", ".c", ".cu", ".cl"))
    return digest(*(each.read_bytes() for each in files))


def survey(packed: bytes, code: str, fingerprint: str) -> list[Device] | str:
    """Return this node's devices other than GPUs, or the reason why it cannot take part in a job."""
    if own_code() != code:
        return "it has another version of truetune"
    try:
        backend: Backend = pickle.loads(packed)
        if backend.fingerprint() != fingerprint:
            return "its compiler or libraries differ from this machine's"
        return [] if backend.traits.hosting.gpus else backend.devices()
    except (InputError, OSError, ImportError) as error:
        return str(error).rstrip(".")


def build(key: str, state: bytes, traits: Traits, gpus: Mapping[str, str], request: RemoteCall) -> Reply:
    """Answer a request in this process's builder, which lasts until another job's `key` comes or it is left idle.

    `gpus` names, by node, the one GPU that a builder may use. Ray itself would show a task all of its node's GPUs.
    """
    global _closing
    if _closing:
        _closing.cancel()
        _closing.join()
    if key not in _builders:
        _close_builder()
        _builders[key] = _worker(state, traits, niceness=_BUILDER_NICENESS)
    own = gpus.get(ray.get_runtime_context().get_node_id(), _NO_GPU)
    with variables(dict.fromkeys(_VISIBLE_GPUS, own) if traits.hosting.gpus else {}):  # any request may start a worker
        reply = _answer(_builders[key], request)
    _closing = threading.Timer(_IDLE_S, _close_builder)
    _closing.daemon = True
    _closing.start()
    return reply


def _close_builder() -> None:
    while _builders:
        _builders.popitem()[1].close()


class Host:
    """An actor that holds one device for as long as a job runs."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._exclusive = False
        # Ray sets this variable unless the node has it, and an OpenMP kernel would then be timed on one thread.
        with suppress(OSError):
            if b"\0OMP_NUM_THREADS=" not in b"\0" + Path(f"/proc/{os.getppid()}/environ").read_bytes():
                os.environ.pop("OMP_NUM_THREADS", None)

    def gpu(self, packed: bytes) -> tuple[str, Device] | str:
        """Return Ray's name for the GPU that it gave this actor, and that GPU; or the reason why it is unusable."""
        number = str(ray.get_gpu_ids()[0])
        os.environ.update(dict.fromkeys(_VISIBLE_GPUS, number))
        try:
            device: Device = pickle.loads(packed).devices()[0]
        except InputError as error:
            return str(error).rstrip(".")
        self._exclusive = device.exclusive
        return number, device

    def run(self, state: bytes | None, traits: Traits, request: RemoteCall) -> Reply:
        """Answer a request. The first request for a worker also carries that worker's pickled state."""
        if state is not None:
            self._worker = _worker(state, traits, spare=traits.hosting.spare and not self._exclusive)
        assert self._worker is not None
        return _answer(self._worker, request)

    def stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()


def _worker(state: bytes, traits: Traits, spare: bool = False, niceness: int = 0) -> Worker:
    if traits.hosting.in_process:
        return InlineWorker(pickle.loads(state))
    return ProcessWorker(sealed(state), spare=spare, launch=WorkerOptions(traits.hosting.imports, niceness=niceness))


def _answer(worker: Worker, request: RemoteCall) -> Reply:
    try:
        return True, worker.submit(call_packed, request.call, limit_s=request.limit_s).result()
    except Exception as error:
        if isinstance(error, CandidateError) and error.failure.may_be_outside:
            time.sleep(_SHUTDOWN_S)  # if the node is shutting down, die with it rather than blame the config
        return False, error
