"""What must work after the README's install, on any Python and NumPy. `.ci/newest` also runs this on the newest.

Where a newer or another build differs, a stand-in for the difference lets the test fail on every version.
"""

import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest
from jobs import cli_json, statuses, written

import truetune as tt
from truetune.store.database import Database
from truetune.workers import programs

C_JOB = """
import numpy as np
import truetune as tt

x = np.linspace(1, 2, 64, dtype=np.float32)
source = "void twice(float *y, const float *x, int n) { for (int i = 0; i < n; i += STEP) y[i] = 2 * x[i]; }"
job = tt.Job(
    tt.CKernel(lambda: source, "twice"),
    tt.Space({"STEP": [1, 2]}, default={"STEP": 1}),
    arguments={"y": tt.Out(np.empty_like(x)), "x": x, "n": np.int32(len(x))},
    reference=lambda x: 2 * x,
)
"""
FUNCTION_JOB = """
import numpy as np
import truetune as tt

def scale(x, gain, kind, GAIN_ERROR):
    assert type(gain) is np.float32 and kind is np.float32
    return (x * (gain + GAIN_ERROR)).astype(kind)

job = tt.Job(
    tt.Function(scale),
    tt.Space({"GAIN_ERROR": [1, 0]}, default={"GAIN_ERROR": 1}),
    arguments={"x": np.linspace(1, 2, 64, dtype=np.float32), "gain": np.float32(2), "kind": np.float32},
    reference=lambda x, gain: x * gain,
)
"""
COMMAND_JOB = """
import truetune as tt

command = tt.Command(["sh", "-c", "echo took {SECONDS} s; test {SECONDS} != 1"], time=r"took (\\S+)")
job = tt.Job(command, tt.Space({"SECONDS": [4, 2, 1]}, default={"SECONDS": 4}))
"""


@pytest.mark.parametrize(
    ("job", "verdict", "best", "trials"),
    [
        (C_JOB, "keep_default", {"STEP": 1}, ["ok", "unwritten"]),
        (FUNCTION_JOB, "default_failed", {"GAIN_ERROR": 0}, ["wrong", "ok"]),
        (COMMAND_JOB, "faster", {"SECONDS": 2}, ["ok", "ok", "crashed"]),
    ],
    ids=["a C kernel", "a function", "a command"],
)
def test_a_job_is_tuned_and_its_rerun_measures_nothing(tmp_path, job, verdict, best, trials):
    written(tmp_path / "job.py", job)

    first, again = (cli_json("tune", "job.py", cwd=tmp_path) for _ in range(2))

    for result in first, again:
        assert [trial["status"] for trial in result["trials"]] == trials, result["trials"]
        assert (result["verdict"], result["best"]) == (verdict, best)
    assert (first["measured"], again["measured"], again["reused"]) == (len(trials), 0, len(trials))


def test_a_scalar_that_offers_dlpack_and_its_class_are_no_arrays():
    class Gain(np.float32):
        """From NumPy 2.6 on, every scalar has this method."""

        def __dlpack__(self, **options):
            return np.array(self).__dlpack__(**options)

    def scale(x, gain, kind):
        assert np.isscalar(gain) and issubclass(kind, np.float32)
        return x * gain

    arguments = {"x": np.linspace(1, 2, 8), "gain": Gain(2), "kind": Gain}
    job = tt.Job(tt.Function(scale), arguments=arguments, reference=scale)

    assert [(trial.status, trial.detail) for trial in tt.tune(job).trials] == [("ok", "")]


WITHOUT_SESSIONS = """
import os, runpy

def spawn(*arguments, setsid=False, real=os.posix_spawnp, **options):
    if setsid:
        raise NotImplementedError("posix_spawnp: setsid unavailable on this platform")
    return real(*arguments, **options)

os.posix_spawnp = spawn
runpy.run_path({supervisor!r}, run_name="__main__")
"""


def test_a_program_leads_its_own_group_on_a_python_that_cannot_spawn_a_session(tmp_path, monkeypatch):
    supervisor = written(tmp_path / "supervisor.py", WITHOUT_SESSIONS.format(supervisor=programs._SUPERVISOR))
    monkeypatch.setattr(programs, "_SUPERVISOR", str(supervisor))

    ending = programs.run_program([sys.executable, "-S", "-c", "import os; print(os.getpgrp() == os.getpid())"])

    assert (ending.failure, ending.stdout) == (None, b"True\n")


def test_the_store_opens_where_sqlite_takes_its_options_only_by_name(tmp_path, monkeypatch):
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda database, /, **options: connect(database, **options))  # Python 3.15

    with closing(Database(tmp_path / "t.db", read_only=False)) as database, database.transaction() as connection:
        assert connection.execute("PRAGMA busy_timeout").fetchone() == (60_000,)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="before Python 3.14, `def` itself evaluates annotations")
def test_an_annotation_may_name_what_only_a_type_checker_imports():
    def arguments() -> dict[str, NotImported]:  # noqa: F821
        return {"x": np.linspace(1, 2, 8)}

    def reference(x: NotImported) -> NotImported:  # noqa: F821
        return 2 * x

    @dataclass
    class Start:
        value: NotImported  # noqa: F821

    def scale(x: NotImported, GAIN: int, *, start: float = 0.0) -> NotImported:  # noqa: F821
        return x + scale(x, GAIN - 1) if GAIN else Start(start).value

    def compare(actual: NotImported, expected: NotImported) -> bool:  # noqa: F821
        return np.allclose(actual, expected)

    def rule(GAIN: NotImported) -> bool:  # noqa: F821
        return GAIN < 4

    space = tt.Space({"GAIN": [2, 3, 4]}, where=rule, default={"GAIN": 2})
    job = tt.Job(tt.Function(scale), space, arguments=arguments, reference=reference, compare=compare)

    result = tt.tune(job, strategy="model")

    assert statuses(result, "GAIN") == {2: "ok", 3: "wrong"}


def test_nothing_that_truetune_calls_in_the_demo_is_deprecated():
    """So a removal is seen a release before it breaks the install."""
    code = """if True:
        import warnings
        warnings.filterwarnings("error", category=DeprecationWarning, module="truetune")
        import truetune as tt, truetune.cli, truetune.demo
        print(tt.tune(truetune.demo.c_job(), budget=1).verified)
    """

    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert done.stdout == "reference\n", done.stderr
