"""Finding nvcc, and the libraries that go with it."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from truetune.core.errors import InputError
from truetune.keys.digest import digest
from truetune.workers.programs import run_program

_LIMIT_S = 60
_CUDA_12_WHEELS = "cublas", "cufft", "curand", "cusolver", "cusparse"  # from CUDA 13 on, all share one folder


def find_nvcc(given: str | os.PathLike[str] | None = None) -> str:
    """Return the path of the nvcc that is given or that $CUDACXX names, else of the first in the usual places."""
    if chosen := given or os.environ.get("CUDACXX"):
        if found := shutil.which(chosen):
            return os.path.abspath(found)
        raise InputError(f"nvcc was not found at {chosen}, which {'compiler=' if given else 'CUDACXX'} names.")
    if found := next(filter(None, map(shutil.which, _usual_places())), None):
        return os.path.abspath(found)
    raise InputError(
        "nvcc was not found. Put the CUDA toolkit on the PATH, set CUDACXX, or install truetune with its extra: "
        "truetune[nvcc]."
    )


def _usual_places() -> Iterator[str]:
    """cuda.pathfinder comes last: it ignores the PATH, and sees wheels only in site-packages."""
    yield "nvcc"
    yield from (f"{home}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name)))
    yield from (str(path) for each in sys.path for path in sorted(Path(each).glob("nvidia/cu*/bin/nvcc"), reverse=True))
    yield "/usr/local/cuda/bin/nvcc"
    with suppress(ImportError):  # a suite of benchmarks needs no extra
        from cuda.pathfinder import find_nvidia_binary_utility

        if found := find_nvidia_binary_utility("nvcc"):  # in a conda environment, or beside the system's CUDA libraries
            yield found


def code_for(target: str) -> str:
    """Return the flag that builds machine code for one target, and nothing else.

    >>> code_for("sm_90a")
    '-gencode=arch=compute_90a,code=sm_90a'
    """
    return f"-gencode=arch={target.replace('sm_', 'compute_')},code={target}"


def report_on(kernel: str, log: str) -> str:
    """Return the part of the assembler's log that is about one kernel."""
    return log.partition(f"Compiling entry function '{kernel}'")[2].partition("Compiling entry")[0]


def usage_in(report: str) -> dict[str, int]:
    """Return the figures in what the assembler printed of one kernel."""
    figures = {
        "registers": r"Used (\d+) reg",
        "spill_bytes": r"(\d+) bytes spill stores",
        "shared_bytes": r"(\d+) bytes smem",
    }
    return {name: int(found[1]) if (found := re.search(pattern, report)) else 0 for name, pattern in figures.items()}


class Nvcc:
    """An installed nvcc. `includes` and `libraries` are its folders, then those of NVIDIA's wheels of that version."""

    cplusplus = True

    def __init__(self, path: str) -> None:
        self.command = [path, "-forward-unknown-to-host-compiler"]
        plan = self._plan()
        self.major = int(self._versions(plan)["__CUDACC_VER_MAJOR__"])
        self.fingerprint = self._identity(plan)
        words = shlex.split(" ".join(re.findall(r"(?m)^#\$ (?:INCLUDES|LIBRARIES)=(.*)", plan)))
        names = _CUDA_12_WHEELS if self.major == 12 else [f"cu{self.major}"]
        self.wheels = [folder for each in sys.path for name in names if (folder := Path(each, "nvidia", name)).is_dir()]
        own = {flag: [Path(word[2:]).resolve() for word in words if word.startswith(flag)] for flag in ("-I", "-L")}
        beside = [folder.with_name("lib") for folder in own["-I"]]  # a wheel's nvcc looks only in lib64
        self.includes = [*own["-I"], *((each / "include").resolve() for each in self.wheels)]
        self.libraries = [each for each in (*own["-L"], *beside, *(w / "lib" for w in self.wheels)) if each.is_dir()]

    def identify(self) -> str:
        """Return a hash of the calling machine's compilers, which in a cluster may not be `fingerprint`."""
        return self._identity(self._plan())

    def library(self, name: str) -> str:
        """Return the flag that links a library. NVIDIA's wheels have only names with a version, which -l misses."""
        for folder in self.libraries:
            if any((folder / f"lib{name}{suffix}").exists() for suffix in (".so", ".a")):
                break
            if versioned := sorted(folder.glob(f"lib{name}.so.*")):
                return f"-l:{versioned[0].name}"
        return f"-l{name}"

    def _plan(self) -> str:
        """Return the settings and the commands with which nvcc would compile a file."""
        ending = run_program([self.command[0], "--dryrun", "-c", "-x", "cu", os.devnull], limit_s=_LIMIT_S)
        if ending.failure or "__CUDACC_VER_MAJOR__=" not in ending.log:
            cause = ending.failure.detail if ending.failure else "it does not answer as nvcc does."
            raise InputError(f"{self.command[0]} cannot compile CUDA: {cause} It needs a host compiler, such as g++.")
        return ending.log

    @staticmethod
    def _versions(plan: str) -> dict[str, str]:
        return dict(re.findall(r"(__CUDACC_VER_\w+|gnu_version|clang_version)=(\d+)", plan))

    def _identity(self, plan: str) -> str:
        added = [os.environ.get(f"NVCC_{name}") for name in ("PREPEND_FLAGS", "APPEND_FLAGS", "CCBIN")]
        with open(self.command[0], "rb") as file:
            script = file.read() if file.read(2) == b"#!" else b""
        return digest(self._versions(plan), added, script)
