"""Building one variant of a launcher into a shared library. What no parameter changes is compiled once."""

import fcntl
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path

from truetune.backends.cuda_launcher.call import LauncherUnit
from truetune.core.backend import Artifact
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.paths import cache_folder
from truetune.core.trial import Failure, Status
from truetune.core.workload import Workload
from truetune.devices.cuda.nvrtc import architecture
from truetune.keys.digest import digest
from truetune.toolchain.cache import BuildCache
from truetune.toolchain.flags import Flag, definitions, paths
from truetune.toolchain.nvcc import Nvcc, code_for, usage_in
from truetune.toolchain.opening import opening_of, split_macros
from truetune.toolchain.outside import Outside
from truetune.toolchain.parameter_use import IDENTIFIER
from truetune.toolchain.sources import Sources
from truetune.workers.programs import Ending, compiler_crash, run_program

GUARD = files(__package__).joinpath("guard.cpp").read_text()
_WRAPPED = ["exit", *(name + each for name in re.findall(r"(?m)^WRAP\((\w+)", GUARD) for each in ("", "_ptsz"))]
# Sections let the linker drop `main`, and with it all that only `main` needs. The driver is found on loading.
_HOST = "-Xcompiler=-fPIC,-ffunction-sections,-fdata-sections"
_LINKER = ["--gc-sections", "-s", "--build-id=none", "-z", "defs", "--warn-unresolved-symbols"]
_EXPORTS = "{ global: truetune_run; local: *; };"
_UNDEFINED = re.compile(r"undefined reference to [`'](?!cu[A-Z])(.*)'")
_CHOOSES_TARGET = re.compile(r"-arch|--gpu-architecture|-gencode|--generate-code")
_RELOCATABLE = re.compile(r"-(?:rdc|-relocatable-device-code)(?:=true)?|-dlto")


def _words(nvcc: Nvcc, flags: Sequence[Flag], root: str) -> list[str]:
    """Return the user's flags as nvcc takes them, without further source files."""
    words = []
    for flag in flags:
        if flag.path and flag.text in ("-isystem", "-include"):
            words += [flag.text, flag.spelled(root).removeprefix(flag.text)]
        elif not flag.path and re.fullmatch(r"-l(?!ineinfo$|ink$|ib$|to\w*$)[\w+.-]+", flag.text):
            if flag.text != "-lcuda":  # the driver is found on loading
                words.append(nvcc.library(flag.text[2:]))
        elif not _is_source(flag) and not re.fullmatch(r"(?:-arch|--gpu-architecture)=native", flag.text):
            words.append(flag.spelled(root))
    words += [f"-Xcompiler=-idirafter{wheel}/include" for wheel in nvcc.wheels]
    words += [f"-L{folder}" for folder in nvcc.libraries]
    if not any(word.startswith(("-cudart", "--cudart")) for word in words):  # one runtime serves all variants
        words += ["-cudart=none", nvcc.library("cudart")]
    return words


def _is_source(flag: Flag) -> bool:
    return flag.kind == "source" and not flag.text


def _compiling(words: Sequence[str]) -> list[str]:
    """Leave out the files that only a link takes."""
    return [word for word in words if word[0] == "-" or not re.search(r"\.(a|o|so[.\d]*)$", word)]


class _NvccOutside(Outside):
    _compiler: Nvcc

    def _header_words(self, flags: Sequence[Flag]) -> list[str]:
        words = _compiling(_words(self._compiler, flags, ""))
        return [f"-I{self._build.sources.main.parent}", *words, "-E", "-x", "cu", "-Xcompiler=-M,-MG,-MP"]

    def _link_words(self, flags: Sequence[Flag]) -> list[str]:
        return [*_words(self._compiler, flags, ""), "-nodlink"]

    def _is_compilers(self, header: Path) -> bool:
        own = [folder for folder in self._compiler.includes if not Path("/usr/include").is_relative_to(folder)]
        return super()._is_compilers(header) or any(map(header.resolve().is_relative_to, own))

    def _added_flags(self) -> list[str]:
        return []  # `Nvcc.identify` covers a wrapper


