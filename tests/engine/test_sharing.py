"""The warning that another process uses the GPU is not given for our own workers."""

from contextlib import contextmanager

import pytest
from jobs import KERNELS, doubling_job

import truetune as tt
from truetune.backends.c.backend import CBackend
from truetune.core.notices import Kind, Notice
from truetune.engine.session.builds import Builds


def kernel_that_sees_others(during):
    class Backend(CBackend):
        @contextmanager
        def open(self, device, case):
            with super().open(device, case) as runner:
                act = getattr(runner, during)
                setattr(
                    runner, during, lambda *given: (runner.checker.notices.append(Notice(Kind.SHARED)), act(*given))[1]
                )
                yield runner

    class Kernel(tt.CKernel):
        def backend(self, job, cases):
            return Backend(self, job, cases)

    return Kernel(KERNELS / "wait.c", "twice", flags=["-DMICROS=1"])


@pytest.mark.parametrize(
    ("during", "building", "warns"), [("time", False, True), ("time", True, False), ("check_extra", False, False)]
)
def test_only_others_seen_while_nothing_of_ours_runs_are_reported(monkeypatch, during, building, warns):
    monkeypatch.setattr(Builds, "use_the_device", building)

    result = tt.tune(doubling_job(kernel_that_sees_others(during), {"V": [0]}))

    assert (Kind.SHARED.value in result.warnings) == warns
