"""`truetune compare`."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from truetune.cli.errors import NO_PICK, warn
from truetune.cli.flags import Flags
from truetune.core.calls import explain
from truetune.core.errors import InputError
from truetune.core.paths import similar_file

if TYPE_CHECKING:
    from truetune.core.result import Result
    from truetune.integrations.compare.models import Mode
    from truetune.workers.users_file import UsersFile

_SETTINGS = "arguments", "workloads", "check_on", "tolerance", "ranges"  # that a file may define


def compare(
    old: Annotated[str, Argument(help="file.py:function, or a KernelBench problem.")],
    new: Annotated[str, Argument(help="file.py:function, or a file that defines ModelNew.")],
    arguments: Annotated[
        str | None, Option(metavar="FILE[:FUNCTION]", help="Where `arguments` is defined. [default: OLD's file]")
    ] = None,
    reference: Annotated[
        str | None, Option(metavar="FILE:FUNCTION", help="Check both OLD and NEW against this function.")
    ] = None,
    backward: Annotated[bool, Option("--backward", help="Time the backward too, and check the gradients.")] = False,
    tolerance: Annotated[
        str | None, Option(metavar="RTOL[,ATOL]", help="The relative error that is allowed, and the absolute one.")
    ] = None,
    precision: Annotated[
        str | None, Option(metavar="fp32|fp16|bf16", help="KernelBench's form: cast the models and inputs to this.")
    ] = None,
    is_eval: Annotated[bool, Option("--eval", help="KernelBench's form: run the models in evaluation mode.")] = False,
    overwrite_inputs: Annotated[
        bool, Option("--overwrite-inputs", help="KernelBench's form: the models may write to their inputs.")
    ] = False,
    value_range: Annotated[
        tuple[float, float] | None,
        Option("--range", metavar="LEAST GREATEST", help="The values that the float inputs can hold, such as 0 inf."),
    ] = None,
    max_slowdown: Annotated[
        float | None, Option(metavar="SHARE", help="Fail if NEW is this much slower on any workload, such as 0.05.")
    ] = None,
    trial_timeout: Annotated[float | None, Option(metavar="SECONDS", help="For one call. [default: 30]")] = None,
    devices: Annotated[str | None, Option(metavar="N", help="The GPU to use. [default: the first]")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON, and nothing else.")] = False,
) -> None:
    """Check that NEW gives what OLD gives, and time both. Exits with 1 if it is wrong or too slow."""
    from truetune.cli.preloading import start_server_for_comparison

    start_server_for_comparison([_named(each)[0] for each in (old, new, arguments, reference) if each])

    from truetune.cli.output import aside, show_plainly
    from truetune.cli.runner import options_from
    from truetune.integrations import compare as comparing
    from truetune.integrations.compare.models import Mode, type_named
    from truetune.report.terminal import comparison

    options = options_from(Flags(trial_timeout=trial_timeout, devices=devices, max_slowdown=max_slowdown))
    mode = Mode(None if precision is None else type_named(precision), is_eval, overwrite_inputs, backward)
    settings: dict[str, Any] = {"trial_timeout": trial_timeout, "devices": options.devices}
    settings |= {"name": f"{new} against {old}", "backward": backward}
    if tolerance is not None:
        settings["tolerance"] = _tolerance(tolerance)
    if value_range is not None:
        settings["ranges"] = value_range
    with aside():
        result = _judged(old, new, arguments, reference, mode, settings)
    print(json.dumps(result.to_dict())) if as_json else show_plainly(comparison(result))
    for warning in result.warnings:
        warn(warning)
    if objection := comparing.objection(result, max_slowdown):
        if result.verdict != "wrong":
            warn(objection)
        raise Exit(NO_PICK)


def _named(text: str) -> tuple[Path, str]:
    """Return the file and the function of `file.py:function`. The function is empty if none is named."""
    file, _, name = (text, "", "") if os.path.isfile(text) or ":" not in text else text.rpartition(":")
    if not os.path.isfile(file):
        raise InputError(f"{file} is not a file.{similar_file(Path(file)) or ' Give file.py:function.'}")
    return Path(os.path.abspath(file)), name


def _tolerance(text: str) -> float | tuple[float, float]:
    with suppress(ValueError):
        if "," not in text:
            return float(text)
        rtol, atol = map(float, text.split(","))
        return rtol, atol
    raise InputError(f"--tolerance takes RTOL or RTOL,ATOL, such as 1e-3 or 1e-2,1e-4, not {text!r}.")


def _judged(
    old: str, new: str, arguments: str | None, reference: str | None, mode: "Mode", settings: dict[str, Any]
) -> "Result":
    """Compare what the files define. `settings` are keywords for `compare`, which replace those of the files."""
    from truetune.integrations import compare as comparing
    from truetune.integrations.compare.files import InFile, opened
    from truetune.integrations.compare.models import Mode, compare_models

    (old_path, old_name), (new_path, new_name) = _named(old), _named(new)
    if bool(old_name) != bool(new_name):
        raise InputError("give both as file.py:function, or both as files in KernelBench's form.")
    if old_name and mode != Mode(backward=mode.backward):
        raise InputError("--precision, --eval and --overwrite-inputs are only for files in KernelBench's form.")
    path, name = _named(arguments) if arguments else (old_path, "")
    reference_path, reference_name = _named(reference) if reference else (old_path, "")
    if reference and not reference_name:
        raise InputError(f"--reference takes a function, as in {reference}:function.")
    exported = old_name, new_name, reference_name, name or "arguments", "get_inputs", "get_init_inputs"
    runs = dict.fromkeys([old_path, new_path, reference_path])
    # What the file of the arguments changes holds for all, unless that file is some function's and not another's.
    with opened([path, *runs], exported, first_is_callers=path not in runs or len(runs) == 1) as files:
        file, defined = files[path], _variables_of(files[path].source)
        if reference:
            _variables_of((third := files[reference_path]).source)
            settings = {**settings, "reference": third.as_its_own(third.member(reference_name))}
        if not old_name:
            if "Model" not in defined and not arguments:
                raise InputError(f"{old} defines no Model. To compare functions, name them, as in {old}:function.")
            return compare_models(files[old_path], files[new_path], file, mode, **settings)
        if not name and "arguments" not in defined:
            raise InputError(f"{path} must define arguments(), which returns the inputs by name. Or give --arguments.")
        found = {each: defined[each] for each in _SETTINGS if each in defined and each not in (old_name, new_name)}
        found["arguments"] = file.as_its_own(file.member(name or "arguments"))
        pair = InFile(files[old_path], old_name), InFile(files[new_path], new_name)
        return comparing.compare(*pair, **found | settings)


def _variables_of(file: "UsersFile") -> dict[str, Any]:
    from truetune.cli.preloading import import_frameworks_of

    try:
        import_frameworks_of(file.path)
        return file.variables()
    except InputError:
        raise
    except SyntaxError as error:
        line = f"line {error.lineno} of " if error.lineno else ""
        raise InputError(f"{line}{file.path.name}: {error.msg}.") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{file.path} cannot be run: {explain(error, depth=3)}") from None
