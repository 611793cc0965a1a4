"""A kernel's `setup`: untimed arguments that depend on the config, such as workspaces and repacked weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from truetune.cases.arrays import LIBRARIES
from truetune.cases.conversion import kernel_argument
from truetune.cases.job import Job
from truetune.cases.libraries import lend, lend_once_written
from truetune.cases.storage import filled, located, on_host
from truetune.core.arguments import Array, Case, Role, Scalar
from truetune.core.backend import Runnable
from truetune.core.calls import call, names_taken
from truetune.core.config import Config
from truetune.core.errors import InputError, kind_of
from truetune.core.faults import stop_if_raised
from truetune.core.memory import LARGE, Memory, Region
from truetune.core.op import Op
from truetune.core.timer import Timer
from truetune.core.trial import CandidateError, Failure, Status
from truetune.keys.reach import Reach
from truetune.measure.runner import DeviceRunner, Launcher
from truetune.verify.chunks import copy_of, in_memory
from truetune.workers.packed import Packed


class Setup:
    """The user's `setup` function.

    With `adds`, it may return names that the job's arguments lack. Otherwise it can only replace arguments, since the
    kernel takes them in the job's order.
    """

    def __init__(self, function: Callable[..., Any], job: Job, case: Case, adds: bool) -> None:
        known = [*job.space.parameters, *case.workload.values, *(each.name for each in case.arguments)]
        self.names = names_taken(function, known, "setup")
        self._packed, self._adds = Packed(function, [function]), adds
        self.fingerprint = Reach(function).fingerprint

    def made(
        self, config: Config, case: Case, read: Callable[[Array], Any], gpu: int | None = None
    ) -> dict[str, Array | Scalar]:
        """Call `setup`, and return its arguments. `read` gives an array's host bytes, or its region on the `gpu`."""
        values = {**case.workload.values, **config}
        lent = []  # keeps alive the memory under the arrays that `setup` is given
        for each in (each for each in case.arguments if each.name in self.names):
            if isinstance(each, Scalar):
                values[each.name] = each.value
            elif isinstance(data := read(each), Region):
                lent.append(data if data.size >= LARGE else filled(data.size, data, gpu))
                values[each.name] = lend_once_written(located(lent[-1])[1], each.layout, each.origin, gpu)
            else:
                lent.append(filled(each.layout.nbytes, data, None))
                origin = each.origin._replace(library="torch" if each.origin.library == "torch" else "numpy")
                values[each.name] = lend(located(lent[-1])[1], each.layout, origin, None)
        try:
            made = call(self._packed.value, values, "setup")
        except InputError as error:
            stop_if_raised(error, "setup")
            raise CandidateError(Failure(Status.LAUNCH_FAILED, str(error))) from None
        if not isinstance(made, Mapping):
            raise InputError(f"setup must return a dictionary of arguments by name, not {kind_of(made)}.")
        return {name: self._argument(name, value, case, gpu) for name, value in made.items()}

    def made_of_zeros(self, config: Config, case: Case, gpu: int) -> dict[str, Array | Scalar]:
        """Call `setup` on zeros, to learn the types that it makes. Try the host first, since opening a GPU is slow."""
        try:
            return self.made(config, case, lambda each: 0)
        except CandidateError:
            if not any(map(_is_lent_on_gpu, case.arrays)):
                raise
        return self.made(config, case, lambda e: filled(e.layout.nbytes, 0, gpu) if _is_lent_on_gpu(e) else 0, gpu)

    def _argument(self, name: str, value: Any, case: Case, gpu: int | None) -> Array | Scalar:
        given = next((each for each in case.arguments if each.name == name), None)
        if given is None and not self._adds:
            raise InputError(f"setup gives {name}. Keep its place in the job's arguments, with None or 0.")
        made = kernel_argument(name, value, gpu)
        if {each.parameter.role for each in (made, given) if each} & {Role.OUT, Role.IN_OUT, Role.CONSTANT}:
            raise InputError(f"setup cannot give the output or constant {name}. Mark a workspace as tt.Scratch.")
        return made

    def runner(self, memory: Memory, timer: Timer, launcher: Callable[[Case], Launcher], case: Case) -> DeviceRunner:
        """Return a runner that calls `setup`. `launcher` makes the backend's launcher for a case with its arguments."""
        return DeviceRunner.for_case(memory, timer, _SetupLauncher(self, launcher, case, memory), case)


def _is_lent_on_gpu(array: Array) -> bool:
    return array.origin.on_gpu and array.origin.library in LIBRARIES and array.layout.nbytes > 0


def with_arguments(case: Case, made: Mapping[str, Array | Scalar]) -> Case:
    """Return a case in which the `made` arguments replace those of the same name, or follow the others."""
    arguments = {each.name: each for each in case.arguments} | dict(made)
    return replace(case, arguments=tuple(arguments.values()))


class _SetupLauncher(Launcher):
    def __init__(self, setup: Setup, launcher: Callable[[Case], Launcher], case: Case, memory: Memory) -> None:
        self.setup, self.launcher, self.case, self.memory = setup, launcher, case, memory
        self._plain = launcher(case)
        self.alignment = self._plain.alignment
        self.gpu: int | None = getattr(memory, "gpu_index", None)

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> "_SetupOp":
        return _SetupOp(self, runnable, arrays)

    def errors(self) -> AbstractContextManager[None]:
        return self._plain.errors()

    def reload(self) -> None:
        self._plain.reload()


class _SetupOp(Op):
    """Calls `setup` again for each series of launches, since its arrays depend on the inputs, which checks change."""

    def __init__(self, owner: _SetupLauncher, runnable: Runnable, arrays: Mapping[str, Region]) -> None:
        self._owner, self._runnable, self._arrays = owner, runnable, arrays
        self._workspaces: list[tuple[Region, Region]] = []  # each with its first values

    @contextmanager
    def set_up(self) -> Iterator[None]:
        owner, memory, arrays = self._owner, self._owner.memory, dict(self._arrays)
        made = owner.setup.made(self._runnable.config, owner.case, self._read, owner.gpu)
        for each in made.values():
            if isinstance(each, Array) and each.data is not None:
                region = memory.over(each.data)
                is_usable = region and each.role is Role.IN and not region.address % owner.alignment
                arrays[each.name] = region if region and is_usable else copy_of(memory, each.data)
                if each.role is Role.SCRATCH:
                    self._workspaces.append((arrays[each.name], in_memory(memory, each.data)))
        self._step = owner.launcher(with_arguments(owner.case, made)).op(self._runnable, arrays)
        try:
            yield
        finally:
            del self._step
            self._workspaces.clear()

    def _read(self, array: Array) -> Any:
        if array.role is Role.CONSTANT:
            assert array.data is not None
            return on_host(array.data)
        region = self._arrays[array.name]
        return region if self._owner.gpu is not None and _is_lent_on_gpu(array) else self._owner.memory.download(region)

    def prepare(self) -> None:
        for workspace, first_values in self._workspaces:
            self._owner.memory.copy(workspace, first_values)

    def __call__(self) -> None:
        self._step()
