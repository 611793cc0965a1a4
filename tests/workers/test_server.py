"""A worker is a fork of a server that outlives its job, and yet it is as a new process would be."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import import_module

import numpy as np
import pytest
from jobs import written
from processes import descendants, is_running, wait_until

import truetune as tt
from truetune.backends.function.kernel import _preloaded
from truetune.backends.triton.backend import _GPU_IMPORTS
from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.worker import Retired
from truetune.workers import warm
from truetune.workers.process import ProcessWorker
from truetune.workers.server import WorkerOptions

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")

LIBRARY = "import os\nIMPORTER, SETTING, VERSION = os.getpid(), os.environ.get('LIBRARY_SETTING'), {}\n"


def in_a_worker(function, *imports):
    with closing(ProcessWorker(None, launch=WorkerOptions(imports))) as worker:
        return worker.submit(lambda _: function(), limit_s=120).result()


def library_in_a_worker():
    """Return the process that imported `library`, and what the library read."""

    def look():
        module = import_module("library")
        return "worker" if os.getpid() == module.IMPORTER else module.IMPORTER, module.SETTING, module.VERSION

    return in_a_worker(look, "library")


@pytest.fixture(autouse=True)
def _own_servers(monkeypatch):
    """Keep these tests from replacing the servers that the others share."""
    monkeypatch.setattr(warm, "_current", {})
    monkeypatch.setattr(warm, "_started", [])
    yield
    warm.stop_servers()


@pytest.fixture
def library(tmp_path, monkeypatch):
    file = written(tmp_path / "site/library.py", LIBRARY.format(1))
    monkeypatch.syspath_prepend(file.parent)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return file


def test_a_server_that_is_started_ahead_imports_once_for_all_later_workers(library):
    warm.start_server(["no_such_module", "library"])

    assert [library_in_a_worker()[0] for _ in range(2)] == [warm._started[0].process.pid] * 2


def test_a_worker_has_the_callers_present_surroundings(tmp_path, monkeypatch):
    def surroundings():
        variables = os.environ.get("SET"), os.environ.get("UNSET")
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return os.getppid(), variables, os.getcwd(), sys.path[0], os.umask(0), limit

    monkeypatch.setenv("UNSET", "1")
    server = in_a_worker(os.getppid)
    monkeypatch.setenv("SET", "2")
    monkeypatch.delenv("UNSET")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    mask, limits = os.umask(0o027), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[0] - 1, limits[1]))
    try:
        found = in_a_worker(surroundings)
    finally:
        os.umask(mask)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    assert found == (server, ("2", None), str(tmp_path), str(tmp_path), 0o027, limits[0] - 1)


def test_threads_that_start_workers_at_once_each_pass_on_their_own_affinity():
    def pinned(cores):
        os.sched_setaffinity(0, cores)
        return in_a_worker(lambda: os.sched_getaffinity(0))

    usable = os.sched_getaffinity(0)
    wanted = [usable, {min(usable)}, usable]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(pinned, wanted)) == wanted


def test_a_worker_has_its_own_group_and_folder_and_none_of_the_servers_descriptors():
    def own():
        return os.getpgid(0) == os.getpid(), tempfile.gettempdir(), len(os.listdir("/proc/self/fd"))

    with closing(ProcessWorker(None)) as other:
        first = other.submit(lambda _: own()).result()
        second = in_a_worker(own)

    assert first[::2] == second[::2] == (True, 5)  # three streams, the channel, and the folder that is being listed
    assert first[1] != second[1] and not os.path.exists(first[1])


@pytest.mark.parametrize("change", ["a variable that it read", "a variable of C code", "an edit", "another copy"])
def test_a_server_is_replaced_when_what_it_imported_is_out_of_date(library, tmp_path, monkeypatch, change):
    old, *_ = library_in_a_worker()
    expected = [None, 1]
    if change == "a variable that it read":
        monkeypatch.setenv("LIBRARY_SETTING", "new")
        expected = ["new", 1]
    elif change == "a variable of C code":
        monkeypatch.setenv("OMP_NUM_THREADS", "37")
    else:
        file = written(library if change == "an edit" else tmp_path / "other/library.py", LIBRARY.format(22))
        monkeypatch.syspath_prepend(file.parent)
        expected = [None, 22]

    new, *found = library_in_a_worker()

    assert new not in (old, "worker") and found == expected
    wait_until(lambda: not is_running(old))


def test_a_variable_that_the_same_import_sets_in_the_caller_replaces_no_server(library, monkeypatch):
    written(library, LIBRARY.format(1) + "os.environ.setdefault('TORCH_SET_BY_IMPORT', '1')")
    first = library_in_a_worker()
    monkeypatch.setenv("TORCH_SET_BY_IMPORT", "1")

    assert library_in_a_worker() == first


def test_a_replaced_server_still_tells_how_its_workers_end(monkeypatch):
    with closing(ProcessWorker(None)) as worker:
        old = worker.submit(lambda _: os.getppid()).result()
        monkeypatch.setenv("OMP_NUM_THREADS", "37")
        assert in_a_worker(os.getppid) != old

        with pytest.raises(CandidateError, match="exit status 7"):
            worker.submit(lambda _: sys.exit(7)).result()


def test_a_server_that_dies_is_replaced_and_its_workers_go_on(library):
    old, *_ = library_in_a_worker()
    with closing(ProcessWorker(None)) as worker:
        process = worker.submit(lambda _: os.getpid()).result()
        os.kill(old, signal.SIGKILL)

        assert library_in_a_worker()[0] not in (old, "worker")
        assert worker.submit(lambda _: os.getpid()).result() == process
    wait_until(lambda: not is_running(process))


@pytest.mark.parametrize(
    "start",
    ["held = open('/dev/zero')", "import threading\nthreading.Thread(target=threading.Event().wait).start()"],
    ids=["opens a device", "starts a thread"],
)
def test_what_cannot_be_forked_is_imported_by_each_worker(library, start):
    written(library, f"{start}\n{LIBRARY.format(1)}")

    assert [library_in_a_worker() for _ in range(2)] == [("worker", None, 1)] * 2


def test_a_python_that_cannot_start_is_an_error_with_its_last_words(tmp_path, monkeypatch):
    written(tmp_path / "python", "#!/bin/sh\necho broken install >&2; exit 3").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    with pytest.raises(tt.InputError, match=r"did not start.*status 3.*broken install"):
        in_a_worker(os.getpid)


def test_closing_a_worker_does_not_wait_for_the_servers_imports(library, tmp_path):
    written(library, f"import signal\nopen({str(tmp_path / 'importing')!r}, 'w')\nsignal.pause()")
    worker = ProcessWorker(None, launch=WorkerOptions(["library"]))
    answer = worker.submit(lambda _: 1)
    wait_until((tmp_path / "importing").exists)

    worker.close()

    assert isinstance(answer.exception(), tt.InputError)
    assert [each.process.poll() for each in warm._started] == [None]


def test_forks_repeat_neither_random_numbers_nor_addresses():
    def drawn():
        return random.random(), np.random.random(), np.empty(2**26, np.uint8).ctypes.data

    pythons, numpys, addresses = zip(*(in_a_worker(drawn, "numpy.random") for _ in range(6)), strict=True)

    assert len(set(pythons)) == len(set(numpys)) == 6
    assert len(set(addresses)) > 1


def test_a_second_comparison_has_the_same_server_sees_an_edit_and_inherits_nothing(tmp_path, monkeypatch):
    def new(x):
        (tmp_path / "servers" / str(os.getppid())).touch()
        np.factor = getattr(np, "factor", import_module("factors").FACTOR)
        return np.factor * x

    (tmp_path / "servers").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    verdicts = []
    for factor in ("3", "2.0"):
        written(tmp_path / "factors.py", f"FACTOR = {factor}")
        verdicts.append(tt.compare(lambda x: 2 * x, new, arguments={"x": np.arange(64.0)}).verdict)

    assert [each == "wrong" for each in verdicts] == [True, False]
    assert len(os.listdir(tmp_path / "servers")) == 1


def test_torch_is_kept_from_jobs_that_do_not_use_it_and_is_seeded_anew_in_each_fork():
    pytest.importorskip("torch")

    def drawn():
        return sys.modules["torch"].rand(4).tolist()

    assert in_a_worker(drawn, "torch") != in_a_worker(drawn, "torch")
    assert not in_a_worker(lambda: "torch" in sys.modules)


def test_all_that_a_gpu_job_asks_for_can_be_imported_before_a_fork():
    for name in ("torch", "triton", "cuda.bindings", "pynvml"):
        pytest.importorskip(name)
    names = [*_preloaded({"torch", "triton"}, {"float8_e4m3fn"}, on_gpu=True), *_GPU_IMPORTS]
    names.append("truetune.backends.cuda.launcher")

    def missing():
        unloaded = [name for name in names if name.partition(":")[0] not in sys.modules]
        return unloaded, sys.modules["torch"].cuda.is_initialized(), len(os.listdir("/proc/self/task"))

    assert in_a_worker(missing, *names) == ([], False, 1)


def test_a_spare_takes_over_and_the_first_planned_restart_starts_no_other():
    def retire(_):
        raise Retired(Failure(Status.CRASHED, "it was retired."), fatal=True)

    counts = []
    with closing(ProcessWorker(None, spare=True)) as worker:
        for _ in range(3):
            counts.append(worker.submit(lambda _: None).result() or len(worker._children))
            assert isinstance(worker.submit(retire).exception(), Retired)

    assert counts == [2, 1, 2]


def test_processes_that_leave_room_get_more_spares_and_are_gone_once_their_worker_is_closed(monkeypatch):
    monkeypatch.setattr(WorkerOptions, "has_frameworks", True)

    def retire(_):
        retired = Retired(Failure(Status.CRASHED, "it was retired."), fatal=True)
        retired.leaves_room = True
        raise retired

    with closing(ProcessWorker(None, spare=True)) as worker:
        pids = set()
        for _ in range(3):
            pids.add(worker.submit(lambda _: os.getpid()).result())
            running = len(worker._children)
            assert worker.submit(retire).exception().leaves_room

    assert len(pids) == 3 and running >= 5
    assert not any(os.path.exists(f"/proc/{each}/fd/0") for each in pids)


def test_no_thread_is_left_beside_an_idle_server():
    before = set(threading.enumerate())

    assert is_running(in_a_worker(os.getppid))
    assert set(threading.enumerate()) <= before


FORKS_AND_HANGS = """
import json, os, signal, sys
from truetune.workers.process import ProcessWorker

def server():
    worker = ProcessWorker(None)
    try:
        return worker.submit(lambda _: os.getppid()).result()
    finally:
        worker.close()

first = server()
if not (fork := os.fork()):
    print(json.dumps([os.getpid(), server() != first]), flush=True)
    sys.stdin.read()
    sys.exit()
ProcessWorker(None).submit(lambda _: (open("hangs", "w"), signal.pause())).result()
"""


def test_a_fork_of_the_caller_has_its_own_server_and_the_callers_dies_with_the_caller(tmp_path):
    command, pipe = [sys.executable, "-c", FORKS_AND_HANGS], subprocess.PIPE
    with subprocess.Popen(command, cwd=tmp_path, stdin=pipe, stdout=pipe) as caller:
        try:
            fork, has_its_own = json.loads(caller.stdout.readline())
            wait_until((tmp_path / "hangs").exists)
            forks = {fork, *descendants(fork)}
            callers = set(descendants(caller.pid)) - forks
        finally:
            caller.kill()

        assert has_its_own and len(callers) >= 2
        wait_until(lambda: not any(map(is_running, callers)))
        assert is_running(fork)
    wait_until(lambda: not any(map(is_running, forks)))
