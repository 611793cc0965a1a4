"""What a C build reads outside the snapshot of its sources, as the compiler and the linker list it.

The headers and libraries of the language itself are left out. They belong to the compiler, and a job that reads nothing
else has the same key on every machine.
"""

import os
import re
import shlex
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from truetune.core.notices import Kind, Notice
from truetune.core.paths import tidy
from truetune.core.trial import Status
from truetune.toolchain.flags import Flag, definitions, folders_in, paths
from truetune.toolchain.includes import files_in_makefile
from truetune.toolchain.sources import Sources
from truetune.toolchain.watched import WatchedFiles
from truetune.workers.programs import Ending, compiler_crash, run_program
from truetune.workers.reaper import scratch_folder

_STANDARD_NAME = (
    r"(sys|bits|gnu|asm|asm-generic|linux|arpa|net|netinet)/.*|(std(arg|bit|bool|def|int|io|lib|atomic|c-predef)|aio|alloca"
    r"|assert|byteswap|complex|ctype|dirent|dlfcn|endian|err|errno|execinfo|fcntl|features[\w-]*|fenv|float|getopt|iconv"
    r"|inttypes|langinfo|libgen|libintl|limits|locale|malloc|math|memory|netdb|nl_types|omp|poll|pthread|regex|sched"
    r"|semaphore|setjmp|signal|spawn|strings?|syscall|termios|tgmath|threads|time|uchar|ucontext|unistd|wchar|wctype"
    r"|\w*intrin|arm_\w+)\.h"
)
_STANDARD_HEADER = re.compile(
    rf".*/(lib\w*/(gcc[\w-]*|clang)/.*/include[\w-]*|include/([\w-]+/)?c\+\+)/.*"
    rf"|.*/usr/include/(\w+-linux-\w+/)?({_STANDARD_NAME})"
)
_STANDARD_LIBRARY = re.compile(
    r"(g?crt|Scrt|ld-|ld64\.|clang_rt\.|libclang_rt\.).*|lib(c|c_nonshared|m|mvec|mvec_nonshared|dl|rt|pthread|gcc|gcc_s|gcc_eh|gcov"
    r"|stdc\+\+|stdc\+\+_nonshared|c\+\+|c\+\+abi|unwind|atomic|g?omp|ssp_nonshared|(a|ub|t)san)(-[\d.]+)?\.(a|so[.\d]*)"
)
_NAMES_NO_FILE = re.compile(r"-[DUOgm].*|-std=.*|-W(?![lpa],).*|-f(?!use-ld).*|--param.*|[\w-]+=\d+", re.DOTALL)
_LIMIT_S = 20.0


class CompilerInputs(NamedTuple):
    """What a job gives its compiler."""

    sources: Sources
    flag_lists: Sequence[Sequence[Flag]]  # of configs that may lead to different files
    macros: Mapping[str, str]  # of one config
    search_paths: Mapping[str, Sequence[Path]]  # the folders in variables such as CPATH


