"""The store answers what it can, and never what has changed."""

import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from jobs import KERNELS, cli, cli_json, command, doubling, doubling_job, job_file, statuses, waiting_job, written
from processes import wait_until
from scripted import ScriptedKernel

import truetune as tt
from truetune.backends.c import backend as c_backend
from truetune.backends.replay import Replay
from truetune.core.backend import Artifact, Device
from truetune.core.config import Config
from truetune.engine.explore.reuse import find_stored
from truetune.engine.session.options import Options
from truetune.engine.session.prepare import prepare
from truetune.stats.score import scored_trials
from truetune.store import Store
from truetune.toolchain.cache import BuildCache
from truetune.workers.local import LocalCluster


def test_an_unchanged_rerun_measures_nothing_and_a_new_value_only_itself(tmp_path):
    first, again, grown, shrunk = (
        tt.tune(waiting_job(micros), db=tmp_path / "t.db")
        for micros in ([400, 200], [400, 200], [400, 200, 100], [400, 200])
    )

    assert [(run.measured, run.reused) for run in (first, again, grown, shrunk)] == [(2, 0), (0, 2), (1, 2), (0, 2)]
    assert (again.speedup, again.trials) == (first.speedup, first.trials)
    assert (grown.best, shrunk.best) == ({"MICROS": 100}, {"MICROS": 200})
    assert [path.name for path in tmp_path.iterdir()] == ["t.db"]


def test_a_space_that_a_rule_widens_from_outside_its_code_is_searched_again(tmp_path, monkeypatch):
    def tune(least):
        monkeypatch.setenv("LEAST", least)
        space = tt.Space({"MICROS": [400, 200, 100]}, where=lambda MICROS: int(os.environ["LEAST"]) <= MICROS)
        return tt.tune(doubling_job(ScriptedKernel(KERNELS / "wait.c", "twice"), space), db=tmp_path / "t.db")

    runs = [tune(least) for least in ("200", "200", "100")]

    assert [(run.best["MICROS"], run.measured) for run in runs] == [(200, 2), (200, 0), (100, 1)]


def test_a_stand_in_baseline_that_leaves_the_space_is_never_picked(tmp_path):
    kernel = ScriptedKernel(KERNELS / "wait.c", "twice")
    tt.tune(doubling_job(kernel, tt.Space({"MICROS": [100, 200, 400]})), db=tmp_path / "t.db")

    result = tt.tune(doubling_job(kernel, tt.Space({"MICROS": [200, 400]})), db=tmp_path / "t.db")

    assert result.best == {"MICROS": 200}


@pytest.mark.parametrize("sizes", [[1024], [8, 1024]], ids=["failed", "lost a workload"])
def test_a_default_that_timed_out_is_the_baseline_once_it_has_time(tmp_path, sizes):
    slow_once = ["-include", "unistd.h", "-DEXTRA=static int warm; if (MICROS == 900 && n > 8 && !warm++) usleep(3e5)"]
    job = waiting_job([900, 100], flags=slow_once, workloads={"n": sizes})

    hasty, patient = (tt.tune(job, db=tmp_path / "t.db", trial_timeout=seconds) for seconds in (0.2, 20))

    assert "n=1024" not in hasty.default_times
    assert "n=1024" in patient.default_times
    assert statuses(patient, "MICROS") == {900: "ok", 100: "ok"}


@pytest.mark.parametrize("budget", [1, 2])
def test_a_budget_too_small_for_agreement_does_not_settle_who_is_right(tmp_path, budget):
    kernel = tt.CKernel(KERNELS / "wait.c", "twice", flags=["-DEXTRA=y[0] += MICROS == 1"])
    job = doubling_job(kernel, tt.Space({"MICROS": [1, 2, 3]}), reference=None)
    assert tt.tune(job, db=tmp_path / "t.db", budget=budget).verified == "none"

    result = tt.tune(job, db=tmp_path / "t.db")

    assert (statuses(result, "MICROS"), result.verified) == ({1: "wrong", 2: "ok", 3: "ok"}, "agreement")


