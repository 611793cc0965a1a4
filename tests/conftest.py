import functools
import gc
import os
import re
import signal
import sys
import warnings
from pathlib import Path

import pytest
from hypothesis import settings

import truetune
from truetune.core.notices import Kind
from truetune.devices.cuda.devices import find_gpus

_gpus = functools.cache(find_gpus)

# The tests start hundreds of processes, and in each NumPy's idle threads would spin for a tenth of a second.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Without cached bytecode, each of them would also compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
if not _gpus():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("GOMP_SPINCOUNT", "0")  # torch's idle threads would take the cores from other tests

# A shell starts a background job with SIGINT ignored, and the programs that the tests signal would inherit that.
# A handler is not inherited, and with one that does nothing this process goes on ignoring the signal.
for number in (signal.SIGINT, signal.SIGTERM):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of recorded spaces and reference tables that lies beside the checkout."""
    path = Path(os.environ.get("TRUETUNE_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not path.is_dir():
        pytest.skip(f"needs the data folder {path}")
    return path


@pytest.fixture(scope="session", autouse=True)
def _own_build_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRUETUNE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def kernel_db(tmp_path, monkeypatch):
    """A new store for the Triton decorator. An unexpected warning of its is an error, unless it is of a shared GPU."""
    monkeypatch.setenv("TRUETUNE_DB", str(tmp_path / "t.db"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", truetune.TuningWarning)
        warnings.filterwarnings("default", f".*{re.escape(Kind.SHARED.value)}", truetune.TuningWarning)
        yield tmp_path / "t.db"


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests only wait, for Ray or a time limit, so `-n auto` starts a process for each core and one more."""
    cores = yield
    return cores if _gpus() or "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ else cores + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from searching torch and the other imports, which takes half a second each time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """Send the tests that share a module's fixtures to one process, so that each fixture is made once."""
    for item in items:
        fixtures = getattr(item, "_fixtureinfo", None)
        used = fixtures.name2fixturedefs.values() if fixtures else ()
        if any(each[-1].scope == "module" for each in used) and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _gpus():
        pytest.skip("needs an NVIDIA GPU")
