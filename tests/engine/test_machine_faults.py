"""A fault of the machine ends the run with an error. It changes neither the store nor a verdict."""

import errno
import os
import resource
import signal
import sqlite3
import subprocess
import tempfile
from contextlib import closing

import numpy as np
import pytest
from jobs import KERNELS, command, doubling_job, first_is_default, job_file, opencl_device, statuses, written

import truetune as tt
from truetune.store import Store

ARGUMENTS = {"x": np.arange(64.0)}
CAUSES = {
    errno.ENOSPC: "disk is full",
    errno.EDQUOT: "quota",
    errno.EFBIG: "size limit",
    errno.EMFILE: "too many files",
    errno.ENOMEM: "out of memory",
    errno.EAGAIN: "no further process",
    errno.EROFS: "read-only",
}


def contents(db):
    with closing(sqlite3.connect(db)) as sql:
        return [sql.execute(f"SELECT * FROM {table}").fetchall() for table in ("trials", "rounds", "picks")]


def limited(*arguments, cwd, limit=resource.RLIMIT_FSIZE, to=2**18):
    return subprocess.run(
        command(*arguments),
        cwd=cwd,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(limit, (to, to)),
    )


def last_words(done):
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stderr.splitlines()[-1]


def function_job(function):
    return tt.Job(tt.Function(function), first_is_default({"V": [0, 1]}), arguments=ARGUMENTS)


@pytest.mark.parametrize("number", CAUSES, ids=errno.errorcode.get)
def test_a_rewrite_that_meets_a_fault_gets_no_verdict(number):
    def new(x):
        try:
            raise OSError(number, os.strerror(number), "/data/table")
        except OSError as error:
            raise RuntimeError("the library gave up") from error

    with pytest.raises(tt.InputError, match=f"{CAUSES[number]}.*/data/table"):
        tt.compare(lambda x: x, new, arguments=ARGUMENTS)


@pytest.mark.parametrize("how", ["raises", "aborts", "is killed", "lacks memory"])
def test_a_rerun_that_meets_a_fault_keeps_the_store(tmp_path, how):
    def twice(x, V):
        if os.listdir(tmp_path / "faults"):
            if how == "raises":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if how == "lacks memory":
                raise MemoryError
            os.write(2, b"cannot write the table: Disk quota exceeded\ngiving up\n" * (how == "aborts"))
            os.kill(os.getpid(), signal.SIGABRT if how == "aborts" else signal.SIGKILL)
        return 2 * x

    (tmp_path / "faults").mkdir()
    tt.tune(function_job(twice), db=(db := tmp_path / "db"))
    before, fault = contents(db), written(tmp_path / "faults" / "now", "")

    with pytest.raises(tt.InputError, match="run again"):
        tt.tune(function_job(twice), db=db)

    assert contents(db) == before
    fault.unlink()
    assert tt.tune(function_job(twice), db=db).measured == 0


@pytest.mark.parametrize("where", ["the kernel", "needs"])
def test_a_fault_on_an_untuned_size_does_not_narrow_the_sizes_that_a_pick_serves(tmp_path, where):
    def meet(place, n):
        if place == where and n not in (64, 128) and os.listdir(tmp_path / "faults"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def twice(x, V):
        meet("the kernel", len(x))
        return 2 * x

    def needs(n):
        meet("needs", n)
        return {}

    def arguments(n):
        return {"x": np.arange(float(n))}

    space, db = first_is_default({"V": [0]}), tmp_path / "db"
    job = tt.Job(tt.Function(twice), space, arguments=arguments, workloads={"n": [64, 128]}, needs=needs)
    (tmp_path / "faults").mkdir()
    fault = written(tmp_path / "faults" / "now", "")

    with pytest.raises(tt.InputError, match="disk is full"):
        tt.tune(job, db=db)

    fault.unlink()
    tt.tune(job, db=db)
    with Store(db) as store:
        assert [reach.is_whole for reach in store.jobs()[0].record().pick.reaches] == [True]


@pytest.mark.parametrize("how", ["aborts", "lacks a file", "asks for too much", "leaks files"])
def test_a_variants_own_failure_is_still_its_own(how):
    def twice(x, V):
        if V and how == "aborts":
            os.abort()
        if V and how == "lacks a file":
            os.stat("/no/such/file")
        if V and how == "asks for too much":
            np.ones(2**50)
        if V and how == "leaks files":
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
            while True:
                os.open(os.devnull, os.O_RDONLY)
        return 2 * x

    assert statuses(tt.tune(function_job(twice)), "V") == {
        0: "ok",
        1: "crashed" if how == "aborts" else "launch_failed",
    }


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("echo 'k.c:5:1: fatal error: error writing to /tmp/a.s: No space left on device' >&2; exit 1", "disk is full"),
        (
            "echo \"cc: fatal error: cannot execute 'cc1': vfork: Resource temporarily unavailable\" >&2; exit 1",
            "process",
        ),
        ("echo 'ld: cannot find crti.o: Too many open files' >&2; exit 1", "too many files"),
        ("kill -XFSZ $$", "size limit"),
    ],
)
def test_a_build_that_meets_a_fault_is_no_failed_trial(tmp_path, ending, cause):
    fault = written(tmp_path / "fault", "")
    script = written(
        tmp_path / "cc.sh",
        f'case "$*" in *-DBAD*variant*|*variant.c*-DBAD*) if [ -e {fault} ]; then {ending}; fi;; esac\nexec cc "$@"',
    )
    kernel = tt.CKernel(KERNELS / "wait.c", "twice", compiler=f"sh {script}", flags=lambda MICROS: ["-DBAD"] * MICROS)
    job = doubling_job(kernel, {"MICROS": [0, 1]})

    with pytest.raises(tt.InputError, match=cause):
        tt.tune(job, db=tmp_path / "db")

    fault.unlink()
    assert statuses(tt.tune(job, db=tmp_path / "db"), "MICROS") == {0: "ok", 1: "ok"}


