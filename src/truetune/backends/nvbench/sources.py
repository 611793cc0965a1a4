"""A folder of annotated `.cu` files, built with nvcc against the NVBench of the `cuda-bench` wheel."""

import os
import re
from functools import cached_property
from importlib import metadata
from pathlib import Path

from truetune.backends.nvbench.recipe import NATIVE, BuildRecipe, BuildStep
from truetune.core.errors import InputError
from truetune.devices.cuda.devices import find_gpus
from truetune.space.ranges import Range, parse_ranges
from truetune.toolchain.nvcc import code_for, find_nvcc
from truetune.toolchain.sources import read_source
from truetune.workers.programs import run_program

_HEADER = "truetune.variant.h"


def ranges_in(source: Path) -> list[Range]:
    return parse_ranges(read_source(source).decode(errors="replace"), str(source))


class SourceFolder:
    """`reduce/sum.cu` is the benchmark `reduce.sum`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        for parent, children, names in os.walk(folder):
            children[:] = [name for name in children if not name.startswith(".") and name != "CMakeFiles"]
            for path in (Path(parent, name) for name in names if name.endswith(".cu") and not name.startswith(".")):
                name = ".".join(path.relative_to(folder).with_suffix("").parts)
                if self._files.setdefault(name, path) != path:
                    raise InputError(f"{path} and {self._files[name]} would both be called {name}. Rename one.")

    def names(self) -> list[str]:
        return list(self._files)

    def ranges(self, name: str) -> list[Range]:
        return ranges_in(self._files[name])

    def prepare(self, name: str) -> None:
        return None

    def read_by_base(self, name: str) -> list[Path]:
        return []

    def recipe(self, name: str, kind: str) -> BuildRecipe:
        nvcc, nvbench = self._toolchain
        words = [nvcc, "-std=c++17", "-O3", "--extended-lambda", *self._architectures, "-include", _HEADER]
        words += [f"-I{self._folder}", f"-I{nvbench}/include", str(self._files[name]), "-o", name]
        words += [f"{nvbench}/lib/libnvbench_main.a", f"-L{nvbench}/lib", "-lnvbench"]
        # NVBench needs a library of the driver's, which a machine that only builds may lack.
        words += ["-Xlinker", f"-rpath={nvbench}/lib", "-Xlinker", "--allow-shlib-undefined"]
        return BuildRecipe([BuildStep(self._folder, words)], _HEADER)

    @cached_property
    def _architectures(self) -> list[str]:
        """Return nvcc's flags for the GPUs. `native` is the last resort, as it starts the driver in every build."""
        found = sorted({device.arch.replace(".", "") for device in find_gpus()})
        return [code_for(f"sm_{each}") for each in found] or [NATIVE]

    @cached_property
    def _toolchain(self) -> tuple[str, Path]:
        nvcc = find_nvcc()
        if not (release := re.search(r"release (\d+)\.", run_program([nvcc, "--version"], limit_s=60).log)):
            raise InputError(f"{nvcc} does not answer --version as nvcc does. Set CUDACXX to the toolkit's nvcc.")
        try:
            nvbench = Path(str(metadata.distribution("cuda-bench").locate_file(f"cuda/bench/cu{release[1]}/nvbench")))
        except metadata.PackageNotFoundError:
            raise InputError("NVBench was not found. Install it with: pip install --no-deps cuda-bench") from None
        if not nvbench.is_dir():
            raise InputError(f"the installed cuda-bench has no NVBench for CUDA {release[1]}. Upgrade it.")
        return nvcc, nvbench.absolute()
