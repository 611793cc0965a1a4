"""Solutions in C++ and CUDA. A worker builds one as its project does, and later workers find it in the build cache."""

import ctypes
import functools
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from truetune.backends.function.implementations import Deferred
from truetune.cases import sides
from truetune.core.backend import Artifact
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError, Failure, Status
from truetune.formats.problems.solution import Build
from truetune.integrations.problems.staging import staged
from truetune.keys.digest import digest
from truetune.toolchain.cache import BuildCache
from truetune.toolchain.nvcc import Nvcc, code_for, find_nvcc
from truetune.workers.programs import compiler_crash, run_program, stop_if_machine_failed

_VARIABLES = (
    *("PATH", "CC", "CXX", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "CUDA_HOME", "CUDACXX", "CUTLASS_DIR"),
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "TVM_FFI_CUDA_ARCH_LIST"),
)
_ERROR = re.compile(r"error( #?[\w-]+)?\s*:|fatal\s*:|cannot find|undefined (reference|symbol)")
_NAMES_A_TARGET = re.compile(r"-(arch|gencode|-gpu-architecture|-generate-code)")


def require_compilers(build: Build, has_gpu: bool) -> None:
    """Raise `InputError` if this machine cannot build the solution, so that the solution is not blamed for that."""
    if build.uses_cuda and not has_gpu:
        raise InputError("it is in CUDA, and torch finds no GPU.")
    if not (compiler := os.environ.get("CXX", "c++").split()):
        raise InputError("CXX is set, but names no compiler. Unset it, or name one.")
    if missing := [each for each in ("ninja", compiler[0]) if not shutil.which(each)]:
        raise InputError(f"building it needs {missing[0]}, which is not on the PATH.")
    if build.uses_cuda:
        find_nvcc()


@dataclass(frozen=True)
class Extension(Deferred):
    build: Build
    sources: tuple[tuple[str, bytes], ...]  # each with its path
    function: str

    def new_side(self) -> sides.Side:
        return sides.Side()

    def loaded(self) -> Callable[..., Any]:
        if isinstance(module := _module(self.build, self.sources), Failure):
            raise CandidateError(module)
        if not hasattr(module, self.function):
            raise CandidateError(Failure(Status.BUILD_FAILED, f"it exports no function {self.function}."))
        function: Callable[..., Any] = getattr(module, self.function)
        return function


@functools.cache
def _module(build: Build, sources: tuple[tuple[str, bytes], ...]) -> Any:
    """Return the loaded library or a `Failure`. Failures are cached too, or each workload would compile again."""
    torch, cache = import_module("torch"), BuildCache()
    capability = "{}.{}".format(*torch.cuda.get_device_capability()) if build.uses_cuda else ""
    machine = sys.version, torch.__version__, capability, [os.environ.get(name) for name in _VARIABLES]
    key = digest("extension", tuple(vars(build).values()), sources, machine)
    if build.uses_cuda:
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    name, cached = f"solution_{key}", cache.get(key)
    with staged({f"sources/{path}": content for path, content in sources}) as folder:
        library = folder / f"{name}.so"
        try:
            if cached and all(_stamp(path) == stamp for path, stamp in cached.details["headers"].items()):
                library.write_bytes(cached.code)
                return _imported(build, library)
            _compile(_for_this_machine(build, capability), name, folder)
            module = _imported(build, library)
        except (RuntimeError, ImportError, OSError) as error:
            return _failure(str(error).replace(f"{folder}/sources/", ""))
        cache.put(key, Artifact(key, library.read_bytes(), details={"headers": _headers_outside(folder)}))
    return module


def _for_this_machine(build: Build, capability: str) -> Build:
    """Add the GPU's target, unless the solution names one, and the folders of the toolkit and of NVIDIA's wheels."""
    if not build.uses_cuda:
        return build
    from truetune.devices.cuda.nvrtc import architecture

    nvcc, target = Nvcc(find_nvcc()), []
    if build.binding == "torch" and not any(map(_NAMES_A_TARGET.match, build.cuda_cflags)):
        target = [code_for(architecture(capability))]
    os.environ.setdefault("CUDA_HOME", str(Path(nvcc.command[0]).parents[1]))  # neither builder looks in wheels
    includes = [f"-I{each}" for each in nvcc.includes if not Path("/usr/include").is_relative_to(each)]
    linked = [each for each in build.ld_flags if each != "-lcuda"]  # the driver is found on loading
    linked = [nvcc.library(each[2:]) if each.startswith("-l") else each for each in linked]
    return replace(
        build,
        cflags=(*build.cflags, *includes),
        cuda_cflags=(*target, *build.cuda_cflags, *includes),
        ld_flags=(*(f"-L{each}" for each in nvcc.libraries), *linked),
    )


def _compile(build: Build, name: str, folder: Path) -> None:
    cutlass = Path(os.environ.get("CUTLASS_DIR", "/usr/local/cutlass"))
    includes = folder / "sources", cutlass / "include", cutlass / "tools/util/include"
    units = [str(folder / "sources" / each) for each in build.units]
    settings = {
        "extra_cflags": list(build.cflags),
        "extra_cuda_cflags": list(build.cuda_cflags),
        "extra_ldflags": list(build.ld_flags),
        "extra_include_paths": [str(each) for each in includes if each.is_dir()],
        "build_directory": str(folder),
    }
    if build.binding == "torch":
        import_module("torch.utils.cpp_extension").load(name, units, with_cuda=build.uses_cuda, **settings)
    else:
        cuda = [each for each in units if each.endswith(".cu")]
        plain = [each for each in units if each not in cuda]
        import_module("tvm_ffi.cpp").build(name, cpp_files=plain, cuda_files=cuda, **settings)


def _imported(build: Build, library: Path) -> Any:
    if build.binding == "tvm-ffi":
        tvm_ffi = import_module("tvm_ffi")
        ctypes.CDLL(str(library), os.RTLD_NOW)  # a missing symbol would otherwise end the process at its first call
        return tvm_ffi.load_module(str(library))
    spec = importlib.util.spec_from_file_location(library.stem, library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _failure(log: str) -> Failure:
    stop_if_machine_failed("the compiler", 1, log.encode())
    if crash := compiler_crash(1, log):
        return Failure(Status.BUILD_FAILED, crash, may_be_outside=True)
    first = next((line for line in log.splitlines() if _ERROR.search(line)), log)
    return Failure(Status.BUILD_FAILED, " ".join(first.split())[:500])


def _headers_outside(folder: Path) -> dict[str, list[int]]:
    """Return the stamp of each file that a build read, other than the solution's own."""
    listing = run_program(["ninja", "-t", "deps"], folder).stdout.decode(errors="surrogateescape")
    paths = {line.strip() for line in listing.splitlines() if line.startswith(" ")}
    return {path: _stamp(path) for path in paths if os.path.isabs(path) and not path.startswith(f"{folder}/")}


def _stamp(path: str) -> list[int]:
    with suppress(OSError):
        status = os.stat(path)
        return [status.st_size, status.st_mtime_ns]
    return []
