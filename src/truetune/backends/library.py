"""A built variant, loaded into this process but with process-wide settings of its own."""

import _ctypes
import ctypes
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

from truetune.core.backend import Artifact
from truetune.core.faults import require_executable
from truetune.core.trial import CandidateError, Failure, Status
from truetune.workers.alarm import alarm

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and how to write it

_process = ctypes.CDLL(None)
_OPENMP = {"max_threads": "num_threads", "dynamic": "dynamic", "max_active_levels": "max_active_levels"}
_untouched: dict[Any, Any] = {}  # each setting's value before any variant ran


def load(artifact: Artifact) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix=artifact.digest, suffix=".so") as file:
        file.write(artifact.code)
        file.flush()
        try:
            with alarm(30):  # its constructors run here
                return ctypes.CDLL(file.name)
        except OSError as error:
            require_executable(os.path.dirname(file.name))
            cause = str(error).removeprefix(f"{file.name}: ")
            raise CandidateError(Failure(Status.LAUNCH_FAILED, f"it cannot be loaded: {cause}.")) from None


class Library:
    """Inside `with`, the process has the settings that this variant last left. Outside, it has those it started with.

    They are the rounding mode and the handling of subnormals (which -ffast-math sets on loading), the cores that the
    thread may use, and OpenMP's settings.
    """

    def __init__(self, artifact: Artifact) -> None:
        self._settings: dict[Any, _Setting] = {"floats": (_float_environment, _process.fesetenv)}
        if hasattr(os, "sched_getaffinity"):
            self._settings["cores"] = lambda: os.sched_getaffinity(0), lambda cores: os.sched_setaffinity(0, cores)
        self._note_untouched()
        self.code = load(artifact)
        weakref.finalize(self, _ctypes.dlclose, self.code._handle).atexit = False
        if hasattr(self.code, "omp_get_max_threads"):
            self._settings.pop("cores", None)  # OpenMP may bind the thread, once for all its users
            self._settings |= _openmp_settings(self.code)
            self._note_untouched()
        self.__exit__()  # loading may have changed a setting

    def _note_untouched(self) -> None:
        for name, (read, _) in self._settings.items():
            _untouched.setdefault(name, read())

    def __enter__(self) -> None:
        for name, value in self._own.items():
            self._settings[name][1](value)

    def __exit__(self, *error: object) -> None:
        self._own: dict[Any, Any] = {}  # the settings that this variant has changed
        for name, (read, write) in self._settings.items():
            if (value := read()) != _untouched[name]:
                self._own[name] = value
                write(_untouched[name])


def _float_environment() -> bytes:
    environment = ctypes.create_string_buffer(64)
    _process.feclearexcept(0xFF)  # the exception flags are no setting, so leave them out of the comparison
    _process.fegetenv(environment)
    return environment.raw


def _openmp_settings(code: ctypes.CDLL) -> dict[Any, _Setting]:
    runtime = ctypes.cast(code.omp_get_max_threads, ctypes.c_void_p).value

    def schedule() -> tuple[int, int]:
        kind, chunk = ctypes.c_int(), ctypes.c_int()
        code.omp_get_schedule(ctypes.byref(kind), ctypes.byref(chunk))
        return kind.value, chunk.value

    found: dict[Any, _Setting] = {
        (runtime, read): (code[f"omp_get_{read}"], code[f"omp_set_{write}"]) for read, write in _OPENMP.items()
    }
    return found | {(runtime, "schedule"): (schedule, lambda pair: code.omp_set_schedule(*pair))}
