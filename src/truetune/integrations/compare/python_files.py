"""The forms whose sides are Python files: `file.py:function`, and KernelBench's."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from truetune.core.calls import explain
from truetune.core.errors import InputError
from truetune.core.result import Result
from truetune.core.trial import Status
from truetune.integrations.compare.files import File, Files, InFile
from truetune.integrations.compare.models import Mode, Model, model_arguments, type_named
from truetune.integrations.compare.original import Original
from truetune.integrations.compare.task import Compare, CompareSetup, Task, named
from truetune.keys.reach import Reach
from truetune.workers.guessing import import_frameworks_of

_SETTINGS = "arguments", "workloads", "check_on", "tolerance", "ranges", "operations"  # that a file may define


@contextmanager
def python_task(setup: CompareSetup, news: Sequence[str]) -> Iterator[Task]:
    old_path, old_name = named(setup.old)
    named_news = [_named_like(setup, each) for each in news]
    mode = _mode(setup)
    if old_name and mode != Mode(backward=mode.backward):
        raise InputError("--precision, --eval and --overwrite-inputs are only for files in KernelBench's form.")
    path, name = named(setup.arguments) if setup.arguments else (old_path, "")
    reference_path, reference_name = named(setup.reference) if setup.reference else (old_path, "")
    if setup.reference and not reference_name:
        raise InputError(f"--reference takes a function, as in {setup.reference}:function.")
    paths = path, old_path, reference_path
    functions = {old_name, *(each for file, each in named_news if file in paths)}
    exported = *sorted(functions), reference_name, name or "arguments", "get_inputs", "get_init_inputs"
    of_sides = {old_path, reference_path, *(file for file, _ in named_news)}
    # What the arguments' file changes holds for all sides, unless some sides are in that file and others are not.
    with closing(Files(paths, exported, first_is_callers=path not in of_sides or len(of_sides) == 1)) as files:
        inputs, defined = files[path], variables_of(files[path])
        settings = {"backward": setup.backward, **setup.job_settings()}
        if setup.reference:
            reference = files[reference_path]
            variables_of(reference)
            settings["reference"] = reference.as_its_own(reference.member(reference_name))
        if not old_name:
            if "Model" not in defined and not setup.arguments:
                old = setup.old
                raise InputError(f"{old} defines no Model. To compare functions, name them, as in {old}:function.")
            yield _Models(setup, files, Model(files[old_path], inputs, mode), settings)
            return
        if not name and "arguments" not in defined:
            raise InputError(f"{path} must define arguments(), which returns the inputs by name. Or give --arguments.")
        found = {each: defined[each] for each in _SETTINGS if each in defined and each not in functions}
        found["arguments"] = inputs.as_its_own(inputs.member(name or "arguments"))
        original = Original(InFile(files[old_path], old_name), **found | settings)
        old_side = [defined.get(old_name) if path == old_path else None, found | settings]
        yield _Functions(setup, files, original, old_side)


def _mode(setup: CompareSetup) -> Mode:
    dtype = None if setup.precision is None else type_named(setup.precision)
    return Mode(dtype, setup.is_eval, setup.overwrite_inputs, setup.backward)


class _Functions(Task):
    def __init__(self, setup: CompareSetup, files: Files, original: Original, old_side: list[Any]) -> None:
        """`old_side` holds the old side's function and settings, as far as this process has loaded them."""
        self._setup, self._files, self._original, self._old_side = setup, files, original, old_side

    def identity(self) -> str:
        return Reach(self._old_side).fingerprint

    async def judge(self, new: str, compare: Compare) -> Result:
        path, name = _named_like(self._setup, new)
        with self._files.candidate(path) as file:
            return await compare(self._original.against(InFile(file, name), f"{new} against {self._setup.old}"))


class _Models(Task):
    def __init__(self, setup: CompareSetup, files: Files, model: Model, settings: dict[str, Any]) -> None:
        self._setup, self._files, self._model = setup, files, model
        self._original = Original(model, arguments=model_arguments(model.inputs, model.mode), **settings)

    async def judge(self, new: str, compare: Compare) -> Result:
        """Judge a solution with the weights that it draws or, if it is wrong with those, with the old model's."""
        name = f"{new} against {self._setup.old}"
        with self._files.candidate(_named_like(self._setup, new)[0]) as file:
            solution = replace(self._model, solution=file)
            own = await compare(self._original.against(solution, name))
            if own.verdict != "wrong":
                return replace(own, checked=f"with its own weights, {own.checked}")
            first = own.trials[-1]
            if first.status not in (Status.WRONG, Status.UNWRITTEN):
                return own
            taken = await compare(self._original.against(replace(solution, takes_weights=True), name))
        if taken.verdict != "wrong":
            return replace(taken, checked=f"with the old model's weights (it is wrong with its own), {taken.checked}")
        second = taken.trials[-1]
        if second.status.never_finished:
            return own
        detail = f"{first.detail} With the old model's weights, it fails too: {second.detail}"
        return replace(own, trials=[*own.trials[:-1], replace(first, detail=detail)])


def _named_like(setup: CompareSetup, new: str) -> tuple[Path, str]:
    """Return a candidate's file and function. It must be named in the same form as the old side."""
    path, name = named(new, setup.folder)
    if bool(name) != bool(named(setup.old, setup.folder)[1]):
        raise InputError("give both as file.py:function, or both as files in KernelBench's form.")
    return path, name


def variables_of(file: File) -> dict[str, Any]:
    """Run a file of the old side, and return its globals. Whatever it raises becomes an `InputError`."""
    path = file.source.path
    try:
        import_frameworks_of(path)
        return file.source.variables()
    except InputError:
        raise
    except SyntaxError as error:
        line = f"line {error.lineno} of " if error.lineno else ""
        raise InputError(f"{line}{Path(error.filename or path).name}: {error.msg}.") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} cannot be run: {explain(error, depth=3)}") from None
