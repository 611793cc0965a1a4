"""What compiled kernels share: a source file whose parameters are macros."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from truetune.backends.entry import PLACE
from truetune.cases.job import Job
from truetune.core.arguments import Case, Role
from truetune.core.calls import call, names_taken, resolve
from truetune.core.config import Config, as_macro
from truetune.core.errors import InputError, kind_of, suggest
from truetune.core.notices import Kind, Notice
from truetune.core.paths import locate, locate_all
from truetune.core.text import printable
from truetune.core.trial import Cause, Failure, Status
from truetune.core.workload import Workload
from truetune.keys.digest import digest
from truetune.space.ranges import parse_ranges
from truetune.space.reach import sample_of
from truetune.space.space import Space
from truetune.toolchain.flags import Flag, folders_in, parse_flags, paths
from truetune.toolchain.outside import CompilerInputs
from truetune.toolchain.parameter_use import IDENTIFIER, assigned, hidden_macros, idle_parameters, template_parameters
from truetune.toolchain.prototype import Declared, check_arguments, find_prototype
from truetune.toolchain.sources import Sources, read_source

PathLike = str | os.PathLike[str]
Source = PathLike | Callable[..., str]
Flags = str | Sequence[str] | Callable[..., Sequence[str]]
Name = str | Callable[..., str]

_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
VALUES_TRIED = 256  # of each parameter, by checks that come before any build


class SourceKernel:
    """A kernel whose source is a file, or the text that a `generator` function returns.

    Generated source gets a `path` beside the job, for includes and messages. No file is written there.
    """

    suffix = ".cu"  # of the path of generated source

    def __init__(self, path: Source, name: Name, flags: Flags, include: PathLike | Iterable[PathLike]) -> None:
        self.generator: Callable[..., str] | None = None
        if callable(path):
            self.generator, path = path, f"generated-source{self.suffix}"
        if not isinstance(path, str | os.PathLike) or re.search(r"\)\s*\{.*\}", str(path), re.DOTALL):
            raise InputError(
                "a kernel's first argument is the path of its source. "
                "Save the code in a file, or give a function that returns it, such as lambda: text."
            )
        self.path, self.base = locate(path), locate(".")
        is_missing = not (self.generator or os.path.exists(self.path))
        if isinstance(name, os.PathLike | str) and is_missing and os.path.isfile(locate(name)):
            raise InputError(f"a kernel takes its file first and its name second, not ({str(path)!r}, {str(name)!r}).")
        if not (isinstance(name, str) or callable(name)):
            raise InputError(f"a kernel's name must be a string, or a function that returns one, not {kind_of(name)}.")
        self.entry, self.flags = name, flags
        self.name = name if isinstance(name, str) else self.path.stem
        self.include = locate_all(include, "include")
        self._text()  # refuses a file that cannot be read
        for folder in self.include:
            if not os.path.isdir(folder):
                raise InputError(f"the include folder {folder} does not exist. Paths are relative to the job's file.")

    def short_names(self) -> dict[str, str]:
        return {each.macro: each.short for each in parse_ranges(self._text(), str(self.path))}

    def space(self) -> Space:
        ranges = parse_ranges(self._text(), str(self.path))
        if self.generator:
            raise InputError("a job whose source comes from a function needs a space. Give space=tt.Space(...).")
        if not ranges:
            raise InputError(f"the job has no space, and {self.path} has no %RANGE% lines. Give space=tt.Space(...).")
        return Space({each.macro: each.values for each in ranges})

    def _text(self) -> str:
        return "" if self.generator else read_source(self.path).decode(errors="replace")

    def generated(self, config: Config, workload: Workload) -> bytes:
        assert self.generator is not None
        if not isinstance(text := call(self.generator, config | workload.values, "the source's function"), str):
            raise InputError(f"the source's function must return text, not {kind_of(text)}, as for {config.label}.")
        return text.encode(errors="replace") + b"\n"


def _require_macros(space: Space) -> None:
    """Refuse a parameter whose name or value no macro can have."""
    for name, values in space.parameters.items():
        if not IDENTIFIER.fullmatch(name):
            raise InputError(f"the parameter {name!r} cannot be a macro. Use letters, digits and underscores.")
        for value in values[:VALUES_TRIED]:
            if isinstance(value, str) and "\0" in value:
                raise InputError(f"the parameter {name} has the value {value!r}, but a macro cannot hold a NUL.")


class Unit:
    """A kernel's sources as they were when the job began, and how each config is spelt to the compiler."""

    _sources_type = Sources

    def __init__(self, kernel: SourceKernel, job: Job, cases: Sequence[Case], settings: Sequence[Any] = ()) -> None:
        """`settings` are the kernel's other settings, such as its grid, which may use a parameter too."""
        self.kernel = kernel
        self.sample = sample_of(job.space)
        self._flag_files: dict[Path, bytes] = {}
        sampled = [self.flags(self.sample, case.workload) for case in cases]
        sampled += self._flags_of_other_configs(job.space, cases[0].workload)
        self.flag_lists = list(dict.fromkeys(map(tuple, sampled)))  # the sample's come first
        flags = list(dict.fromkeys(flag for each in self.flag_lists for flag in each))
        self.search_paths = {name: folders for name in _SEARCH_PATHS if (folders := folders_in(name))}
        generated = kernel.generated(self.sample, cases[0].workload) if kernel.generator else None
        self.sources = self._snapshot(flags, generated)
        self._latest = self.sources
        code = self.sources.code()
        _require_macros(job.space)
        taken = names_taken(kernel.generator, self.sample | cases[0].workload.values, "") if kernel.generator else []
        self._no_macros = template_parameters(self.sources.own_code()) | assigned(taken, code)
        others = [name for name in job.space.parameters if name not in taken]
        self.notices = list(idle_parameters(self.sources, others, [kernel.entry, kernel.flags, *settings]))
        self.notices += hidden_macros(self.sources, self._no_macros.intersection(others), [kernel.entry, kernel.flags])
        self.declared = {case.workload.label: self._check(code, case) for case in cases}
        self.verifies = any(array.role.is_output for case in cases for array in case.arrays)
        self.returns = self._may_return(code, cases[0])
        if not self.verifies and not self.returns:
            self.notices.append(Notice(Kind.NO_OUTPUT_ARGUMENT))

    def _may_return(self, code: str, case: Case) -> bool:
        """Return whether the function may return a value, which is then an output too."""
        return False

    def _snapshot(self, flags: Sequence[Flag], text: bytes | None) -> Sources:
        from_environment = [folder for folders in self.search_paths.values() for folder in folders]
        folders = [*paths(flags, "folder"), *from_environment]
        return self._sources_type(self.kernel.path, paths(flags, "source"), folders, text)

    def sources_for(self, config: Config, workload: Workload) -> Sources:
        """Return what a config is built from. That is `sources`, unless a function gives the text."""
        latest = self._latest
        if self.kernel.generator:
            text = self.kernel.generated(config, workload)
            if text != latest.files[latest.main]:
                latest = self._latest = self.sources.with_main(text)
        return latest

    def declared_for(self, case: Case) -> dict[str, str]:
        """Return the types that the source declares for a case's scalars."""
        label = case.workload.label
        return self.declared[label] if label in self.declared else self._check(self.sources.code(), case)

    def fingerprint(self) -> str:
        """Return a hash of the snapshot, and of the order in which variables such as CPATH offer its files."""
        order = [
            (name, os.path.relpath(folder, self.kernel.path.parent))
            for name, folders in self.search_paths.items()
            for folder in folders
            if any(path != self.sources.main and path.is_relative_to(folder) for path in self.sources.files)
        ]
        return digest(self.sources.fingerprint(), order)

    def compiler_inputs(self) -> CompilerInputs:
        return CompilerInputs(self.sources, self.flag_lists, self.macros(self.sample), self.search_paths)

    def flags(self, config: Config, workload: Workload) -> list[Flag]:
        given = resolve(self.kernel.flags, config | workload.values, "flags")
        return [
            *(Flag("-I", folder, "folder") for folder in self.kernel.include),
            *parse_flags(given, self.kernel.base, self._flag_file),
        ]

    def _flag_file(self, path: Path) -> bytes:
        """Read a file of flags only once, so that an edit during a run cannot mix two versions."""
        if path not in self._flag_files:
            self._flag_files[path] = read_source(path)
        return self._flag_files[path]

    def _flags_of_other_configs(self, space: Space, workload: Workload) -> Iterator[list[Flag]]:
        """Vary each parameter that the flags depend on, to find the files that only some configs use."""
        if not callable(self.kernel.flags):
            return
        for name in names_taken(self.kernel.flags, self.sample | workload.values, "flags"):
            for value in space.parameters.get(name, ())[:VALUES_TRIED]:
                with suppress(InputError):  # the rules may leave this config out
                    flags = self.flags(Config(self.sample | {name: value}), workload)
                    yield [flag for flag in flags if flag.kind != "source" or os.path.exists(flag.path or "")]

    def entry(self, config: Config, workload: Workload) -> str:
        """Return the kernel's name, with values in place of the parameters and axes among its template arguments."""
        values = config | workload.values
        name, bracket, arguments = str(resolve(self.kernel.entry, values, "name")).partition("<")
        spelt = re.sub(r"\{(\w+)\}|(\w+)", lambda word: as_macro(values.get(word[1] or word[2], word[0])), arguments)
        return name.strip() + bracket + spelt

    def bare_name(self, config: Config, workload: Workload) -> str:
        """Return the kernel's name without its namespace and its template arguments."""
        return self.entry(config, workload).partition("<")[0].rpartition("::")[2]

    def macros(self, config: Config) -> dict[str, str]:
        return {name: as_macro(value) for name, value in config.items() if name not in self._no_macros}

    def build_key(self, config: Config, workload: Workload) -> str:
        flags = [
            (flag.text, flag.path and os.path.relpath(flag.path, self.kernel.path.parent))
            for flag in self.flags(config, workload)
        ]
        key = digest(sorted(self.macros(config).items()), self.entry(config, workload), flags)
        return key + self.sources_for(config, workload).fingerprint() if self.kernel.generator else key

    def failure(self, log: str, root: str) -> Failure:
        """Return the failure of a build. Its detail is the first error in the compiler's output."""
        lines = [
            line.strip()
            for line in printable(log).replace(f"{root}{self.kernel.path.parent}/", "").splitlines()
            if line.strip()
        ]
        errors = [line for line in lines if re.search(r"\berror\b|undefined reference|\bfatal\b", line)]
        first = (errors or lines or ["the compiler failed without a message"])[0].replace(f"{root}/", "/")
        return Failure(Status.BUILD_FAILED, first[:500], cause=Cause.UNCALLABLE if first.startswith(PLACE) else None)

    def refuse_if_uncallable(self, failure: Failure, config: Config, workload: Workload) -> None:
        """Raise if the sample's build failed in the call that we generate, since the job's arguments are at fault."""
        if config == self.sample and failure.cause is Cause.UNCALLABLE:
            entry, cause = self.entry(config, workload), failure.detail.partition("error: ")[2]
            raise InputError(f"{entry} in {self.sources.main.name} cannot be called with the job's arguments: {cause}.")

    def _check(self, code: str, case: Case) -> dict[str, str]:
        """Refuse a missing kernel or a misfit argument list. Return the scalar types that the source declares."""
        name = self.bare_name(self.sample, case.workload)
        code = self.sources_for(self.sample, case.workload).code() if self.kernel.generator else code
        if not re.search(rf"(?<!\w){re.escape(name)}(?!\w)", code) and "##" not in code:  # a macro may build the name
            defined = re.findall(r"\bvoid\s+(?:__\w+\([^)]*\)\s*)*(\w+)\s*\(", code)
            raise InputError(f"{self.kernel.path} has no kernel named {name}. {suggest(name, defined)}")
        given = [each for each in case.parameters if each.role is not Role.CONSTANT]
        if (declared := self._prototype(code, name, case)) is None:
            return {}
        doubts = check_arguments(given, declared, f"{name} in {self.kernel.path.name}")
        self.notices += [each for each in doubts if each not in self.notices]
        pairs = zip(given, declared, strict=True)
        return {argument.name: each.dtype for argument, each in pairs if each.dtype and not each.is_pointer}

    def _prototype(self, code: str, name: str, case: Case) -> list[Declared] | None:
        """Return the function's parameters that the job's arguments must fill, where the source shows them."""
        return find_prototype(code, name)
