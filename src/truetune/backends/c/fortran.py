"""A Fortran procedure, built by gfortran and tuned on the CPU as a C function is."""

import functools
import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from truetune.backends.c.backend import CBackend, HostKernel
from truetune.backends.c.fortran_interface import check_arguments, find_interface
from truetune.backends.compiled import Unit
from truetune.cases.job import Job
from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Device, Runner
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.trial import Failure, Status
from truetune.core.workload import Workload
from truetune.keys.digest import digest
from truetune.toolchain.flags import Flag, definitions
from truetune.toolchain.host_compiler import FORTRAN_SUFFIXES, CompiledLibrary, Compiler
from truetune.toolchain.outside import Outside
from truetune.toolchain.sources import Sources
from truetune.workers.reaper import scratch_folder

_INCLUDE = re.compile(r"""(?im)^\s*include\s*["']([^"'\n]+)["']""")
_USE = re.compile(r"(?im)(?:^|;)\s*use\b\s*(?:,\s*\w+\s*)?(?:::)?\s*(\w+)")
# gfortran prints an error's place and its text some lines apart. The groups are those two.
_ERROR = re.compile(r"(?m)^(\S.*:\d+:\d+:)\n(?:.*\n)*?(?:Fatal )?Error: (.*)")
# The group is code that may hold a "!": a preprocessor line, a string, fixed form's continuation mark, or a directive.
_COMMENT = re.compile(r"""(?m)(^[ \t]*#(?:.*\\\r?\n)*.*|"[^"\n]*"|'[^'\n]*'|^ {5}!|!\w*\$)|!.*""")


class _FortranSources(Sources):
    def _without_comments(self, text: str) -> str:
        return _COMMENT.sub(lambda match: match[1] or "", text)


class FortranUnit(Unit):
    """Its arguments are compared with what the compiler reports, so the text is not searched for them."""

    _sources_type = _FortranSources

    def _check(self, code: str, case: Case) -> dict[str, str]:
        return {}

    def _may_return(self, code: str, case: Case) -> bool:
        name = self.bare_name(self.sample, case.workload)
        is_subroutine = re.search(rf"(?i)\bsubroutine\s+{re.escape(name)}\b", code)
        return not is_subroutine and bool(re.search(r"(?i)function", code))

    def _snapshot(self, flags: Sequence[Flag], text: bytes | None) -> Sources:
        """Add what `include` and `use` lines name, which the preprocessor knows nothing of."""
        sources, seen = super()._snapshot(flags, text), set[Path]()
        sources.add(flag.path for flag in flags if flag.path and _is_fortran(flag))
        while new := sources.files.keys() - seen:
            seen |= new
            code = "\n".join(os.fsdecode(sources.files[path]) for path in new)
            names = [*_INCLUDE.findall(code), *(f"{name.lower()}.mod" for name in _USE.findall(code))]
            folders = dict.fromkeys([*(path.parent for path in new), sources.main.parent, *sources.folders])
            own = {f"{name.lower()}.mod" for name in re.findall(r"(?im)^\s*module\s+(\w+)", sources.code())}
            paths = (folder / name for folder in folders for name in names if name not in own)
            sources.add(path for path in paths if path.is_file())
        return sources


def _is_fortran(flag: Flag) -> bool:
    return bool(flag.path and not flag.text and flag.path.suffix.lower() in FORTRAN_SUFFIXES)


class _Outside(Outside):
    def _headers(self, flags: Sequence[Flag]) -> list[Path]:
        return []

    def _libraries(self, flags: Sequence[Flag]) -> list[Path]:
        found = super()._libraries([each for each in flags if not _is_fortran(each)])
        return [path for path in found if not path.name.startswith(("libgfortran", "libquadmath"))]


class FortranBackend(CBackend):
    kind = "FortranBackend"
    _unit_type, _outside_type = FortranUnit, _Outside

    def __init__(self, kernel: HostKernel, job: Job, cases: Sequence[Case]) -> None:
        super().__init__(kernel, job, cases)
        self._c_compiler, unit = Compiler(None, "c"), self._unit
        distinct = {unit.build_key(unit.sample, case.workload): case.workload for case in cases}
        parsed = {key: self._parse(each) for key, each in distinct.items()}
        for case in cases:
            checked = parsed[unit.build_key(unit.sample, case.workload)]
            if not checked.failed:
                entry, file = unit.entry(unit.sample, case.workload), unit.sources.main.name
                doubts = check_arguments(
                    case, find_interface(checked.report, entry, file).dummies, f"{entry} in {file}"
                )
                self.notices = list(dict.fromkeys([*self.notices, *doubts]))
            elif "-fdump-fortran-original" in checked.log:
                raise InputError(
                    f"{self._compiler.command[0]} is not gfortran, which truetune needs to read an interface."
                )

    def _refuse_misfits(self, case: Case) -> None:
        """`__init__` does this, once the compiler has reported the interface."""

    def build_key(self, config: Config, workload: Workload, device: Device) -> str:
        return self._unit.build_key(config, workload)

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        unit = self._unit
        library = self._compile(config, workload, self._outside.run_paths, unit.sources_for(config, workload).unpack())
        self._outside.files.refuse_if_edited()
        if library.crash:
            return Failure(Status.BUILD_FAILED, library.crash, may_be_outside=True)
        if library.failed:
            return unit.failure(_ERROR.sub(r"\1 error: \2", library.log), ".")
        try:
            interface = find_interface(library.report, unit.entry(config, workload), unit.sources.main.name)
        except InputError as error:
            return Failure(Status.BUILD_FAILED, str(error))
        usage = {"stack_bytes": library.stack_bytes}
        return Artifact(digest(library.code, interface.symbol), library.code, usage, {"interface": interface})

    def _parse(self, workload: Workload) -> CompiledLibrary:
        """Have gfortran report on the sample. This runs in the tuner, so it uses a folder that a kill cannot leave."""
        with scratch_folder() as root:
            self._unit.sources_for(self._unit.sample, workload).write_to(Path(root))
            return self._compile(self._unit.sample, workload, ["-fsyntax-only"], Path(root))

    def _compile(self, config: Config, workload: Workload, more: Sequence[str], root: Path) -> CompiledLibrary:
        """Other Fortran files among the flags come first, since the kernel may use their modules."""
        unit, sources = self._unit, self._unit.sources_for(config, workload)
        flags = unit.flags(config, workload)
        files = [f".{path}" for path in (*(each.path for each in flags if _is_fortran(each)), sources.main)]
        words = ["-cpp", "-ffree-line-length-none", "-fdump-fortran-original", f"-I.{sources.main.parent}"]
        words += [*definitions(unit.macros(config)), *(each.spelled(".") for each in flags if not _is_fortran(each))]
        return self._compiler.build_fortran([*files, *words, *more], root, self._outside.variables("."))

    def warm(self, device: Device) -> None:
        from truetune.backends.harness import load_harness

        load_harness(self._c_compiler)

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]:
        from truetune.backends.c.fortran_launcher import FortranLauncher

        return self._open(self._c_compiler, case, functools.partial(FortranLauncher, compiler=self._c_compiler))
