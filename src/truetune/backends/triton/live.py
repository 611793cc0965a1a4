"""The backend of the decorator: one call of a kernel, launched in the caller's process."""

import threading
from bisect import insort
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from truetune.backends.triton import LAUNCH_OPTIONS
from truetune.backends.triton.call_runner import CallRunner, Findings
from truetune.backends.triton.compilers import Compilers
from truetune.backends.triton.compiling import artifact_of
from truetune.backends.triton.identity import identity, plain, request_fingerprint
from truetune.backends.triton.live_runner import LiveRunner
from truetune.backends.triton.pace import Pace, Paced
from truetune.backends.triton.request import Request
from truetune.backends.triton.unchecked import UncheckedRunner
from truetune.backends.triton.users_timer import UsersTimer, same_on_every_rank
from truetune.capture.access import Access, read_access
from truetune.capture.call import Arguments
from truetune.capture.redirect import Redirection
from truetune.cases.job import Job
from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Backend, Device, Runner
from truetune.core.config import Config
from truetune.core.timer import Timer
from truetune.core.traits import Building, Checking, Counts, Cutoff, Hosting, Sampling, Traits
from truetune.core.trial import Failure, Status
from truetune.core.workload import Workload
from truetune.devices.torch.devices import describe
from truetune.devices.torch.instruments import instruments, plain_timer
from truetune.devices.torch.memory import TorchMemory
from truetune.keys.digest import code_of, digest
from truetune.resources.screen import with_occupancy
from truetune.space.space import Space
from truetune.toolchain.triton.failures import failure_of
from truetune.toolchain.triton.internals import interpreting, ir_of


class DeviceLost(Exception):
    """A config faulted, and this process can launch nothing more."""


def launch_options(kernel: Any, space: Space) -> tuple[str, ...]:
    """Return the parameters that go to the compiler or the driver, such as ROCm's `waves_per_eu`."""
    own = {*kernel.arg_names, "pre_hook"} - set(LAUNCH_OPTIONS)
    return tuple(name for name in space.parameters if name not in own)


class LiveKernel(Backend):
    """The kernel of a call's job, and its own backend. It runs the same op as `TritonBackend`, but in this process."""

    kind = "LiveKernel"

    def __init__(self, name: str, request: Request, space: Space, pace: Pace) -> None:
        self.name, self.request, self._space, self._pace = name, request, space, pace
        self.compilers: Compilers | None = None  # Triton's interpreter needs none
        self.findings = Findings()
        self._lock, self._opened = threading.Lock(), False
        asked, checked = request.is_timed_alike, not request.on_live_tensors
        # These counts are below the usual ones for finals, since the caller is waiting for a pick.
        sampling = Sampling(Counts(2, 6, 16, 16), batch=128, placements=1 if asked or interpreting() else 8)
        if asked:
            sampling = replace(sampling, counts=Counts(1, 1, 1, 1), beside_leader=False, costly=True)
        elif interpreting():
            sampling = replace(sampling, counts=Counts(2, 2, 3, 5), beside_leader=False, costly=True, resolution=0.02)
        self.traits = Traits(
            # Builds disturb timing, since compilers on threads compete with the launches for Python's global lock.
            Building(cached=False, disturbs_timing=True, instant=interpreting()),
            Hosting(in_process=True),
            Checking(
                verifies=checked,
                validates=checked,
                partial_writes=request.checks.reference is None,
                launch_options=launch_options(request.kernel, space),
            ),
            sampling,
            Cutoff(None),
        )

    def space(self) -> Space:
        return self._space

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        return self

    def source_fingerprint(self) -> str:
        return self.request.source

    def fingerprint(self) -> str:
        return request_fingerprint(self.request)

    def devices(self) -> list[Device]:
        return [describe(self.request.device)]

    def launch(self, config: Config, workload: Workload) -> Any:
        given = self.request.configs(config)  # a grid or a hook may use what the binary does not
        values = [value for _, value in sorted(given.kwargs.items())]
        return [each if plain(each) is each else identity(each) for each in values], digest(code_of(given.pre_hook))

    def usage(self, built: Artifact, launch: Any, device: Device) -> Mapping[str, int]:
        return with_occupancy(built.usage, device, built.usage.get("threads", 0))

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        try:
            artifact, access = self._build(config)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return failure_of(error, Status.BUILD_FAILED)
        with self._lock:
            self.findings.access |= access
            if config not in self.findings.built:
                insort(self.findings.built, config, key=self._space.position)
        return artifact

    def _build(self, config: Config) -> tuple[Artifact, Access]:
        request = self.request
        if request.in_step and (request.hooked or interpreting()):  # a hook or a trace would be a launch out of step
            return Artifact(digest(config.key)), Access()
        if self.compilers:
            return self.compilers.load(config, self._read)
        if request.on_live_tensors:  # a trace would need copies
            return Artifact(digest(config.key)), read_access("", request.call.passed)
        with self._pace.turn():
            access, narrowing = self._trace(config)
        return Artifact(digest(config.key), narrowing=narrowing), access

    def _trace(self, config: Config) -> tuple[Access, float]:
        from truetune.capture.trace import trace_access

        request, call = self.request, self.request.call
        regions = call.copies(TorchMemory(request.device), may_stay=call.in_place())

        def launch(arguments: Arguments) -> None:
            hooked = replace(request.op, pre_hook=None).launch(config, call.named(arguments))
            hooked.wrap_functions(Redirection(call, regions, set()).wrap)
            hooked()

        return trace_access(request.kernel, call, regions, launch)

    def _read(self, compiled: Any) -> tuple[Artifact, Access]:
        return artifact_of(compiled), read_access(ir_of(compiled), self.request.call.passed)

    @contextmanager
    def open(self, device: Device, case: Case) -> Iterator[Runner]:
        if self._opened:  # the engine asks for a second runner only after a fatal failure
            raise DeviceLost
        request, pace = self.request, self._pace
        with ExitStack() as stack:
            memory, ours = stack.enter_context(
                instruments(request.device, exclusive=not pace.in_background, frugal=request.on_live_tensors)
            )
            pace.pause()
            parts = request, memory, self._timer(ours), self.findings
            runner: CallRunner = UncheckedRunner(*parts) if request.on_live_tensors else LiveRunner(*parts, pace)
            stack.enter_context(closing(runner))
            self._opened = True
            try:
                yield runner
            finally:
                self._opened = False

    def _timer(self, ours: Timer) -> Timer:
        request, pace = self.request, self._pace
        if request.in_step:  # the gate repeats a round that was disturbed, which one rank alone must not do
            ours = plain_timer(request.device)
        elif pace.in_background:
            ours = Paced(ours, pace)
        do_bench = request.do_bench or (same_on_every_rank(ours) if request.in_step else None)
        return UsersTimer(do_bench, ours, pace, request.in_step) if do_bench else ours
