"""A problem's own check of a function's outputs, which takes torch tensors where they lie."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from truetune.backends.function.calls import FunctionLauncher
from truetune.backends.function.given import Given
from truetune.cases.libraries import lend
from truetune.core.arguments import Origin
from truetune.core.memory import Region
from truetune.core.workload import Workload
from truetune.verify import findings
from truetune.verify.buffer import Buffer
from truetune.verify.comparison import Difference, JointComparison

_Pairs = Sequence[tuple[Buffer, Region, Region]]  # each an output, the values found, and those that they should have


class FinishedCall(NamedTuple):
    """A call that has ended. Its tensors are the checker's own, so they must be neither written nor kept."""

    workload: Workload
    arguments: Mapping[str, Any]  # as they were before it
    returned: Mapping[str, Any]  # by name
    expected: Mapping[str, Any]


class Judgement(NamedTuple):
    objection: str = ""  # empty if the outputs pass
    figures: Mapping[str, float] = {}


class Criterion(ABC):
    """Serves as the `compare` of a job whose kernel is a function."""

    @abstractmethod
    def __call__(self, call: FinishedCall) -> Judgement: ...


class CriterionOnDevice(JointComparison):
    """Gives a criterion the checker's memory as tensors."""

    def __init__(self, criterion: Criterion, launcher: FunctionLauncher) -> None:
        self._criterion, self._launcher = criterion, launcher
        self._figures: Mapping[str, float] = {}

    def take_figures(self) -> Mapping[str, float]:
        """Return the figures of the latest judgement, and forget them."""
        figures, self._figures = self._figures, {}
        return figures

    def __call__(self, buffers: Sequence[Buffer], pairs: _Pairs) -> Difference | None:
        if not all(any(want is right for right in buffer.expected) for buffer, _, want in pairs):
            return self._between_launches(pairs)
        found = {buffer: got for buffer, got, _ in pairs}
        outputs, timer = [each for each in buffers if each.spec.returned], self._launcher.timer
        timer.finish()
        returned = {each.name: self._tensor(each, found.get(each, each.expected[0])) for each in outputs}
        expected = {each.name: self._tensor(each, each.expected[0]) for each in outputs}
        call = FinishedCall(self._launcher.case.workload, self._arguments(buffers), returned, expected)
        objection, self._figures = self._criterion(call)
        timer.finish()
        return (pairs[0][0], objection) if objection and pairs else None

    def _between_launches(self, pairs: _Pairs) -> Difference | None:
        """Compare two launches by the usual tolerance, since a criterion can only say whether a launch is right."""
        tallies = self._launcher.memory.scan([buffer.error_probe(got, want) for buffer, got, want in pairs])
        for (buffer, got, want), tally in zip(pairs, tallies, strict=True):
            if tally.count:
                return buffer, findings.difference(buffer, tally, got, want)
        return None

    def _tensor(self, buffer: Buffer, values: Region) -> Any:
        return lend(values, buffer.layout, Origin("torch"), self._launcher.timer.gpu)

    def _arguments(self, buffers: Sequence[Buffer]) -> Mapping[str, Any]:
        regions = {}
        for buffer in buffers:
            if not buffer.spec.returned:
                first = regions[buffer.spec.name] = buffer.first_values if buffer.initial else buffer.place.region
                regions |= {view.name: first.part(view.start, view.layout.nbytes) for view in buffer.spec.views}
        return Given.on(regions, self._launcher.case, self._launcher.timer.gpu).arguments
