"""A problem's sources as files in a folder of their own, and the functions in them."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from traceback import extract_tb
from typing import Any

from truetune.backends.function.implementations import Deferred
from truetune.cases import sides
from truetune.cases.job import Job
from truetune.core.errors import InputError, MachineError
from truetune.core.faults import stop_if_raised
from truetune.core.result import Result
from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.users_code import is_users
from truetune.integrations.compare.files import InFile
from truetune.integrations.compare.task import Compare


@contextmanager
def staged(sources: Mapping[str, bytes]) -> Iterator[Path]:
    """Write sources to a temporary folder. The caller must have checked that their paths stay inside it."""
    with tempfile.TemporaryDirectory(prefix="truetune-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for path, content in sources.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        yield folder


@dataclass(frozen=True)
class Adapted(Deferred):
    """Stands for a function that takes its arguments as a problem passes them. `adapt` makes it take a job's."""

    function: Deferred
    adapt: Callable[[Callable[..., Any]], Callable[..., Any]]

    def new_side(self) -> sides.Side:
        return self.function.new_side()

    def loaded(self) -> Callable[..., Any]:
        return self.adapt(self.function.loaded())


@dataclass(frozen=True)
class EntryPoint(InFile):
    """A solution's function in Python. If it cannot be imported, the solution has failed to build."""

    def new_side(self) -> sides.Side:
        with _as_build_failure():
            return super().new_side()

    def loaded(self) -> Callable[..., Any]:
        with _as_build_failure():
            return super().loaded()


@contextmanager
def _as_build_failure() -> Iterator[None]:
    try:
        yield
    except MachineError:
        raise
    except InputError as error:
        raise CandidateError(Failure(Status.BUILD_FAILED, str(error))) from None
    except (Exception, SystemExit) as error:
        stop_if_raised(error)
        frames = [each for each in extract_tb(error.__traceback__) if is_users(each.filename)]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        detail = f"importing it raised {type(error).__name__}: {' '.join(str(error).split())[:400]}{place}"
        raise CandidateError(Failure(Status.BUILD_FAILED, detail)) from None


@contextmanager
def errors_without(folder: Path) -> Iterator[None]:
    """Have errors name staged files as their problem does, since the folder is gone by the time that they are read."""
    try:
        yield
    except MachineError:
        raise
    except InputError as error:
        raise InputError(str(error).replace(f"{folder}/", "")) from None


def details_without(folder: Path, compare: Compare) -> Compare:
    """Return a `compare` that leaves the folder out of the details of failures, as `errors_without` does for errors."""

    def shortened(each: Any) -> Any:
        return replace(each, detail=each.detail.replace(f"{folder}/", ""))

    async def compare_and_shorten(job: Job) -> Result:
        result = await compare(job)
        return replace(result, trials=list(map(shortened, result.trials)), picks=list(map(shortened, result.picks)))

    return compare_and_shorten
