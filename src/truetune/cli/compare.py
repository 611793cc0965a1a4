"""`truetune compare`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from truetune.cli.errors import NO_PICK, warn
from truetune.cli.flags import Flags
from truetune.core.calls import explain
from truetune.core.errors import InputError
from truetune.core.paths import similar_file

if TYPE_CHECKING:
    from truetune.workers.users_file import UsersFile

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
    with aside(), _settings(old, new, arguments) as settings:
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


@contextmanager
def _settings(old: str, new: str, arguments: str | None) -> Iterator[dict[str, Any]]:
    """Give the keywords for `compare` that the files define."""
    from truetune.integrations.compare.files import InFile, Model, member, model_arguments, opened

    (old_path, old_name), (new_path, new_name) = _named(old), _named(new)
    if bool(old_name) != bool(new_name):
        raise InputError("give both as file.py:function, or both as files in KernelBench's form.")
    path, name = _named(arguments) if arguments else (old_path, "")
    exported = old_name, new_name, name or "arguments", "get_inputs", "get_init_inputs"
    with opened([path, old_path, new_path], exported) as files:
        file, old_file, new_file = files[path], files[old_path], files[new_path]
        defined = _variables_of(file)
        if old_name:
            if not name and "arguments" not in defined:
                raise InputError(
                    f"{path} must define arguments(), which returns the inputs by name. Or give --arguments."
                )
            found = {each: defined[each] for each in _SETTINGS if each in defined and each not in (old_name, new_name)}
            found["arguments"] = member(file, name or "arguments")
            yield {**found, "old": InFile(old_file, old_name), "new": InFile(new_file, new_name)}
        else:
            if "Model" not in defined and not arguments:
                raise InputError(f"{old} defines no Model. To compare functions, name them, as in {old}:function.")
            models = {"old": Model(old_file, ("Model",), file), "new": Model(new_file, ("ModelNew", "Model"), file)}
            yield {**models, "arguments": model_arguments(file)}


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
