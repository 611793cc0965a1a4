"""Tuning launches that were captured in a program. The program's own setting is the only reference."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from typing import Any

from truetune.backends.triton.backend import TritonBackend
from truetune.backends.triton.op import HookedLaunch, TritonOp
from truetune.capture.saved import DESCRIPTION, SavedLaunch
from truetune.capture.tiles import grid_for
from truetune.core.arguments import Case, Scalar
from truetune.core.backend import Artifact, Device, Passed, Runnable, Runner
from truetune.core.config import Config
from truetune.core.trial import Failure, Status
from truetune.core.workload import Workload
from truetune.measure.runner import DeviceRunner

_UNFOUNDED = "the program's own setting fails its check here, so nothing shows what is right."


def launch_of(case: Case) -> SavedLaunch:
    launch: SavedLaunch = next(each.value for each in case.arguments if isinstance(each, Scalar))
    return launch


class CapturedOp(TritonOp):
    def launch(self, config: Config, values: Mapping[str, Any]) -> HookedLaunch:
        from truetune.capture.saving import arguments_of

        saved: SavedLaunch = values[DESCRIPTION]
        grid = grid_for(config, saved.tiles, saved.numbers, saved.grid)
        return super().launch(config, arguments_of(saved, values) | {"grid": grid})


class CapturedBackend(TritonBackend):
    kind = "CapturedBackend"

    def __init__(self, op: CapturedOp, source: str, cases: Sequence[Case], own: Config) -> None:
        super().__init__(op, source, cases)
        self._own = own

    def launch(self, config: Config, workload: Workload) -> tuple[int, ...]:
        saved = launch_of(self._shapes[workload])
        return grid_for(config, saved.tiles, saved.numbers, saved.grid)

    def screen(self, config: Config, workload: Workload, device: Device, built: Artifact | None) -> Failure | None:
        if reason := launch_of(self._shapes[workload]).why_unprovable(config):
            return Failure(Status.SCREENED, reason)
        return super().screen(config, workload, device, built)

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        built = super().build(config, workload, device)
        traced = launch_of(self._shapes[workload]).narrowing
        return replace(built, narrowing=traced) if traced and isinstance(built, Artifact) else built

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]:
        from truetune.backends.triton.opening import open_runner

        runner = open_runner(device, self._op, case, None, _OwnSettingRunner)
        assert isinstance(runner, _OwnSettingRunner)
        runner.own = self._own
        return closing(runner)


class _OwnSettingRunner(DeviceRunner):
    """Accepts only the program's own setting as the baseline. The program relies on what it writes and leaves alone."""

    own: Config

    def check(self, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        if self.own not in (runnable.config, runnable.baseline):
            return Failure(Status.SCREENED, _UNFOUNDED)
        outcome = super().check(runnable, limit_s, adopt)
        if isinstance(outcome, Failure) and outcome.covers_more:
            detail = "it writes elements that the program's own setting leaves as they were."
            return replace(outcome, status=Status.WRONG, detail=detail, covers_more=False)
        return outcome
