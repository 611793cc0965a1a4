"""A CCCL-style CMake build folder, with the targets `NAME.base` and `NAME.variant` for each benchmark."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from truetune.backends.nvbench.recipe import BuildRecipe, BuildStep, executable_artifact, existing
from truetune.backends.nvbench.sources import ranges_in
from truetune.core.backend import Artifact
from truetune.core.errors import InputError
from truetune.space.ranges import REGISTRY, Range, parse_registry
from truetune.toolchain.sources import read_source
from truetune.workers.programs import run_program

CACHE = "CMakeCache.txt"


class BuildFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if not (folder / REGISTRY).is_file():
            raise InputError(f"{folder} has no {REGISTRY}. Configure CCCL with the cub-tune preset.")
        self._settings = dict(re.findall(r"^(CMAKE_\w+):\w+=(.*?)\r?$", self._text(folder / CACHE), re.MULTILINE))
        self._generator = self._settings.get("CMAKE_GENERATOR")
        if self._generator not in ("Ninja", "Unix Makefiles"):
            raise InputError(f"{folder} uses the generator {self._generator}. Configure it with -G Ninja.")
        self._tool = self._settings.get("CMAKE_MAKE_PROGRAM", "ninja" if self._generator == "Ninja" else "make")

    @staticmethod
    def _text(path: Path) -> str:
        return read_source(path).decode(errors="replace")

    def _registry(self) -> dict[str, list[Range]]:
        return parse_registry(self._text(self._folder / REGISTRY), str(self._folder / REGISTRY))

    def names(self) -> list[str]:
        return list(self._registry())

    def ranges(self, name: str) -> list[Range]:
        """Return the source's ranges, else the registry's. The source may be newer, and its errors name a line."""
        recipe = self._recipe(name, "variant")
        found = [ranges for source in recipe.sources() if (ranges := ranges_in(source))] if recipe else []
        return found[0] if found else self._registry().get(name, [])

    def prepare(self, name: str) -> Artifact | None:
        """Bring base up to date, with the libraries that variants link to, and return it."""
        executable = self._folder / "bin" / f"{name}.base"
        before = executable.exists() and executable.stat().st_mtime_ns
        cmake = self._settings.get("CMAKE_COMMAND", "cmake")
        ending = run_program([cmake, "--build", ".", "--target", executable.name], self._folder)
        if failure := ending.build_failure():
            raise InputError(f"base does not build: {failure.detail}")
        if not executable.exists():
            return None
        return executable_artifact(executable, ending.seconds if executable.stat().st_mtime_ns != before else None)

    def read_by_base(self, name: str) -> list[Path]:
        if self._generator != "Ninja":
            return []
        objects = [word for step in self.recipe(name, "base").steps[:-1] for word in step.after("-o")]
        listing = run_program([self._tool, "-t", "deps", *objects], self._folder).log if objects else ""
        is_whole = listing.count("(VALID)") == len(objects)
        return existing(self._folder, re.findall(r"(?m)^    (.+)", listing)) if is_whole else []

    def recipe(self, name: str, kind: str) -> BuildRecipe:
        recipe = self._recipe(name, kind)
        if recipe is None:
            raise InputError(f"{self._folder} has no target {name}.{kind}. Configure it with CUB_ENABLE_TUNING=ON.")
        if kind == "variant" and not any(recipe.header in word for step in recipe.steps for word in step.words):
            raise InputError(f"{name}.variant does not take its parameters from -include {recipe.header}. Add that.")
        return recipe

    def _recipe(self, name: str, kind: str) -> BuildRecipe | None:
        target = f"{name}.{kind}"
        steps = [
            step
            for step in self._steps(self._commands(target), self._folder)
            if any(f"/{target}.dir/" in word or Path(word).name == target for word in step.after("-o"))
        ]
        recipe = BuildRecipe(steps, f"{target}.h")
        return recipe if recipe.sources() else None

    def _commands(self, target: str) -> list[str]:
        """Return the command lines that the build tool would run for a target, without running any."""
        if self._generator == "Ninja":
            return run_program([self._tool, "-t", "commands", target], self._folder).log.splitlines()
        for line in self._text(self._folder / "CMakeFiles" / "TargetDirectories.txt").splitlines():
            if Path(line).name == f"{target}.dir":
                place = os.path.relpath(os.path.realpath(line), os.path.realpath(self._folder))
                command = [self._tool, "-n", "-B", "-k", "-f", f"{place}/build.make", f"{place}/build"]
                return run_program(command, self._folder).stdout.decode(errors="replace").splitlines()
        return []

    def _steps(self, lines: Iterable[str], start: Path) -> Iterator[BuildStep]:
        for line in lines:
            folder = start
            for words in _chain(line):
                if words[0] == "cd":
                    folder = folder / words[-1]
                elif words[1:3] == ["-E", "cmake_link_script"]:
                    yield from self._steps(self._text(folder / words[3]).splitlines(), folder)
                else:
                    yield BuildStep(folder, list(self._without_response_files(words, folder)))

    def _without_response_files(self, words: Iterable[str], folder: Path) -> Iterator[str]:
        """Replace each `@file` by its words, so that the paths in it can be redirected for each variant."""
        rest = iter(words)
        for word in rest:
            if word == "--options-file":
                yield from shlex.split(self._text(folder / next(rest)))
            elif word.startswith("@") and os.path.isfile(folder / word[1:]):
                yield from shlex.split(self._text(folder / word[1:]))
            else:
                yield word


def _chain(line: str) -> list[list[str]]:
    """Return the commands that `&&` joins.

    >>> _chain(r'cd "a b" && cc -Wl,-rpath,\\$ORIGIN')
    [['cd', 'a b'], ['cc', '-Wl,-rpath,$ORIGIN']]
    """
    try:
        words = shlex.split(line)
    except ValueError:  # a message of the build tool
        return []
    commands: list[list[str]] = [[]]
    for word in words:
        if word == "&&":
            commands.append([])
        else:
            commands[-1].append(word.replace("\\$", "$"))
    return [command for command in commands if command]