class Outside:
    """Has the compiler and the linker list the files that they read, and adds the user's headers to the snapshot.

    They are asked once for each list of flags that could lead to other files.

    `compiler` is a `host_compiler.Compiler`. A subclass may say how to ask another kind.
    """

    def __init__(self, compiler: Any, build: CompilerInputs) -> None:
        self._compiler, self._build = compiler, build
        self._library_path = folders_in("LIBRARY_PATH")
        self.notices: list[Notice] = []
        self._unlisted: list[str] = []  # a random word for the key, if the compiler could not list the files
        distinct: dict[tuple[Flag, ...], Sequence[Flag]] = {}
        for flags in build.flag_lists:
            distinct.setdefault(tuple(f for f in flags if f.path or not _NAMES_NO_FILE.fullmatch(f.text)), flags)
        with ThreadPoolExecutor(4) as threads:
            listings = [threads.map(ask, distinct.values()) for ask in (self._headers, self._libraries)]
            self.added_flags = self._added_flags()
            headers, libraries = ([path for listed in each for path in listed] for each in listings)
        sources = build.sources
        headers = [path for path in headers if tidy(path) not in sources.files]
        sources.add(path for path in headers if any(map(path.is_relative_to, (sources.main.parent, *sources.folders))))
        named = [path for flags in distinct for path in paths(flags, "input") if path.is_file()]
        read = [*(path for path in map(tidy, headers) if path not in sources.files), *libraries, *named]
        self.files = WatchedFiles(path for each in read for path in (each, *_members(each)))
        shared = sorted({str(path.parent) for path in (*libraries, *named) if ".so" in path.suffixes})
        self.run_paths = [word for folder in shared for word in ("-Xlinker", "-rpath", "-Xlinker", folder)]

    def identity(self) -> list[object]:
        """Return what to hash for these inputs, as the calling machine has them. It is empty if there are none."""
        files = [(path.name, hashed) for path, hashed in self.files.hashes().items()]
        return [*self.run_paths, *files, *self.added_flags, *self._unlisted]

    def variables(self, root: str) -> dict[str, str]:
        """Return the search paths as they were when the job began, with headers taken from the snapshot at `root`."""
        listed = {
            name: [Flag("", each, "folder") for each in folders] for name, folders in self._build.search_paths.items()
        }
        listed["LIBRARY_PATH"] = [Flag("", each, "input") for each in self._library_path]
        return {name: os.pathsep.join(each.spelled(root) for each in flags) for name, flags in listed.items() if flags}

    def _headers(self, flags: Sequence[Flag]) -> list[Path]:
        """List what the sample config includes, with every header that another config might."""
        sources, main = self._build.sources, self._build.sources.main
        others = [name for name in sorted(sources.elsewhere) if not re.fullmatch(rf"\w+|{_STANDARD_NAME}", name)]
        text = f"{os.fsdecode(sources.files[main])}\n" if sources.is_generated else f'#include "{main.name}"\n'
        text += "".join(f'#if __has_include("{name}")\n#include "{name}"\n#endif\n' for name in others)
        with scratch_folder() as scratch:
            listing = self._ask(scratch, text, [*definitions(self._build.macros), *self._header_words(flags)])
            return [path for path in _listed(listing.stdout, scratch) if not self._is_compilers(path)]

    def _header_words(self, flags: Sequence[Flag]) -> list[str]:
        words = [flag.spelled("") for flag in flags if flag.text not in ("-MD", "-MMD", "-Wfatal-errors")]
        return [f"-iquote{self._build.sources.main.parent}", *words, "-M", "-MG", "-MP"]

    def _link_words(self, flags: Sequence[Flag]) -> list[str]:
        return [flag.spelled("") for flag in flags]

    def _is_compilers(self, header: Path) -> bool:
        return bool(_STANDARD_HEADER.fullmatch(str(tidy(header))))

    def _libraries(self, flags: Sequence[Flag]) -> list[Path]:
        """List what the linker opens. It opens the same libraries and scripts whatever the code, so link none."""
        words = self._link_words([flag for flag in flags if flag.kind != "source" and not flag.text.startswith("-D")])
        words += ["-w", "-shared", "-fPIC", "-o", "probe.so", "-lm"]
        with scratch_folder() as scratch:
            self._ask(scratch, "extern int unused;\n", [*words, "-Wl,--dependency-file=read"])
            if (file := Path(scratch, "read")).exists():
                listing = file.read_bytes()
            else:  # the link failed, or the linker is older than that option
                listing = self._ask(scratch, "extern int unused;\n", [*words, "-Wl,-t"]).stdout.replace(b"\n", b":\n")
            own = paths(flags, "input")
            read = map(tidy, _listed(listing, scratch))
            return [path for path in read if path.parent in own or not _STANDARD_LIBRARY.fullmatch(path.name)]

    def _ask(self, scratch: str, text: str, words: Sequence[str]) -> Ending:
        """Run the compiler on a text. If it cannot answer, make this run's key unlike any other."""
        file = Path(scratch, "probe.cpp" if self._compiler.cplusplus else "probe.c")
        file.write_text(text, errors="surrogateescape")
        command = [*self._compiler.command, file.name, *words]
        variables = self.variables("") | {"LC_ALL": "C", "TMPDIR": scratch}  # a killed compiler leaves its files there
        for _ in range(2):  # a compiler that crashed gets a second try
            ending = run_program(command, Path(scratch), _LIMIT_S, variables)
            if ending.failure and ending.failure.status is Status.TIMEOUT:
                break
            if not (ending.failure and compiler_crash(ending.status or 0, ending.log)):
                return ending
        self._unlisted = [uuid.uuid4().hex]
        self.notices = [Notice(Kind.FILES_UNLISTED)]
        return ending

    def _added_flags(self) -> list[str]:
        """Return the options that a wrapper gives the real compiler, perhaps from a variable or another file."""
        command = self._compiler.command
        with open(command[0], "rb") as file:
            if file.read(2) != b"#!" and len(command) == 1:
                return []
        driver, words = _plan(command)
        plain = {word for each in {driver, self._compiler.usual} for word in _plan([each])[1]}
        return [word for word in words if word not in plain]


def _plan(command: Sequence[str]) -> tuple[str, list[str]]:
    """Return the real compiler behind a command, and the options that it would give its first stage."""
    asked = [*command, "-###", "-fsyntax-only", "-xc", os.devnull]
    printed = run_program(asked, Path("/"), _LIMIT_S, {"LC_ALL": "C"}).log
    stages = re.findall(r'(?m)^ "?([^\s"]+)"? (.*-fsyntax-only.*)', printed)
    if not stages:
        return command[0], []
    gcc = re.search(r"(?m)^COLLECT_GCC=(.*)", printed)
    return gcc[1] if gcc else stages[0][0], shlex.split(stages[0][1])


def _listed(rules: bytes, scratch: str) -> list[Path]:
    return [path for path in files_in_makefile(rules, Path(scratch)) if not tidy(path).is_relative_to(scratch)]


def _members(path: Path) -> Iterator[Path]:
    """Yield the object files of a thin archive, which holds only their names."""
    with path.open("rb") as file:
        if file.read(8) == b"!<thin>\n":
            yield from (path.parent / os.fsdecode(name) for name in re.findall(rb"(?m)^(.+)/$", file.read()))
