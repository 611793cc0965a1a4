"""A solution of SOL-ExecBench or FlashInfer: its sources, and how to build and call them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from truetune.core.errors import InputError, placed, suggest
from truetune.formats.files import brief, read_json, read_text
from truetune.formats.problems.members import Members, require_distinct_files
from truetune.formats.problems.workloads import Project

# The languages that are Python, each with the module that it needs.
_PYTHON = {
    "python": "torch",
    "pytorch": "torch",
    "triton": "triton",
    "tilelang": "tilelang",
    "cute_dsl": "cutlass",
    "cutile": "cuda.tile",
    "cudnn_frontend": "cudnn",
}
_COMPILED = "cpp", "cuda", "cuda_cpp", "cutlass", "cudnn", "cublas"
_COMPILED_SUFFIXES = ".cu", ".cpp", ".cc", ".cxx", ".c"
_SPEC_READ = "language", "languages", "entry_point", "destination_passing_style", "binding", "compile_options"
_SPEC_ONLY_DESCRIBES = "target_hardware", "dependencies"


@dataclass(frozen=True)
class Build:
    """How C++ and CUDA sources become a library that Python can load."""

    binding: str  # "torch" or "tvm-ffi"
    units: tuple[str, ...]  # the sources that are compiled
    uses_cuda: bool
    cflags: tuple[str, ...] = ()
    cuda_cflags: tuple[str, ...] = ()
    ld_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Solution:
    project: Project
    name: str
    definition: str
    sources: Mapping[str, str]  # by a path that stays inside its folder
    entry_file: str
    entry_function: str
    fills_outputs: bool  # it takes them after its inputs, and does not return them
    modules: tuple[str, ...]  # that must be installed
    build: Build | None  # None for Python


def read_solution(path: Path) -> Solution:
    with placed(path):
        return solution_from(read_json(path)[0], path.absolute().parent)


def solution_from(document: Any, folder: Path) -> Solution:
    """Return the solution in a parsed file. A source that has no content is read from `folder`."""
    found = Members(document, "the solution", ("name", "definition", "spec", "sources", "author", "description"))
    spec = Members(found.get("spec", dict), "the spec", (*_SPEC_READ, *_SPEC_ONLY_DESCRIBES))
    project, languages = _languages(spec)
    sources = _sources(found.get("sources", list), folder)
    entry = spec.get("entry_point", str)
    file, _, function = entry.partition("::")
    if not function.isidentifier():
        raise InputError(f"entry_point is {brief(entry)}. It must be a file and a function, as in kernel.py::run.")
    if (file := str(PurePosixPath(file))) not in sources:
        raise InputError(f"entry_point names {file}, which is not among the sources. {suggest(file, sources)}")
    is_python = languages[0] in _PYTHON
    if file.endswith(".py") != is_python:
        raise InputError(f"entry_point names {file}, which is not a file of the language {languages[0]}.")
    build = None if is_python else _build(spec, project, languages, list(sources))
    modules = [_PYTHON[each] for each in languages if each in _PYTHON]
    if build and build.binding == "tvm-ffi":
        modules.append("tvm_ffi")
    return Solution(
        project,
        found.get("name", str),
        found.get("definition", str),
        sources,
        file,
        function,
        spec.get("destination_passing_style", bool, True),
        tuple(modules),
        build,
    )


def _languages(spec: Members) -> tuple[Project, list[str]]:
    known = [*_PYTHON, *_COMPILED]
    if "language" in spec and "languages" in spec:
        raise InputError("the spec has both language and languages. Keep one.")
    if "language" in spec:
        return Project.FLASHINFER, [spec.choice("language", known)]
    if not (languages := spec.texts("languages")):
        raise InputError("the spec lists no languages.")
    if unknown := [each for each in languages if each not in known]:
        raise InputError(f"the language {brief(unknown[0])} is not supported. {suggest(unknown[0], known)}")
    if len({each in _PYTHON for each in languages}) > 1:
        raise InputError(f"the languages {', '.join(languages)} mix Python and C++. Keep one kind.")
    return Project.SOL, languages


def _sources(listed: list[Any], folder: Path) -> dict[str, str]:
    found = [Members(each, f"source {number}", ("path", "content")) for number, each in enumerate(listed, 1)]
    paths = [each.path_inside("path") for each in found]
    require_distinct_files(paths, "the sources")
    sources = {}
    for path, source in zip(paths, found, strict=True):
        content, file = source.get("content", str, None), folder / path
        if content is None or (not content and os.path.isfile(file)):
            content = _content_of(file, folder)
        sources[path] = content
    return sources


def _content_of(file: Path, folder: Path) -> str:
    if not os.path.isfile(file):
        raise InputError(f"the source {file.relative_to(folder)} has no content, and there is no file {file}.")
    if not file.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"the source {file.relative_to(folder)} is a link that leads out of {folder}. Copy the file.")
    with placed(file):
        return read_text(file, whole=True)


def _build(spec: Members, project: Project, languages: list[str], paths: list[str]) -> Build:
    """Choose the sources and flags as the solution's project does."""
    units = [each for each in paths if each.endswith(_COMPILED_SUFFIXES)]
    if project is Project.SOL:
        units = [each for each in units if "/" not in each]
    if not units:
        raise InputError(f"there is nothing to compile: no source ends in {', '.join(_COMPILED_SUFFIXES)}.")
    binding = spec.choice("binding", ("torch", "tvm-ffi"), "torch" if project is Project.SOL else "tvm-ffi")
    uses_cuda = any(each.endswith(".cu") for each in units) or languages == ["cuda"]
    libraries = []
    if uses_cuda and binding == "tvm-ffi":
        libraries = ["-lcuda", "-lcublas"]
    elif uses_cuda and project is Project.SOL:
        libraries = ["-lcuda"]
    options = Members(spec.get("compile_options", dict, {}), "compile_options", ("cflags", "cuda_cflags", "ld_flags"))
    optimised = ["-O3", "--use_fast_math"] if "compile_options" in spec else []
    flags = options.texts("cflags", []), options.texts("cuda_cflags", optimised), options.texts("ld_flags", libraries)
    return Build(binding, tuple(units), uses_cuda, *map(tuple, flags))
