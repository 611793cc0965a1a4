"""The backend of the decorator: one call of a kernel, launched in the caller's thread."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import torch
import triton

from truetune.backends.triton import internals
from truetune.backends.triton.access import Access, read_access
from truetune.backends.triton.compilers import Compilers
from truetune.backends.triton.compiling import artifact_of, failure_of, innermost, kernel_fingerprint
from truetune.backends.triton.internals import interpreting
from truetune.backends.triton.live_runner import LiveRunner
from truetune.backends.triton.request import HookedLaunch, Request
from truetune.backends.triton.users_timer import UsersTimer
from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Backend, Device, Runner
from truetune.core.config import Config
from truetune.core.digest import code_of, digest
from truetune.core.traits import Building, Checking, Counts, Cutoff, Hosting, Sampling, Traits
from truetune.core.trial import Failure, Status
from truetune.core.workload import Workload
from truetune.devices.torch.instruments import describe, has_gate, instruments
from truetune.devices.torch.memory import TorchMemory
from truetune.devices.torch.timer import synchronize
from truetune.inputs.job import Job
from truetune.resources.screen import with_occupancy
from truetune.space.space import Space


class DeviceLost(Exception):
    """A config faulted, and this process can launch nothing more."""


class LiveKernel(Backend):
    """Is its own backend. `vetter` gives a context manager for a function that tries a config in a worker first.

    `width` configs compile at once.
    """

    kind = "LiveKernel"

    def __init__(self, name: str, request: Request, width: int, vetter: Any = None) -> None:
        self.name, self._request, self._vetter = name, request, vetter
        self._access = Access()
        self.samples: dict[Config, list[float]] = defaultdict(list)
        self._lock, self._opened = threading.Lock(), False
        self._compilers = None if interpreting() else Compilers(request, width)
        # A waiting caller wants a pick more than a narrow interval.
        sampling = Sampling(Counts(2, 6, 16, 16), batch=128, placements=1 if request.do_bench or interpreting() else 8)
        if request.do_bench:
            sampling = replace(sampling, counts=Counts(1, 1, 1, 1), beside_leader=False, costly=True)
        elif interpreting():
            sampling = replace(sampling, counts=Counts(2, 2, 3, 5), beside_leader=False, costly=True, resolution=0.02)
        self.traits = Traits(
            # Compilers on threads would keep the interpreter's lock from the launches.
            Building(cached=False, disturbs_timing=True, instant=interpreting()),
            Hosting(in_process=True),
            Checking(validates=True, partial_writes=request.checks.reference is None),
            sampling,
            Cutoff(None),
        )

    def space(self) -> Space:
        return Space({})

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        return self

    def source_fingerprint(self) -> str:
        return kernel_fingerprint(self._request.kernel)

    def fingerprint(self) -> str:
        request, call = self._request, self._request.call
        named = dict(zip(call.names, call.args, strict=False)) | dict(call.kwargs)
        annotations = innermost(request.kernel).fn.__annotations__
        constants = [
            (name, getattr(value, "cache_key", None) or getattr(value, "__name__", None) or repr(value))
            for name, value in sorted(named.items())
            if name not in request.key_names and (value is None or "constexpr" in str(annotations.get(name)))
        ]
        grid = named.get("grid")
        functions = (
            request.checks.reference,
            request.pre_hook,
            request.post_hook,
            request.do_bench,
            callable(grid) and grid,
        )
        settings = request.checks.tolerance, request.checks.scratch, request.zeroed, has_gate(request.device)
        return digest(kernel_fingerprint(request.kernel), constants, [code_of(each) for each in functions], settings)

    def devices(self) -> list[Device]:
        return [describe(self._request.device)]

    def launch(self, config: Config, workload: Workload) -> Any:
        given = self._request.configs(config)  # a grid or a hook may use what the binary does not
        return [config.get(name) for name in sorted(given.kwargs)], digest(code_of(given.pre_hook))

    def usage(self, built: Artifact, launch: Any, device: Device) -> Mapping[str, int]:
        return with_occupancy(built.usage, device, built.usage.get("threads", 0))

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        try:
            artifact, access = self._compilers.load(config, self._read) if self._compilers else self._trace(config)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return failure_of(error, Status.BUILD_FAILED)
        with self._lock:
            self._access |= access
        return artifact

    def fits(self, config: Any) -> bool:
        """Return whether a `triton.Config` compiles and loads. One with a hook is taken on trust, as that may write."""
        try:
            if not (interpreting() or config.pre_hook):
                internals.load(self._request.compile(config))
        except triton.TritonError:
            return False
        return True

    def _read(self, compiled: Any) -> tuple[Artifact, Access]:
        return artifact_of(compiled), read_access(compiled.asm.get("ttir", ""), len(self._request.call.pointers))

    def _trace(self, config: Config) -> tuple[Artifact, Access]:
        from truetune.backends.triton.trace import trace_access

        request = self._request
        regions = request.call.copies(TorchMemory(request.device))
        launch = HookedLaunch(request.kernel, request.configs(config), *request.call.on(regions))
        access, narrowing = trace_access(launch, request.call, regions)
        return Artifact(digest(config.key), narrowing=narrowing), access

    @contextmanager
    def building(self) -> Iterator[None]:
        """Do once, before the threads start, what each would otherwise do at the same time. End with the compilers."""
        if self._compilers is None:
            yield
            return
        synchronize(self._request.device)  # an earlier fault must not be blamed on a config
        internals.prepare_backend(innermost(self._request.kernel))
        with closing(self._compilers):
            yield

    @contextmanager
    def open(self, device: Device, case: Case) -> Iterator[Runner]:
        if self._opened:
            raise DeviceLost
        request = self._request
        with ExitStack() as stack:
            memory, timer = stack.enter_context(instruments(request.device))
            if request.do_bench:
                timer = UsersTimer(request.do_bench, timer)
            runner = stack.enter_context(
                closing(LiveRunner(request, memory, timer, lambda: self._access, self.samples))
            )
            if self._vetter:
                runner.vet = stack.enter_context(self._vetter(request))
            self._opened = True
            try:
                yield runner
            finally:
                self._opened = False
