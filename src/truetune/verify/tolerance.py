"""What users say a right output is: a reference's answer, and a tolerance."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from truetune.model.arguments import Tolerance
from truetune.model.errors import InputError, suggest


def named_outputs(returned: Any, outputs: list[str]) -> Mapping[str, Any]:
    """Return what a reference gave, by output name. A bare array serves for an only output."""
    if not isinstance(returned, Mapping) and returned is not None and len(outputs) == 1:
        return {outputs[0]: returned}
    if not isinstance(returned, Mapping) or not returned:
        raise InputError(f"reference must return a dictionary with the right values of {', '.join(outputs)}.")
    for name in returned.keys() - set(outputs):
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
        return dict.fromkeys(inexact, _tolerance(setting))
    for name in setting.keys() - outputs.keys():
        raise InputError(f"tolerance names {name}, which is not an output. {suggest(str(name), outputs)}")
    return {name: _tolerance(each) for name, each in setting.items()}


def _tolerance(setting: Any) -> Tolerance:
    if isinstance(setting, Mapping) and setting and setting.keys() <= {"rtol", "atol"}:
        setting = setting.get("rtol", 0), setting.get("atol", 0)
    parts = list(setting) if isinstance(setting, tuple | list) else [setting]
    if len(parts) not in (1, 2) or not all(isinstance(part, Real) and 0 <= float(part) < math.inf for part in parts):
        raise InputError(f"a tolerance must be a relative error such as 1e-3, or a pair (rtol, atol), not {setting!r}.")
    return Tolerance(*map(float, parts))
