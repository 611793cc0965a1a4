"""The public interface as plain data. `python tests/interface.py` prints it, to freeze a release."""

import ast
import inspect
import json
import re
import tempfile
from contextlib import chdir
from importlib.metadata import entry_points
from pathlib import Path

import typer
from jobs import job_file
from stores import run

import truetune as tt
from truetune.cli import app

# Keys below these are the user's own parameters, axes and workloads.
USERS_OWN = {"best", "config", "default", "pick", "ties", "compared", "workload", "configuration", "parameters"}
JOB = "job = waiting_job([4000, 100], workloads={'n': [64, 128]})"
JSON_COMMANDS = {
    "tune": ["tune", "job.py", "--json"],
    "dry run": ["tune", "job.py", "--dry-run", "--json"],
    "check": ["check", "job.py", "--json"],
    "analyze": ["analyze", "--json"],
    "export": ["export"],
    "t4": ["export", "--format", "t4"],
    "suite": ["suite", Path(__file__).parents[1] / "examples" / "suite", "--list-benches", "--json"],
}


def _arguments(function):
    """Return one line for each argument: its position if it has one, its name, and its default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # inherited from a built-in class
        return []
    lines = []
    for position, each in enumerate(parameters):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else position
        default = each.default if isinstance(each.default, str | int | float | tuple | None) else "..."
        lines.append(f"{place} {each.name}" + (" required" if each.default is each.empty else f"={default!r}"))
    return lines


def _members(name, value):
    yield name
    if callable(value):
        yield from (f"{name}({line})" for line in _arguments(value))
    for owner in value.__mro__ if inspect.isclass(value) else ():
        for member in (*vars(owner), *vars(owner).get("__annotations__", ())):
            if owner is value and not member.startswith("_") and member != "backend":
                method = getattr(value, member, None)
                yield from _members(f"{name}.{member}", method if inspect.isfunction(method) else None)


def names():
    public = {name: getattr(tt, name) for name in dir(tt)}
    public |= {f"resources.{name}": getattr(tt.resources, name) for name in tt.resources.__all__}
    return sorted({line for name, value in public.items() for line in _members(name, value)})


def flags():
    main = typer.main.get_command(app)
    lines = [option for each in main.params for option in each.opts]
    for name, command in main.commands.items():
        lines += [f"{name} {option}={each.default}" for each in command.params for option in each.opts]
    plugins = [f"pytest plugin {each.name}" for each in entry_points(group="pytest11") if each.name == "truetune"]
    return sorted([*lines, *plugins, *_constants(r"--truetune-[a-z-]+")])


def variables():
    return _constants("TRUETUNE_[A-Z_]+")


def _constants(pattern):
    trees = (ast.parse(path.read_text()) for path in Path(tt.__file__).parent.rglob("*.py"))
    texts = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return sorted({text for text in texts if isinstance(text, str) and re.fullmatch(pattern, text)})


def _keys(value, path):
    yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"
    if isinstance(value, list):
        yield from (line for item in value for line in _keys(item, path))
    elif isinstance(value, dict) and path.rpartition(".")[2] not in USERS_OWN:
        yield from (line for name, item in value.items() for line in _keys(item, f"{path}.{name}"))


def json_keys():
    """Return each key of each command's JSON, with the type of its value."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        job_file(Path(folder), JOB)
        printed = {name: json.loads(run(*words).stdout) for name, words in JSON_COMMANDS.items()}
    lines = {line for name, value in printed.items() for line in _keys(value, name)}
    # Whether these lists have items depends on the run.
    return sorted(line for line in lines if not re.search(r"\.(warnings: str|ties: dict)", line))


PARTS = {part.__name__: part for part in (names, flags, variables, json_keys)}

if __name__ == "__main__":
    print(json.dumps({name: part() for name, part in PARTS.items()}, indent=1))
