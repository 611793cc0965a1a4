"""A definition of SOL-ExecBench or FlashInfer, as the old side of a comparison."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import PurePosixPath
from types import ModuleType
from typing import Any

import torch

from truetune.backends.function.implementations import Deferred
from truetune.core.arguments import Scratch
from truetune.core.calls import parameters_of
from truetune.core.config import Config
from truetune.core.errors import InputError, kind_of, placed
from truetune.core.result import Result
from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.workload import Workload
from truetune.formats.problems.definition import Definition, read_definition
from truetune.formats.problems.solution import Solution, read_solution
from truetune.formats.problems.traces import trace
from truetune.formats.problems.workloads import ProblemWorkload, Project, read_workloads, usual_workloads
from truetune.integrations.compare.files import File, Files, InFile
from truetune.integrations.compare.python_files import variables_of
from truetune.integrations.compare.task import Compare, CompareSetup, Task, named
from truetune.integrations.problems.extensions import Extension, require_compilers
from truetune.integrations.problems.inputs import device_for_problems, inputs_of, outputs_to_fill
from truetune.integrations.problems.judging import ProblemJudge, distinct_workloads
from truetune.integrations.problems.matching import Matching
from truetune.integrations.problems.staging import Adapted, EntryPoint, details_without, errors_without, staged
from truetune.keys.digest import digest

_REFERENCE = "_reference.py"
_OUTPUTS = "the outputs"  # the argument that holds those for a solution to fill. No input can have this name


@contextmanager
def definition_task(setup: CompareSetup) -> Iterator[Task]:
    path, _ = named(setup.old, setup.folder)
    definition = read_definition(path)
    workloads_path = setup.folder / setup.workloads if setup.workloads else usual_workloads(path, setup.old)
    workloads = read_workloads(workloads_path, definition)
    with (
        staged({_REFERENCE: definition.reference.encode()}) as folder,
        errors_without(folder),
        closing(Files([folder / _REFERENCE], ("run", definition.custom_inputs), first_is_callers=True)) as files,
    ):
        reference = files[folder / _REFERENCE]
        with placed(path):
            variables_of(reference)
        yield _Definition(setup, definition, workloads, files, reference)


class _Definition(Task):
    def __init__(
        self,
        setup: CompareSetup,
        definition: Definition,
        workloads: list[ProblemWorkload],
        files: Files,
        reference: File,
    ) -> None:
        points = [{name: each.axes[name] for name in definition.variables} for each in workloads]
        timed = distinct_workloads(points, "uuid", [each.uuid for each in workloads])
        self._definition, self._files, self._folder = definition, files, setup.folder
        self._workloads = {each.label: workload for each, workload in zip(timed, workloads, strict=True)}
        self._names: dict[str, str] = {}  # of the solutions, by what the user called them
        self._judge = ProblemJudge(
            setup,
            Adapted(InFile(reference, "run"), partial(_called_for, definition, False)),
            Matching(self._workloads),
            workloads=timed,
            arguments=_Arguments(
                definition, self._workloads, tuple(timed[0].values), reference, setup.overwrite_inputs
            ),
        )

    async def judge(self, new: str, compare: Compare) -> Result:
        path, function = named(new, self._folder)
        if function:
            self._names[new] = f"{path.stem}_{function}"
            with self._files.candidate(path) as file:
                return await self._verdict(new, EntryPoint(file, function), None, compare)
        if path.suffix == ".py":
            raise InputError(f"name the solution's function, as in {new}:run, or give its JSON file.")
        solution = read_solution(path)
        with placed(path):
            self._require_fit(solution)
        self._names[new] = solution.name
        if solution.build:
            sources = tuple((name, _encoded(text)) for name, text in solution.sources.items())
            extension = Extension(solution.build, sources, solution.entry_function)
            return await self._verdict(new, extension, solution.fills_outputs, compare)
        package, modules = _as_modules(solution)
        with staged(modules) as folder, self._files.candidate(folder / package / solution.entry_file) as file:
            entry = EntryPoint(file, solution.entry_function)
            return await self._verdict(new, entry, solution.fills_outputs, details_without(folder / package, compare))

    async def _verdict(self, new: str, function: Deferred, fills_outputs: bool | None, compare: Compare) -> Result:
        solution = Adapted(function, partial(_called_for, self._definition, fills_outputs))
        return await self._judge.verdict(solution, f"{new} against {self._definition.name}", compare)

    def _require_fit(self, solution: Solution) -> None:
        if solution.definition != self._definition.name:
            raise InputError(f"it solves {solution.definition}, not {self._definition.name}.")
        if missing := [each for each in solution.modules if not _is_installed(each)]:
            package = "apache-tvm-ffi" if missing[0] == "tvm_ffi" else missing[0]
            raise InputError(f"it needs {package}, which is not installed.")
        if solution.build:
            require_compilers(solution.build, has_gpu=device_for_problems() == "cuda")

    def traces(self, new: str, result: Result) -> list[dict[str, Any]]:
        name, solution = self._definition.name, self._names[new]
        return [trace(name, solution, self._workloads[each.label], each, result.device) for each in result.picks]


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # of the package that it is in
        return False


def _encoded(source: str) -> bytes:
    return source.encode(errors="backslashreplace")


def _as_modules(solution: Solution) -> tuple[str, dict[str, bytes]]:
    """Return the folder that holds a solution, and all its files. FlashInfer imports one as a package."""
    package = f"solution_{digest(dict(solution.sources))}" if solution.project is Project.FLASHINFER else "."
    entry = PurePosixPath(package, solution.entry_file)
    modules = {str(folder / "__init__.py"): b"" for folder in entry.parents[:-1]}
    return package, modules | {str(PurePosixPath(package, p)): _encoded(text) for p, text in solution.sources.items()}


@dataclass(frozen=True)
class _Arguments:
    definition: Definition
    workloads: Mapping[str, ProblemWorkload]  # by label
    axes: tuple[str, ...]  # that make up a label
    reference: File
    may_overwrite: bool
    library: ModuleType = torch  # shows that this needs a worker which has imported torch

    def __call__(self, seed: int = 0, **values: Any) -> dict[str, Any]:
        values = {"seed": seed, **values}  # in case an axis has that name
        workload = self.workloads[Workload(Config({name: values[name] for name in self.axes})).label]
        make = self.reference.member(self.definition.custom_inputs) if self.definition.custom_inputs else None
        torch.manual_seed(seed)
        inputs = inputs_of(self.definition, workload, make)
        if self.may_overwrite:
            inputs |= {name: Scratch(each) for name, each in inputs.items() if isinstance(each, torch.Tensor)}
        outputs = {name: Scratch(each) for name, each in outputs_to_fill(self.definition, workload).items()}
        return {**inputs, _OUTPUTS: outputs}


def _called_for(definition: Definition, fills_outputs: bool | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that takes the arguments by name, and returns the outputs by name.

    If it is not known whether `function` fills its outputs, the number of its parameters tells.
    """
    names, device = list(definition.inputs), device_for_problems()
    if fills_outputs is None:
        required = [each for each in parameters_of(function) if each.default is each.empty]
        fills_outputs = len(required) == len(names) + len(definition.outputs)

    def filling(**given: Any) -> Any:
        function(*(given[name] for name in names), *given[_OUTPUTS].values())
        return given[_OUTPUTS]

    def returning(**given: Any) -> Any:
        return _by_name(function(*(given[name] for name in names)), definition, device)

    return filling if fills_outputs else returning


def _by_name(returned: Any, definition: Definition, device: str) -> dict[str, Any]:
    """Return a function's outputs as tensors, under the definition's names."""
    outputs = definition.outputs
    if isinstance(returned, dict):
        values = [returned[name] for name in outputs if name in returned]
    else:
        values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(values) != len(outputs) or any(each is None for each in values):
        detail = f"it returns {kind_of(returned)}, which does not hold the outputs {', '.join(outputs)}."
        raise CandidateError(Failure(Status.WRONG, detail))
    named_values = dict(zip(outputs, values, strict=True))
    for name, value in named_values.items():
        if type(value) in (int, float, bool):
            named_values[name] = torch.full((), value, dtype=getattr(torch, outputs[name].dtype), device=device)
        elif type(value) is torch.Tensor and value.requires_grad:  # neither project checks gradients
            named_values[name] = value.detach()
    return named_values
