"""From a folder to jobs: one for each benchmark and compile-time workload."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

from truetune.backends.nvbench import axes, priority
from truetune.backends.nvbench.backend import NvbenchBackend
from truetune.backends.nvbench.cmake import CACHE, BuildFolder
from truetune.backends.nvbench.inputs import BuildInputs
from truetune.backends.nvbench.protocol import list_subbenches
from truetune.backends.nvbench.recipe import BASE_MACROS, NATIVE, BuildRecipe
from truetune.backends.nvbench.sources import SourceFolder
from truetune.cases.job import Job
from truetune.core.backend import Artifact
from truetune.core.errors import InputError
from truetune.core.names import matching
from truetune.core.trial import Failure
from truetune.core.workload import suite_job_name
from truetune.keys.digest import digest
from truetune.space.ranges import REGISTRY, Range
from truetune.toolchain.cache import BuildCache


class SuiteProject(Protocol):
    def names(self) -> list[str]: ...

    def ranges(self, name: str) -> list[Range]:
        """Return a benchmark's parameters, without building anything."""

    def prepare(self, name: str) -> Artifact | None:
        """Build what the recipes need, such as libraries. If base is among them, return it."""

    def read_by_base(self, name: str) -> list[Path]:
        """Return the sources and headers that the build tool recorded in `prepare`, if it keeps such a record."""

    def recipe(self, name: str, kind: str) -> BuildRecipe:
        """Return the commands that build a benchmark. `kind` is "base" or "variant"."""


class Benchmark:
    """One benchmark of a project. Base is built on first use, since only the executable can list its axes."""

    def __init__(self, project: SuiteProject, name: str, announce: Callable[[str], None]) -> None:
        self._project, self.name, self._announce = project, name, announce
        self.ranges = project.ranges(name)

    @cached_property
    def base(self) -> Artifact:
        return self._prepared or self._built_base()

    @cached_property
    def _prepared(self) -> Artifact | None:
        self._announce(f"{self.name}: building base")
        return self._project.prepare(self.name)

    @cached_property
    def _inputs(self) -> BuildInputs:
        _ = self._prepared  # the libraries must be up to date before they are hashed
        variant, base = (self._project.recipe(self.name, kind) for kind in ("variant", "base"))
        return BuildInputs(variant, base, self._project.read_by_base(self.name))

    def _built_base(self) -> Artifact:
        recipe = self._project.recipe(self.name, "base")
        cache, key = BuildCache(), digest("base", self._inputs.fingerprint)
        may_cache = not any(NATIVE in step.words for step in recipe.steps)  # the cache may serve another GPU too
        outcome = (may_cache and cache.get(key)) or recipe.build(BASE_MACROS)
        if isinstance(outcome, Failure):
            raise InputError(f"base does not build: {outcome.detail}")
        self._inputs.refuse_if_edited()
        if may_cache:
            cache.put(key, outcome)
        return outcome

    @cached_property
    def subbenches(self) -> list[axes.Subbench]:
        return list_subbenches(self.base)

    def axis_names(self) -> set[str]:
        return {axis.name for subbench in self.subbenches for axis in subbench.axes}

    def jobs(self, overrides: axes.Overrides, priority_only: bool = False) -> list[Job]:
        overrides = priority.narrowed(self.name, overrides) if priority_only else overrides
        compile_time = axes.compile_time_axes(self.subbenches)
        recipe = self._project.recipe(self.name, "variant")
        inputs, jobs = self._inputs, []
        for point in axes.points(compile_time, overrides):
            if priority_only and not priority.keeps_types(self.name, point):
                continue
            states = axes.states(self.subbenches, point, overrides)
            name, macros = suite_job_name(self.name, point), axes.macros_for(compile_time, point)
            arguments = {state.workload.label: state.arguments for state in states}
            tuning = NvbenchBackend(name, self.ranges, recipe, inputs, self.base, macros, arguments)
            jobs.append(Job(tuning, workloads=[state.workload for state in states]))
        return jobs


def find_benchmarks(
    folder: Path,
    pattern: str = "",
    shards: int = 1,
    shard: int = 0,
    announce: Callable[[str], None] = lambda text: None,
    priority_only: bool = False,
) -> list[Benchmark]:
    """Return one shard of the benchmarks whose names start with a match of `pattern`, sorted by name."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a CMake build folder, or a folder of annotated .cu files.")
    if not 0 <= shard < shards:
        raise InputError(f"--run-shard counts from 0 and must be below --num-shards. They are {shard} and {shards}.")
    folder = folder.resolve()
    is_configured = (folder / CACHE).exists() or (folder / REGISTRY).exists()
    project: SuiteProject = BuildFolder(folder) if is_configured else SourceFolder(folder)
    if not (names := sorted(project.names())):
        raise InputError(f"{folder} has no benchmarks: no .cu file, and no entry in a {REGISTRY}.")
    names = matching(pattern, names, "benchmark")
    names = [name for name in names if not priority_only or priority.has_priority(name)]
    if priority_only and not names:
        raise InputError("-P0 keeps only CCCL's priority benchmarks, and none of those chosen is one. Leave it out.")
    return [Benchmark(project, name, announce) for name in _shard(names, shards, shard)]


def _shard(names: Sequence[str], shards: int, shard: int) -> Sequence[str]:
    """Split as `numpy.array_split` does: the first shards get one more.

    >>> [_shard("abcde", 3, index) for index in range(3)]
    ['ab', 'cd', 'e']
    """
    size, extra = divmod(len(names), shards)
    start = shard * size + min(shard, extra)
    return names[start : start + size + (shard < extra)]