def test_a_job_of_which_nothing_compiled_is_built_again(tmp_path):
    installed = tmp_path / "installed"
    compiler = written(
        tmp_path / "cc", f'#!/bin/sh\ncase "$*" in *MICROS*) test -e "{installed}" || exit 1; esac\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    job = doubling_job(tt.CKernel(KERNELS / "wait.c", "twice", compiler=str(compiler)), {"MICROS": [1]})
    assert tt.tune(job, db=tmp_path / "t.db").best is None
    installed.touch()

    assert tt.tune(job, db=tmp_path / "t.db").best == {"MICROS": 1}


class Project:
    def __init__(self, folder):
        self.folder, self.options, self.flags = folder, {}, ["-Ilib", "-DCHOSEN=<computed.h>"]
        text = '#include "near.h"\n#if MICROS > 1\n#include <far.h>\n#endif\n#include CHOSEN\n'
        written(folder / "k.c", text + (KERNELS / "wait.c").read_text())
        for header in ("near.h", "lib/far.h", "lib/computed.h"):
            written(folder / header, "// empty\n")
        written(folder / "cc", '#!/bin/sh\nexec cc "$@"\n').chmod(0o755)

    def append(self, name):
        with open(self.folder / name, "a") as file:
            file.write("\n#\n")

    def job(self):
        flags = [flag.replace("-Ilib", f"-I{self.folder}/lib") for flag in self.flags]
        kernel = tt.CKernel(self.folder / "k.c", "twice", flags=flags, compiler=str(self.folder / "cc"))
        return doubling_job(kernel, {"MICROS": [1]}, **self.options)

    def tune(self):
        return tt.tune(self.job(), db=self.folder / "t.db")


def other_inputs():
    return doubling() | {"x": np.ones(1024, np.float32).cumsum()}


CPU = c_backend.this_cpu()
CHANGES = {
    "source": lambda project, patch: project.append("k.c"),
    "header": lambda project, patch: project.append("near.h"),
    "conditional header": lambda project, patch: project.append("lib/far.h"),
    "computed header": lambda project, patch: project.append("lib/computed.h"),
    "compiler": lambda project, patch: project.append("cc"),
    "flags": lambda project, patch: project.flags.append("-O1"),
    "device": lambda project, patch: patch.setattr(c_backend, "this_cpu", lambda: Device("another")),
    "driver": lambda project, patch: patch.setattr(c_backend, "this_cpu", lambda: Device(CPU.name, driver="newer")),
    "inputs": lambda project, patch: project.options.update(arguments=other_inputs),
    "reference": lambda project, patch: project.options.update(reference=lambda x: {"y": 3 * x}),
    "tolerance": lambda project, patch: project.options.update(tolerance=0.1),
    "compare": lambda project, patch: project.options.update(compare=np.array_equal),
    "cache": lambda project, patch: project.options.update(cache="hot"),
}


@pytest.fixture(scope="module")
def tuned_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    assert project.tune().best
    return project.folder


@pytest.mark.parametrize("change", ["nothing", *CHANGES])
def test_a_change_that_matters_is_never_answered_from_old_trials(tuned_project, tmp_path, monkeypatch, change):
    project = Project(tmp_path)
    shutil.copy(tuned_project / "t.db", tmp_path)
    CHANGES.get(change, lambda *_: None)(project, monkeypatch)

    with Store(tmp_path / "t.db", read_only=True) as store:
        found = find_stored(prepare(project.job(), Options(), LocalCluster())[0], store)

    assert (found is not None) == (change == "nothing")
    if change in ("nothing", "source"):  # one of each outcome shows that a tuning goes by that look-up
        assert project.tune().reused == (change == "nothing")


def test_only_an_openmp_kernel_is_another_job_with_other_threads(monkeypatch):
    def keys(flags):
        for threads in "12":
            monkeypatch.setenv("OMP_NUM_THREADS", threads)
            yield prepare(waiting_job([1, 2], flags=flags), Options(), LocalCluster())[0].key

    assert (len(set(keys(["-fopenmp"]))), len(set(keys([])))) == (2, 1)
    assert len(set(keys(lambda MICROS: ["-fopenmp"] if MICROS == 2 else []))) == 2


def test_a_store_of_the_first_format_is_still_read_and_written(tmp_path):
    db = shutil.copy(Path(__file__).parents[1] / "data" / "format-1.db", tmp_path)
    assert tt.tune(tt.Job(Replay("new", "d", {Config(P=1): 1.0})), db=db).best == {"P": 1}

    with Store(db, read_only=True) as store:
        (record,) = [job.record() for job in store.jobs("twice")]

    assert [trial.status for trial in record.trials] == ["ok", "ok", "wrong"]
    assert (record.pick.verdict, record.pick.best) == ("faster", {"MICROS": 100})
    assert scored_trials(record)[1].score > 2


def stored_trials(db):
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{db}?mode=ro", uri=True)) as sql:
        return sql.execute("SELECT count(*) FROM trials").fetchone()[0]
    return 0


def processes_marked(mark):
    found = []
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [environment.parent.name] * (f"MARK={mark}".encode() in environment.read_bytes())
    return found


def test_the_baselines_trial_is_stored_only_with_the_baseline(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("truetune.store.StoredJob.set_baseline", interrupt)

    with pytest.raises(KeyboardInterrupt):
        tt.tune(waiting_job([1, 2]), db=tmp_path / "t.db")

    assert stored_trials(tmp_path / "t.db") == 0


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_loses_no_trial_and_leaves_nothing_behind(tmp_path, how, status):
    gate = written(tmp_path / "hold", "")
    hold = f'-DEXTRA=while (MICROS == 12 && !access("{gate}", 0)) {{}}'
    job = job_file(tmp_path, f"job = waiting_job(list(range(1, 13)), flags=['-include', 'unistd.h', {hold!r}])")
    (temporary := tmp_path / "tmp").mkdir()
    environment = os.environ | {"MARK": str(tmp_path), "TMPDIR": str(temporary)}
    run = subprocess.Popen(command("tune", job, "--jobs", 1), cwd=tmp_path, env=environment, stderr=subprocess.PIPE)
    wait_until(lambda: stored_trials(tmp_path / "truetune.db"), limit_s=60)

    run.send_signal(how)

    assert b"Traceback" not in run.communicate()[1]
    assert run.returncode == status
    wait_until(lambda: not processes_marked(tmp_path) and not any(temporary.iterdir()), limit_s=60)
    finished = stored_trials(tmp_path / "truetune.db")
    gate.unlink()
    resumed = cli_json("tune", job, cwd=tmp_path)
    assert (resumed["reused"], resumed["measured"]) == (finished, 12 - finished)


@pytest.mark.parametrize(("machine", "status"), [("machine_state", "ok"), ("lambda: str(os.getpid())", "crashed")])
@pytest.mark.long
def test_a_config_is_given_up_if_the_machine_keeps_going_down_but_not_if_the_run_is_killed(tmp_path, machine, status):
    gate = written(tmp_path / "fatal", "")
    fatal = f'-DEXTRA=if (MICROS == 2 && !access("{gate}", 0)) kill(atoi(getenv("TUNER")), 9)'
    body = f"""
        import os
        from truetune.engine import run
        from truetune.engine.session.machine import machine_state
        run.machine_state = {machine}
        os.environ["TUNER"] = str(os.getpid())
        headers = ["-include", "unistd.h", "-include", "signal.h", "-include", "stdlib.h"]
        job = waiting_job([1, 2], flags=[*headers, {fatal!r}])
    """
    job = job_file(tmp_path, body)

    deaths = [cli("tune", job, cwd=tmp_path).returncode for _ in range(2)]
    gate.unlink()
    last = cli_json("tune", job, cwd=tmp_path)

    assert deaths == [-9, -9]
    assert [trial["status"] for trial in last["trials"]] == ["ok", status]


def test_a_config_that_keeps_ending_the_callers_own_process_is_given_up(tmp_path):
    body = """
        import os
        from truetune.backends.replay import Replay
        from truetune.core.config import Config
        from truetune.engine.session.remote import DeviceState

        def check(self, workload, variant, *more, real=DeviceState.check):
            return os.kill(os.getpid(), 9) if variant.config["P"] == 2 else real(self, workload, variant, *more)

        DeviceState.check = check
        job = tt.Job(Replay("k", "d", {Config(P=1): 1.0, Config(P=2): 0.5}))
    """
    job = job_file(tmp_path, body)

    deaths = [cli("tune", job, cwd=tmp_path).returncode for _ in range(2)]
    last = cli_json("tune", job, cwd=tmp_path)

    assert deaths == [-9, -9]
    assert {trial["config"]["P"]: trial["status"] for trial in last["trials"]} == {1: "ok", 2: "crashed"}


def test_builds_are_cached_by_content_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETUNE_CACHE_DIR", str(tmp_path))
    cold, warm = tt.tune(waiting_job([1, 2])), tt.tune(waiting_job([1, 2]))
    for entry in tmp_path.glob("builds/*/*"):
        entry.write_bytes(entry.read_bytes()[:-100])

    damaged = tt.tune(waiting_job([1, 2]))

    assert cold.seconds["build"] > warm.seconds["build"] == 0 < damaged.seconds["build"]
    assert set(statuses(damaged, "MICROS").values()) == {"ok"}


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETUNE_CACHE_DIR", str(written(tmp_path / "a-file", "")))

    assert tt.tune(waiting_job([300, 100])).best == {"MICROS": 100}


def test_the_build_cache_gives_back_all_that_a_build_said(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETUNE_CACHE_DIR", str(tmp_path))
    built = Artifact("digest", b"code", {"registers": 32}, {"entry": "k"}, rounding=1e-3, narrowing=1e-2, drift=0.5)

    BuildCache().put("abc", built)

    assert BuildCache().get("abc") == built


def test_the_build_cache_keeps_to_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETUNE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRUETUNE_CACHE_MB", "1")
    cache, keys = BuildCache(), [f"{index % 16:x}{index}" for index in range(400)]

    for key in keys:
        cache.put(key, Artifact(key, bytes(10_000)))

    assert 2**19 < sum(entry.stat().st_size for entry in tmp_path.glob("builds/*/*")) <= 2**20
    assert cache.get(keys[-1]).digest == keys[-1]
