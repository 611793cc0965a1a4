"""A C or C++ function, or a Fortran procedure, tuned on the CPU."""

import copy
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from truetune.backends.c.backend import CBackend, HostKernel
from truetune.backends.compiled import Flags, Name, PathLike, Source
from truetune.cases.job import Job
from truetune.core.arguments import Case
from truetune.core.backend import Backend
from truetune.core.errors import InputError, suggest
from truetune.space.reach import sample_of
from truetune.toolchain.host_compiler import FORTRAN_SUFFIXES
from truetune.toolchain.sources import without_comments

_SUFFIXES = {"c": ".c", "c++": ".cpp", "fortran": ".F90"}
_FORTRAN = re.compile(r"(?im)^\s*end\s*(subroutine|function|module)\b|^\s*subroutine\s+\w")
_CPLUSPLUS = re.compile(r'extern\s*"C"|::|\b(template|namespace|constexpr|class|using)\b|#\s*include\s*<\w+>')


class CKernel(HostKernel):
    """A function in C or C++, or a procedure in Fortran. Parameters are macros.

    Args:
        path: the source file, or a function of the parameters and axes that returns the source.
        name: the function. In a template's arguments, as in `"blur<float, TILE>"`, parameters and workload
            axes stand for their values.
        flags: compiler flags, after `-O3`; or a function of the parameters and the workload that returns them.
        include: folders to search for headers.
        compiler: the command. By default `$CC`, `$CXX` or `$FC`, else the system's.
        language: by default, C for a `.c` file, Fortran for `.f90` and the like, and else C++. Source from a
            function is told by its keywords.
    """

    def __init__(
        self,
        path: Source,
        name: Name,
        *,
        flags: Flags = (),
        include: PathLike | Iterable[PathLike] = (),
        compiler: str | None = None,
        language: Literal["c", "c++", "fortran"] | None = None,
    ) -> None:
        super().__init__(path, name, flags, include)
        if language is not None and str(language).lower() not in _SUFFIXES:
            raise InputError(f"language cannot be {language!r}. {suggest(str(language), _SUFFIXES)}")
        self.compiler = compiler
        if language:
            self.language = language.lower()
        elif self.generator:
            self.language = ""  # `backend` tells it from the text
        elif self.path.suffix.lower() in FORTRAN_SUFFIXES:
            self.language = "fortran"
        else:
            self.language = "c" if self.path.suffix == ".c" else "c++"

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        kernel = copy.copy(self)
        if self.generator:
            kernel.language = self.language or _language_of(self.generated(sample_of(job.space), cases[0].workload))
            kernel.path = self.path.with_suffix(_SUFFIXES[kernel.language])
        if kernel.language != "fortran":
            return CBackend(kernel, job, cases)
        from truetune.backends.c.fortran import FortranBackend

        return FortranBackend(kernel, job, cases)


def _language_of(source: bytes) -> str:
    """Return the language of generated source, by its keywords.

    >>> _language_of(b"subroutine f(x)\\nreal :: x\\nend"), _language_of(b"template <int N> void f() {} // class")
    ('fortran', 'c++')
    """
    code = without_comments(source.decode(errors="replace"))
    if _FORTRAN.search(code):
        return "fortran"
    return "c++" if _CPLUSPLUS.search(code) else "c"
