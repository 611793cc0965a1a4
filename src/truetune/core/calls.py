"""Calling users' functions with the values they name."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any

from truetune.core.errors import InputError, suggest
from truetune.core.text import printable


def signature_of(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Like `inspect.signature`, but evaluates no annotation: one may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.STRING)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


@functools.lru_cache(maxsize=64)
def _parameters(function: Callable[..., Any]) -> tuple[inspect.Parameter, ...]:
    try:
        return tuple(signature_of(function).parameters.values())
    except ValueError:
        raise InputError(f"{function!r} does not say what it takes. Wrap it in a def or a lambda.") from None


def parameters_of(function: Callable[..., Any]) -> tuple[inspect.Parameter, ...]:
    if isinstance(function, FunctionType):
        return _parameters(function)
    return _parameters.__wrapped__(function)  # without the cache, since another callable may not be hashable


def names_taken(function: Callable[..., Any], known: Iterable[str], what: str) -> list[str]:
    """Return which of `known` the function takes: those it names, or all if it has `**keywords`."""
    known = list(known)
    if not callable(function):
        raise InputError(f"{what} must be a function, not {function!r}.")
    parameters = parameters_of(function)
    for parameter in parameters:
        named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if named and parameter.name not in known and parameter.default is parameter.empty:
            raise InputError(f"{what} takes {parameter.name}, which is not given. {suggest(parameter.name, known)}")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return known
    return [parameter.name for parameter in parameters if parameter.name in known]


def call(function: Callable[..., Any], values: Mapping[str, Any], what: str) -> Any:
    """Call a user's function with the values it names. Whatever it raises becomes an `InputError`."""
    taken = {name: values[name] for name in names_taken(function, values, what)}
    try:
        return function(**taken)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} raised {explain(error)}") from error


def resolve(setting: Any, values: Mapping[str, Any], what: str) -> Any:
    """Return a setting that is either a value or a function of the parameters and the workload."""
    return call(setting, values, what) if callable(setting) else setting


def explain(error: BaseException, depth: int = 1) -> str:
    """Return a caught exception as one line that names the user's file and line, `depth` calls down."""
    frames = traceback.extract_tb(error.__traceback__)[depth : depth + 1]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {printable(str(error))}{place}"