class LibraryBuilder:
    def __init__(self, nvcc: Nvcc, unit: LauncherUnit) -> None:
        self._nvcc, self._unit = nvcc, unit
        self.outside = _NvccOutside(nvcc, unit.compiler_inputs())
        self._fingerprint = digest(unit.fingerprint(), nvcc.fingerprint, self.outside.identity())
        self._further = {}  # each further source file's opening, and the words in it and in its includes
        for flags in unit.flag_lists:
            for path in paths(filter(_is_source, flags), "source"):
                sources = Sources(path, paths((each for each in flags if each.text), "source"), unit.sources.folders)
                self._further[path] = opening_of(sources), set(IDENTIFIER.findall(sources.code()))

    def build(self, config: Config, workload: Workload, cc: str) -> Artifact | Failure:
        unit, flags = self._unit, self._unit.flags(config, workload)
        words = [f"-I.{unit.sources.main.parent}", *_words(self._nvcc, flags, "."), _HOST]
        if not any(re.match(r"-O\d|--optimize", word) for word in words):
            words.append("-O3")
        if not any(map(_CHOOSES_TARGET.match, words)):
            words.append(code_for(architecture(cc)))
        with tempfile.TemporaryDirectory(prefix="truetune-") as folder:
            outcome = self._build(config, workload, flags, words, Path(folder))
        self.outside.files.refuse_if_edited()
        if isinstance(outcome, Failure) and config == unit.sample:
            unit.refuse_if_uncallable(outcome, config, workload)
            if outcome.detail.startswith(("nvcc fatal", "init(")):
                raise InputError(f"{unit.sources.main.name} cannot be built: {' '.join(outcome.detail.split())}")
        return outcome

    def _build(
        self, config: Config, workload: Workload, flags: Sequence[Flag], words: Sequence[str], folder: Path
    ) -> Artifact | Failure:
        macros = self._unit.macros(config)
        early, late = split_macros(macros, words)
        objects = []
        for name, text, own_words in self._parts(macros, flags, words):
            if isinstance(built := self._object(folder / name, text, own_words), Failure):
                return built
            objects.append(folder / f"{name}.o")
            objects[-1].write_bytes(built.code)
        source, library = folder / "truetune_variant.cu", folder / "variant.so"
        source.write_text(self._unit.source(config, workload, late), errors="surrogateescape")
        (folder / "exports").write_text(_EXPORTS)
        linker = [*_LINKER, *(f"--wrap={name}" for name in _WRAPPED), f"--version-script={folder}/exports"]
        command: list[str | Path] = [source, *objects, *words, *definitions(early)]
        command += ["-Xptxas=-v", "-shared", "-o", library]
        if not any(map(_RELOCATABLE.fullmatch, words)):
            command.append("-nodlink")
        ending = self._run([*command, *self.outside.run_paths, "-Xlinker", ",".join(linker)])
        if failure := self._failure(ending):
            return failure
        code, reports = library.read_bytes(), ending.log.split("Compiling entry function")[1:]
        return Artifact(digest(code), code, usage_in(reports[0]) if len(reports) == 1 else {})

    def _parts(
        self, macros: Mapping[str, str], flags: Sequence[Flag], words: Sequence[str]
    ) -> Iterator[tuple[str, str, list[str]]]:
        """Yield the name, text and flags of each file that is compiled apart: the guard, and the further sources.

        A source gets only the macros that it may see, so that configs which differ in others share its object file.
        """
        yield "guard.cpp", GUARD, ["-O1", _HOST, *_host_compiler(words)]
        always, _ = split_macros(macros, words)
        for number, path in enumerate(paths(filter(_is_source, flags), "source"), 1):
            opening, mentioned = self._further.get(path, (b"", macros.keys()))
            seen = {name: value for name, value in macros.items() if name in always or name in mentioned}
            early, late = split_macros(seen, words)
            text = f'{opening.decode(errors="surrogateescape")}\n{late}#include ".{path}"\n'
            yield f"part{number}{path.suffix}", text, ["-I.", *_compiling(words), *definitions(early)]

    def _object(self, source: Path, text: str, words: Sequence[str]) -> Artifact | Failure:
        """Compile a file, or take it from the cache. Of builders that want the same one, all but the first wait."""
        scope = self._nvcc.fingerprint if text == GUARD else self._fingerprint
        key, cache = digest("object", scope, source.suffix, text, words), BuildCache()
        with _locked(key):
            if found := cache.get(key):
                return found
            source.write_text(text, errors="surrogateescape")
            if failure := self._failure(self._run([source, *words, "-c", "-o", source.with_suffix(".o")])):
                return failure
            self.outside.files.refuse_if_edited()
            cache.put(key, built := Artifact(key, source.with_suffix(".o").read_bytes()))
            return built

    def _run(self, words: Sequence[str | Path]) -> Ending:
        variables: Mapping[str, str] = self.outside.variables(".") | {"LC_ALL": "C"}
        return run_program([*self._nvcc.command, *map(str, words)], self._unit.sources.unpack(), env=variables)

    def _failure(self, ending: Ending) -> Failure | None:
        if missing := re.search(r"cannot find -l[^\s:]+", ending.log) or _UNDEFINED.search(ending.log):
            return Failure(
                Status.BUILD_FAILED, f"{missing[0][:400]}. Name each library and further source file in flags."
            )
        failure = ending.build_failure()
        if failure is None or compiler_crash(ending.status or 0, ending.log):
            return failure
        return self._unit.failure(ending.log, ".")


def _host_compiler(words: Sequence[str]) -> list[str]:
    """Return the flags that choose the host's compiler."""
    flags = "-ccbin", "--compiler-bindir"
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if before in flags or word.startswith(flags) or "allow-unsupported" in word]


@contextmanager
def _locked(key: str) -> Iterator[None]:
    """Hold one of a few locks that all processes share. Where the cache cannot be written, hold none."""
    file = None
    with suppress(OSError):
        folder = cache_folder() / "locks"
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / key[:2]).open("a")
        fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if file:
            file.close()
