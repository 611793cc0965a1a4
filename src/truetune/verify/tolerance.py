"""What users say a right output is: a reference's answer, a tolerance, a comparison, and for which inputs."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from numbers import Real
from typing import Any

from truetune.core.arguments import Range, Tolerance
from truetune.core.calls import explain, parameters_of
from truetune.core.dtypes import PACKED
from truetune.core.errors import InputError, kind_of, suggest


def named_outputs(returned: Any, outputs: list[str]) -> Mapping[str, Any]:
    """Return what a reference gave, by output name. A bare array serves for an only output."""
    if not isinstance(returned, Mapping) and returned is not None and len(outputs) == 1:
        return {outputs[0]: returned}
    if not isinstance(returned, Mapping) or not returned:
        raise InputError(f"reference must return a dictionary with the right values of {', '.join(outputs)}.")
    if unknown := returned.keys() - set(outputs):
        name = min(unknown, key=str)
        raise InputError(f"reference returns {name}, which is not an output. {suggest(str(name), outputs)}")
    return returned


def tolerances(setting: Any, outputs: Mapping[str, str]) -> dict[str, Tolerance]:
    """Return the tolerance of each output (name to type) that the setting covers."""
    if setting is None:
        return {}
    if not isinstance(setting, Mapping) or setting.keys() <= {"rtol", "atol"}:
        inexact = [
            name for name, dtype in outputs.items() if any(kind in dtype for kind in ("float", "complex", "void"))
        ]
        return dict.fromkeys((name for name in inexact if outputs[name] not in PACKED), tolerance_from(setting))
    if unknown := setting.keys() - outputs.keys():
        name = min(unknown, key=str)
        raise InputError(f"tolerance names {name}, which is not an output. {suggest(str(name), outputs)}")
    return {name: tolerance_from(each) for name, each in setting.items()}


def tolerance_from(setting: Any) -> Tolerance:
    if isinstance(setting, Mapping) and setting and setting.keys() <= {"rtol", "atol"}:
        setting = setting.get("rtol", 0), setting.get("atol", 0)
    parts = list(setting) if isinstance(setting, tuple | list) else [setting]
    if len(parts) not in (1, 2) or not all(isinstance(part, Real) and 0 <= float(part) < math.inf for part in parts):
        raise InputError(f"a tolerance must be a relative error such as 1e-3, or a pair (rtol, atol), not {setting!r}.")
    return Tolerance(*map(float, parts))


def ranges(setting: Any, inputs: Collection[str]) -> dict[str, Range]:
    """Return the stated range of each input. One pair holds for them all, and None leaves an end open.

    >>> ranges({"x": (0, None)}, ["x", "y"])
    {'x': (0.0, inf)}
    """
    if setting is None:
        return {}
    if not isinstance(setting, Mapping):
        return dict.fromkeys(inputs, _range_from(setting))
    found: dict[str, Range] = {}
    for name, stated in setting.items():
        if not (named := [each for each in inputs if each == name or each.startswith((f"{name}[", f"{name}."))]):
            raise InputError(f"ranges names {name}, which is not an input array. {suggest(str(name), inputs)}")
        found |= dict.fromkeys(named, _range_from(stated))
    return found


def _range_from(setting: Any) -> Range:
    match setting:
        case (Real() | None) as least, (Real() | None) as most:
            ends = -math.inf if least is None else float(least), math.inf if most is None else float(most)
            if ends[0] <= ends[1]:
                return ends
    raise InputError(f"a range must be a pair (least, greatest), such as (0, 1) or (0, None), not {setting!r}.")


def _further_names(compare: Callable[..., Any]) -> list[str]:
    """Return the parameters that a comparison needs after `actual` and `expected`."""
    try:
        further = parameters_of(compare)[2:]
    except InputError:  # it does not say what it takes
        return []
    return [e.name for e in further if e.default is e.empty and e.kind not in (e.VAR_POSITIONAL, e.VAR_KEYWORD)]


def with_values(compare: Callable[..., Any], values: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a comparison that has been given those of some values that it names."""
    named = {name: values[name] for name in _further_names(compare) if name in values}
    return functools.partial(compare, **named) if named else compare


def further_names(compare: Callable[..., Any], known: Collection[str]) -> list[str]:
    """Return what else a comparison names, all of which must be `known`."""
    names = _further_names(compare)
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"compare takes {unknown[0]}, which is no input or output. {suggest(unknown[0], known)}")
    return names


def objection(compare: Callable[[Any, Any], Any], actual: Any, expected: Any, name: str) -> str | None:
    """Return why a user's comparison rejects an output, or None."""
    import numpy as np  # builders import this module, and need no NumPy

    try:
        with np.errstate(all="ignore"):
            answer = compare(actual, expected)
    except AssertionError as error:
        return f"compare rejected {name}: {' '.join(str(error).split())[:200] or 'an assertion failed'}."
    except Exception as error:
        raise InputError(f"compare(actual, expected) raised {explain(error)}") from None
    if isinstance(answer, float | np.floating | Iterator) and answer not in (0, 1):
        raise InputError(f"compare(actual, expected) must return True or False, not {kind_of(answer)}.")
    return None if answer is None or np.all(answer) else f"compare rejected {name}."