def test_a_stored_command_that_now_lacks_memory_keeps_its_trials(tmp_path):
    script = f"if [ -e {tmp_path}/fault ]; then echo 'Cannot allocate memory' >&2; exit 1; fi; echo 7 took {{V}}"
    job = tt.Job(tt.Command(["sh", "-c", script], time="took (.*)", output="stdout"), first_is_default({"V": [2, 1]}))
    tt.tune(job, db=(db := tmp_path / "db"))
    before = contents(db)
    written(tmp_path / "fault", "")

    with pytest.raises(tt.InputError, match="short of memory"):
        tt.tune(job, db=db)

    assert contents(db) == before


def test_a_script_that_goes_on_after_a_fault_is_not_wrong():
    script = "[ {V} = 0 ] && echo 42 || echo 'sort: write failed: No space left on device' >&2"

    with pytest.raises(tt.InputError, match="disk is full"):
        tt.tune(tt.Job(tt.Command(["sh", "-c", script], output="stdout"), first_is_default({"V": [0, 1]})))


@pytest.mark.parametrize("then", ["&&", "2> /dev/null;"], ids=["stops", "goes on"])
@pytest.mark.long
def test_a_command_under_a_limit_on_file_size_changes_no_trial_and_gets_no_verdict(tmp_path, then):
    written(tmp_path / "run.sh", f'head -c 300000 /dev/zero > "$2" {then} echo took "$1"')
    kernel = "tt.Command('sh run.sh {V} {scratch}/y', time='took (.*)', output='{scratch}/y')"
    job = job_file(tmp_path, f"job = tt.Job({kernel}, first_is_default(dict(V=[2, 1])))")
    assert limited("tune", job, cwd=tmp_path, to=2**30).returncode == 0
    before = contents(tmp_path / "truetune.db")

    for action in ("tune", "check"):
        assert "ulimit -f" in last_words(limited(action, job, cwd=tmp_path))

    assert contents(tmp_path / "truetune.db") == before


REWRITES = """
    import os, tempfile
    def arguments(): return {"x": np.arange(64.0)}
    def old(x): return 2 * x
    def talks(x):
        print("x" * 2**20)
        return x + x
    def hides_the_cause(x):
        with tempfile.TemporaryFile(buffering=0) as file:
            try:
                file.write(bytes(2**19)), file.write(bytes(1))
            except OSError:
                return x
        return x + x
    def aborts(x): os.abort()
"""


def test_under_a_limit_on_file_size_only_a_rewrites_own_fault_makes_it_wrong(tmp_path):
    job_file(tmp_path, REWRITES)

    def compared(name):
        return limited("compare", "job.py:old", f"job.py:{name}", cwd=tmp_path)

    assert [compared(name).returncode for name in ("talks", "aborts")] == [0, 1]
    assert "ulimit -f" in last_words(compared("hides_the_cause"))


@pytest.mark.parametrize("files", [9, 13, 17])
def test_too_few_open_files_are_an_error_that_says_so(tmp_path, files):
    job = job_file(tmp_path, "job = waiting_job([0, 1])")

    done = limited("tune", job, cwd=tmp_path, limit=resource.RLIMIT_NOFILE, to=files)

    assert "ulimit -n" in last_words(done)


def test_a_worker_that_cannot_be_forked_is_an_error(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    monkeypatch.setattr("truetune.workers.child.Child._start", refuse)

    with pytest.raises(tt.InputError, match=r"out of memory.*could not be started"):
        tt.compare(lambda x: x, lambda x: x + 0, arguments=ARGUMENTS)


def test_a_silent_death_beside_a_full_temporary_folder_is_the_machines(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115

    with pytest.raises(tt.InputError, match=f"disk is full.*{tmp_path}"):
        tt.compare(lambda x: x, lambda x: os.abort(), arguments=ARGUMENTS)


def test_what_a_function_prints_takes_no_disk_and_its_last_words_are_kept():
    def twice(x, V):
        if V:
            os.write(1, bytes(2**24))
            os.write(1, b"\n%d bytes on disk\n" % os.fstat(1).st_size)
            os.abort()
        return 2 * x

    assert "after printing: 0 bytes on disk" in tt.tune(function_job(twice)).trials[1].detail


def test_a_cache_that_pocl_cannot_write_is_named(tmp_path, monkeypatch):
    if not dict(opencl_device("cpu").limits)["is_pocl"]:
        pytest.skip("needs PoCL")
    written(tmp_path / "k.cl", "__kernel void k(__global float *y, __global const float *x, int n) { y[V] = x[0]; }")
    job = job_file(tmp_path, "job = doubling_job(tt.OpenCLKernel('k.cl', 'k', grid=1, block=1), dict(V=[0]))")
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path / "pocl"))

    assert str(tmp_path / "pocl") in last_words(limited("tune", job, cwd=tmp_path))
    assert contents(tmp_path / "truetune.db") == [[], [], []]
