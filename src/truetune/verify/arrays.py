"""The arrays that candidates run on: making them ready for a launch, and finding its stray writes."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import numpy as np

from truetune.core.arguments import Role
from truetune.core.backend import Overwritten
from truetune.core.memory import LARGE, Change, Memory, Region
from truetune.core.notices import Kind, Notice
from truetune.core.trial import CandidateError
from truetune.verify import findings
from truetune.verify.buffer import POISON, Buffer
from truetune.verify.changes import Input, inputs_among
from truetune.verify.chunks import Chunks, are_few
from truetune.verify.pool import Pool
from truetune.verify.spec import Spec

_SPARE_SHARE = 0.5  # of the free memory, that one check's copies may take. The op itself may need the rest
_MOST_GROWTHS = 8  # times that a case's pools may grow. After that, launches evidently write new chunks each time


class Moved(Exception):
    """An array has taken a new place, so the ops must be made again, and the check repeated."""


class Grown(Exception):
    """More of a pool is compared from now on, so the check starts again."""


@contextmanager
def afterwards_unless_fatal(action: Callable[[], None]) -> Iterator[None]:
    """Act when the block ends, unless it leaves the process unable to use the device."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, CandidateError) and error.fatal):
            action()
        raise
    action()


class Arrays:
    """A case's arrays on a device. A large array that is used where the user made it is put back after each launch."""

    def __init__(
        self, memory: Memory, specs: Sequence[Spec], original: "Arrays | None", changes: Mapping[str, Change]
    ) -> None:
        """`original` has the arrays of the case that this one is derived from, by `changes` to its inputs."""
        self._memory, self._original = memory, original
        originals = original.buffers if original else {}
        self.buffers: dict[str, Buffer] = {
            spec.name: Buffer(memory, spec, index, originals.get(spec.name), changes.get(spec.name))
            for index, spec in enumerate(specs)
        }
        self.outputs = [buffer for buffer in self.buffers.values() if buffer.role.is_output]
        self.passed = [buffer for buffer in self.buffers.values() if not buffer.spec.returned]  # to the kernel
        self._read_only = [buffer for buffer in self.buffers.values() if buffer.role is Role.IN]
        self._changing = [buffer for buffer in self.buffers.values() if buffer.role is not Role.IN]
        self._growths = 0
        self._trusted: list[str] = []  # the outputs that launches may write anywhere, since they are being adopted
        self.poison = POISON[0]  # the present pass's byte, for memory that an op allocates itself
        self.settle: Callable[[], object] = lambda: None  # runs once the outputs of a launch are no longer needed
        self.notices: list[Notice] = []

    @functools.cached_property
    def _inputs(self) -> list[Input]:
        return inputs_among(list(self.buffers.values()))

    def changeable_inputs(self) -> list[Input]:
        """Return the inputs that a derived case can give other values."""
        copied = self.copiable([each.buffer for each in self._inputs if not each.buffer.backup])
        return [each for each in self._inputs if each.buffer.backup or each.buffer in copied]

    def copiable(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        """Return the buffers that there is room to copy, and name the others in a notice."""
        fitting = self._fitting(buffers)
        self.notices += [Notice(Kind.NO_ROOM_FOR_COPY, name=each.name) for each in buffers if each not in fitting]
        return fitting

    def _fitting(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        if all(each.spec.size < LARGE for each in buffers):
            return list(buffers)
        room, fitting = _SPARE_SHARE * self._memory.room(), []
        for buffer in sorted(buffers, key=lambda each: each.spec.size):
            room -= buffer.spec.size
            if buffer.spec.size < LARGE or (room >= 0 and not buffer.is_fixed):
                fitting.append(buffer)
        return fitting

    def has_room(self, size: int) -> bool:
        return size < LARGE or size <= _SPARE_SHARE * self._memory.room()

    @contextmanager
    def backed_up(self, buffers: Sequence[Buffer]) -> Iterator[None]:
        """Inside the block, each pool among these buffers has a copy to be restored from, if one fits."""
        with ExitStack() as stack:
            for buffer in self._fitting([each for each in buffers if each.pool and not each.pool.source]):
                stack.enter_context(buffer.backed_up())
            yield

    def arrays(self, moved: Mapping[str, Region] = {}) -> dict[str, Region]:
        """Return the memory of each argument: in its place, or in the `moved` copy of it."""
        regions = {each.spec.name: each.place.region for each in self.passed} | dict(moved)
        return regions | {
            view.name: regions[buffer.spec.name].part(view.start, view.layout.nbytes)
            for buffer in self.passed
            for view in buffer.spec.views
        }

    def receive(self, returned: Mapping[str, Region]) -> None:
        """Take the outputs that the latest launch made itself. They are judged where they lie."""
        for name, region in returned.items():
            self.buffers[name].place.region = region

    def collect(self) -> None:
        """End a series of launches: take what they wrote to each pool, and put the pool's first values back."""
        for buffer in self.passed:
            buffer.collect()

    def changed_among(self, names: Sequence[str]) -> list[str]:
        """Return the inputs that no longer hold their first values."""
        self.collect()
        buffers = [self.buffers[name] for name in names]
        tallies = self._memory.scan([each.change_probe() for each in buffers])
        return [
            name
            for name, buffer, tally in zip(names, buffers, tallies, strict=True)
            if tally.count or (buffer.pool and len(buffer.pool.strays()))
        ]

    def restore(self) -> None:
        """Put back what a launch changes and the next one could read."""
        for buffer in self._changing:
            buffer.restore()

    def repair(self, trusted: Collection[str] = ()) -> None:
        """Undo whatever a launch may have written. It was entitled to write all of the `trusted` arrays.

        Raises `Overwritten` if that cannot be done.
        """
        self._repair(self.passed, trusted)

    def _repair(self, buffers: Sequence[Buffer], trusted: Collection[str] = ()) -> None:
        lost = {each: strays for each in buffers if (strays := each.repair()) is not None}
        if not lost:
            return
        wrong = [
            each
            for each, strays in lost.items()
            if each.is_fixed or not (each.spec.name in trusted or are_few(strays, each.spec.size))
        ]
        blamed = wrong[0] if wrong else next(iter(lost))
        to_keep = {} if wrong else {each.spec.name: strays for each, strays in lost.items()}
        raise Overwritten(findings.strayed(blamed, lost[blamed]), to_keep)

    def _prepare(self, pass_: int) -> None:
        self.settle()
        (self._original or self).poison = POISON[pass_]
        for buffer in self.buffers.values():
            buffer.prepare(pass_)

    def _run(self, launch: Callable[[], float], pass_: int) -> float:
        """Launch once on prepared arrays, and return the seconds. Raise `CandidateError` for a stray write."""
        self._prepare(pass_)
        seconds = launch()
        self.collect()
        guarded = [buffer for buffer in self.passed if buffer.place.guards]
        probes = [probe for buffer in guarded for probe in buffer.guard_probes(pass_)]
        tallies = self._memory.scan(probes + [buffer.change_probe() for buffer in self._read_only])
        for index, tally in enumerate(tallies[: len(probes)]):  # two for each buffer: before it, and after it
            if tally.count:
                raise CandidateError(findings.out_of_bounds(guarded[index // 2], bool(index % 2), tally))
        for buffer, tally in zip(self._read_only, tallies[len(probes) :], strict=True):
            if tally.count:
                raise CandidateError(findings.modified_input(buffer, tally))
        for buffer in self.passed:
            # Digests read all of a large array, so an input gets them only in the first pass.
            if buffer.pool and (pass_ == 0 or buffer.role is not Role.IN):
                strays = buffer.pool.strays()
                if len(strays):
                    self._follow_strays(buffer, buffer.pool, strays)
        return seconds

    def _follow_strays(self, buffer: Buffer, pool: Pool, strays: Chunks) -> NoReturn:
        """Fail a launch that changed chunks of a pool which are not compared, or compare those from now on."""
        is_few = are_few(np.union1d(pool.written.chunks, strays), buffer.spec.size) and self._growths < _MOST_GROWTHS
        if buffer.role is Role.IN or (self._original and not is_few):
            raise CandidateError(findings.strayed(buffer, strays))
        if not pool.source:
            self.repair(self._trusted)
        if is_few:
            self._growths += 1
        self.settle()
        buffer.grow(strays, may_stay_a_pool=is_few)
        self.repair(self._trusted)
        raise Grown if is_few else Moved
