"""A task of GPU MODE, as the old side of a comparison."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from truetune.backends.function.criterion import Criterion, FinishedCall, Judgement
from truetune.cases import sides
from truetune.cases.returned import named_returns
from truetune.cases.trees import arrays_in, substituted
from truetune.core.arguments import Scratch
from truetune.core.config import Config
from truetune.core.errors import InputError, placed
from truetune.core.faults import lacks_memory, stop_if_raised
from truetune.core.result import Result
from truetune.core.workload import Workload
from truetune.formats.problems.gpu_mode import REFERENCE, GpuModeTask, Keywords, read_task
from truetune.integrations.compare.files import File, Files, InFile
from truetune.integrations.compare.python_files import variables_of
from truetune.integrations.compare.task import Compare, CompareSetup, Task, named
from truetune.integrations.problems.inputs import poisoned
from truetune.integrations.problems.judging import ProblemJudge, distinct_workloads
from truetune.integrations.problems.staging import Adapted, EntryPoint, details_without, errors_without, staged

_FUNCTIONS = "generate_input", "ref_kernel", "check_implementation"
_UNFILLED = torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty
_SEED_STEP = 1009  # between further cases. A task may use the seeds just after its own


@contextmanager
def gpu_mode_task(setup: CompareSetup) -> Iterator[Task]:
    path, _ = named(setup.old, setup.folder)
    task = read_task(path)
    with (
        staged({name: _source(source) for name, source in task.files.items()}) as folder,
        errors_without(folder),
        closing(Files([folder / REFERENCE], _FUNCTIONS, first_is_callers=True)) as files,
    ):
        reference = files[folder / REFERENCE]
        with placed(path):
            variables_of(reference)
            for name in _FUNCTIONS:
                reference.member(name)
        yield _GpuMode(setup, task, files, reference)


class _GpuMode(Task):
    """The benchmarks are timed, and the tests only checked."""

    def __init__(self, setup: CompareSetup, task: GpuModeTask, files: Files, reference: File) -> None:
        self._old, self._folder, self._files = setup.old, setup.folder, files
        benchmarks, tests = (task.benchmarks, task.tests) if task.benchmarks else (task.tests, ())
        timed = distinct_workloads(_unseeded(benchmarks), "benchmark", range(len(benchmarks)))
        checked = tuple(Workload(Config({"test": index, **each})) for index, each in enumerate(_unseeded(tests)))
        keywords = dict(zip((each.label for each in (*timed, *checked)), (*benchmarks, *tests), strict=True))
        self._judge = ProblemJudge(
            setup,
            Adapted(InFile(reference, "ref_kernel"), _called_with_data),
            _TasksCheck(reference),
            workloads=timed,
            check_on=checked,
            arguments=_Arguments(reference, keywords, setup.overwrite_inputs),
        )

    async def judge(self, new: str, compare: Compare) -> Result:
        path, function = named(new, self._folder)
        # It is copied away from the files beside it, since it must import the task's own task.py and utils.py.
        with staged({path.name: _source(path)}) as folder, self._files.candidate(folder / path.name) as file:
            submission = Adapted(EntryPoint(file, function or "custom_kernel"), _called_with_data)
            return await self._judge.verdict(submission, f"{new} against {self._old}", details_without(folder, compare))


def _source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        stop_if_raised(error)
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _unseeded(cases: Sequence[Keywords]) -> list[dict[str, Any]]:
    return [{name: value for name, value in each.items() if name != "seed"} for each in cases]


def _called_with_data(function: Callable[..., Any]) -> Callable[..., Any]:
    def called(data: Any, takes_float64: bool) -> Any:
        def plain(value: Any) -> Any:
            if type(value) is not torch.Tensor:
                return value
            value = value.detach() if value.requires_grad else value
            # A reference may compute in float64 to be exact, and its check then takes either type.
            return value.float() if value.dtype is torch.float64 and not takes_float64 else value

        return _mapped(plain, function(data))

    return called


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Return containers of the same plain kinds, with a change to each value that they hold, in order."""
    if isinstance(value, dict):
        return {name: _mapped(change, each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        changed = [_mapped(change, each) for each in value]
        return changed if isinstance(value, list) else tuple(changed)
    return None if value is None else change(value)


class _PoisonedEmpty(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Fills what `torch.empty` gives, so that a case is the same each time, and its empty tensors can be recognised."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        made = function(*arguments, **(keywords or {}))
        return poisoned(made) if function in _UNFILLED else made


@dataclass(frozen=True)
class _Arguments:
    reference: File
    keywords: Mapping[str, Keywords]  # of `generate_input`, by the workload's label
    may_overwrite: bool
    library: ModuleType = torch  # shows that this needs a worker which has imported torch

    def __call__(self, seed: int = 0, **values: Any) -> dict[str, Any]:
        keywords = dict(self.keywords[Workload(Config(values)).label])
        if type(keywords.get("seed")) is int:
            keywords["seed"] += _SEED_STEP * seed
        torch.manual_seed(seed)
        with _PoisonedEmpty():
            data = self.reference.member("generate_input")(**keywords)
        tensors = _tensors_in(data)
        returned, returned_in = self._returned(data)
        marked = {}
        for index, each in enumerate(tensors):
            is_written = self.may_overwrite or index in returned_in or _is_blank(each)
            marked[id(each)] = Scratch(each) if is_written else each
        return {
            "data": substituted("data", data, marked),
            "takes_float64": any(each.dtype is torch.float64 for each in tensors),
            "returned": returned,
        }

    def _returned(self, data: Any) -> tuple[Any, set[int]]:
        """Return how the reference nests its outputs, and which of the tensors in `data` it returns them in."""
        copied, ref_kernel = copy.deepcopy(data), self.reference.member("ref_kernel")
        tensors = _tensors_in(copied)
        versions = [each._version for each in tensors]
        with sides.as_reference(ref_kernel):
            returned = ref_kernel(copied)
        places = {_place(each) for each in _tensors_in(returned)}
        written = [index for index, each in enumerate(tensors) if each._version != versions[index]]
        indices = {index for index in written if _place(tensors[index]) in places}
        return _mapped(lambda _: "output", returned), indices


def _tensors_in(value: Any) -> list[Any]:
    return [each.value for each in arrays_in("", [value]).values() if isinstance(each.value, torch.Tensor)]


def _place(tensor: Any) -> int:
    address: int = tensor.untyped_storage().data_ptr()
    return address


def _is_blank(tensor: Any) -> bool:
    """Return whether a tensor holds only zeros, or only what `torch.empty` left in it. It is then for an output."""
    octets = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    return not octets.any() or bool((octets == 0xFF).all())


@dataclass(frozen=True)
class _TasksCheck(Criterion):
    reference: File

    def __call__(self, call: FinishedCall) -> Judgement:
        check, outputs = self.reference.member("check_implementation"), iter(call.returned.values())
        if len(named_returns(call.arguments["returned"])) != len(call.returned):
            raise InputError("ref_kernel returns other outputs from one call to the next.")
        output = _mapped(lambda _: next(outputs).clone(), call.arguments["returned"])
        data = copy.deepcopy(call.arguments["data"])  # the check runs the reference, which may write to it
        try:
            with sides.as_reference(check):
                objection = _objection_in(check(data, output))
        except Exception as error:
            stop_if_raised(error)
            if lacks_memory(error):
                raise
            objection = f"it raised {type(error).__name__}: {error}"
        if objection is None:
            return Judgement("")
        return Judgement(f"the task's check fails: {' '.join(objection.split())[:300]}")


def _objection_in(answer: Any) -> str | None:
    """Return why `check_implementation` refuses an output, or None if it accepts it.

    It answers with a flag and a message, with a flag alone or, in older tasks, with reasons that are empty for a pass.
    """
    if isinstance(answer, tuple):
        passes, message = answer
        return None if passes else str(message)
    if isinstance(answer, bool) or str(getattr(answer, "dtype", "")) in ("torch.bool", "bool"):  # or NumPy's flag
        return None if answer else "no reason was given"
    return str(answer) if answer else None
