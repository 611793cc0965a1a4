"""The hashes under which a store of format 1 keeps the jobs of a decorated kernel."""

from contextlib import suppress
from typing import Any

import triton

from truetune.backends.triton.identity import fingerprint_with
from truetune.backends.triton.internals import interpreting
from truetune.backends.triton.request import Request
from truetune.backends.triton.sources import constexpr_names, heuristics_of, innermost
from truetune.keys.digest import code_of, digest


def source_fingerprint(request: Request) -> str:
    """It differs from today's only on Triton's interpreter."""
    if not interpreting():
        return request.source
    heuristics = [(name, code_of(rule)) for name, rule in heuristics_of(request.kernel)]
    return digest(heuristics, triton.__version__, _sources(innermost(request.kernel).fn, set()))


def _sources(function: Any, seen: set[Any]) -> list[Any]:
    seen.add(function)
    used = [function.__globals__.get(name) for name in function.__code__.co_names]
    with suppress(ValueError):  # a variable that is not yet assigned
        used += [cell.cell_contents for cell in function.__closure__ or ()]
    constants = [repr(each) for each in used if isinstance(each, int | float | triton.language.constexpr)]
    called = (each.fn for each in used if hasattr(each, "arg_names"))
    return [function.__code__, constants, *(_sources(each, seen) for each in called if each not in seen)]


def request_fingerprint(request: Request) -> str:
    constexprs = constexpr_names(request.kernel)
    constants = [
        (name, getattr(value, "cache_key", None) or getattr(value, "__name__", None) or repr(value))
        for name, value in sorted(request.call.named().items())
        if name not in request.key_names and (value is None or name in constexprs)
    ]
    return fingerprint_with(request, source_fingerprint(request), constants)
