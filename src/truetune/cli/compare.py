"""`truetune compare`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from truetune.cli.errors import NO_PICK, warn
from truetune.cli.flags import Flags
from truetune.core.calls import explain
from truetune.core.errors import InputError
from truetune.core.paths import similar_file

_SETTINGS = "arguments", "workloads", "check_on", "tolerance", "ranges"  # that a file may define


def compare(
    old: Annotated[str, Argument(help="file.py:function, or a KernelBench problem. It is the reference.")],
    new: Annotated[str, Argument(help="file.py:function, or a file that defines ModelNew.")],
    arguments: Annotated[
        str | None, Option(metavar="FILE[:FUNCTION]", help="Where `arguments` is defined. [default: OLD's file]")
    ] = None,
    tolerance: Annotated[float | None, Option(metavar="RTOL", help="The relative error that is allowed.")] = None,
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

    start_server_for_comparison([_named(each)[0] for each in (old, new, arguments) if each])

    from truetune.cli.output import aside, show_plainly
    from truetune.cli.runner import options_from
    from truetune.integrations import compare as comparing
    from truetune.report.terminal import comparison

    options = options_from(Flags(trial_timeout=trial_timeout, devices=devices, max_slowdown=max_slowdown))
    with aside():
        settings = _settings(old, new, arguments)
        settings |= {} if tolerance is None else {"tolerance": tolerance}
        settings |= {} if value_range is None else {"ranges": value_range}
        settings |= {"trial_timeout": trial_timeout, "devices": options.devices, "name": f"{new} against {old}"}
        result = comparing.compare(**settings)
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


def _settings(old: str, new: str, arguments: str | None) -> dict[str, Any]:
    from truetune.cli.preloading import import_frameworks_of
    from truetune.integrations.compare.files import InFile, Model, load, member, model_arguments

    (old_file, old_name), (new_file, new_name) = _named(old), _named(new)
    if bool(old_name) != bool(new_name):
        raise InputError("give both as file.py:function, or both as files in KernelBench's form.")
    file, name = _named(arguments) if arguments else (old_file, "")
    try:
        import_frameworks_of(file)
        defined = vars(load(file))
    except InputError:
        raise
    except SyntaxError as error:
        raise InputError(f"line {error.lineno} of " * bool(error.lineno) + f"{file.name}: {error.msg}.") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} cannot be run: {explain(error, depth=2)}") from None
    if not old_name:
        if "Model" not in defined and not arguments:
            raise InputError(f"{old} defines no Model. To compare functions, name them, as in {old}:function.")
        models = {"old": Model(old_file, ("Model",), file), "new": Model(new_file, ("ModelNew", "Model"), file)}
        return {**models, "arguments": model_arguments(file)}
    if not name and "arguments" not in defined:
        raise InputError(f"{file} must define arguments(), which returns the inputs by name. Or give --arguments.")
    found = {each: defined[each] for each in _SETTINGS if each in defined and each not in (old_name, new_name)}
    found["arguments"] = member(file, name or "arguments")
    return {**found, "old": InFile(old_file, old_name), "new": InFile(new_file, new_name)}
