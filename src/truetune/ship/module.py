"""Picks as a Python module that imports nothing."""

from collections.abc import Iterator, Sequence

from truetune.formats.marks import NOTE
from truetune.ship.cells import Branch
from truetune.ship.dispatch import Dispatch, DispatchLeaf, identifiers
from truetune.ship.guards import in_python

# Written into the module. `_stored` follows `core.workload.canonical`. The Triton decorator stores `str(value)`.
_HELPERS = '''

def _stored(value):
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (tuple, list)):
        return [_stored(each) for each in value]
    if isinstance(value, dict):
        return {str(name): _stored(each) for name, each in value.items()}
    return getattr(value, "__name__", None) or str(value)


def _names(value):
    """Return the texts that may stand for a value, such as "float32" for numpy.float32."""
    return _stored(value), str(_stored(value)), f"{value}"


def _size(value):
    return int(value) if isinstance(value, str) else value'''

_REFUSAL = 'raise ValueError("no shipped config keeps the rules of the job and is known to be right here")'


def write_module(jobs: Sequence[Dispatch]) -> str:
    names = identifiers(job.name for job in jobs)
    lines = [f'"""{NOTE}"""', _HELPERS]
    for job, name in zip(jobs, names, strict=True):
        lines += _job(job, name)
    lines += ["\n\nPICKS = {", *(f"    {job.name!a}: {name}_pick," for job, name in zip(jobs, names, strict=True)), "}"]
    if len(jobs) == 1:
        lines.append(f"pick = {names[0]}_pick")
    return "\n".join(lines) + "\n"


def _job(job: Dispatch, name: str) -> Iterator[str]:
    table = f"{name.upper()}_CONFIGS"
    yield f"\n\n# {job.name!a} on {', '.join(map(ascii, job.devices))}. The first config is the fallback."
    yield from (f"{table} = [", *(f"    {dict(config)!a}," for config in job.configs), "]")
    parameters = {each.axis: each.parameter for each in job.inputs}
    elements = [each for each in job.inputs if each.element is not None]
    spelt = identifiers([*parameters.values(), *(each.name for each in elements)], [table])
    by_axis = dict(zip(parameters, spelt, strict=False))
    by_element = dict(zip(elements, spelt[len(parameters) :], strict=True))
    inputs = [by_element.get(each) or by_axis[each.axis] for each in job.inputs]
    yield f"\n\ndef {name}_pick({', '.join(by_axis.values())}):"
    yield '    """Return the config to use."""'
    for axis, parameter in by_axis.items():
        if parts := [by_element[each] for each in elements if each.axis == axis]:
            yield f"    [{', '.join(parts)}] = {parameter}"
    for each, input in zip(inputs, job.inputs, strict=True):
        if input.kind is str:
            yield f"    {each} = _names({each})"
        elif input.from_text:
            yield f"    {each} = _size({each})"
    yield from _statements(job, job.tree, inputs, table, "    ")


def _statements(
    job: Dispatch, tree: Branch[DispatchLeaf] | DispatchLeaf, inputs: Sequence[str], table: str, indent: str
) -> Iterator[str]:
    if isinstance(tree, DispatchLeaf):
        for test, number in tree.guarded:
            yield from (f"{indent}if {in_python(test, inputs)}:", f"{indent}    return {table}[{number}].copy()")
        yield indent + (_REFUSAL if tree.otherwise is None else f"return {table}[{tree.otherwise}].copy()")
        return
    name, input = inputs[tree.input], job.inputs[tree.input]
    for value, below in tree.cases:
        if input.kind is str:
            yield f"{indent}if {value!a} in {name}:"
        else:
            yield f"{indent}if {name} {'<' if input.ordered else '=='} {value!a}:"
        yield from _statements(job, below, inputs, table, f"{indent}    ")
    yield from _statements(job, tree.otherwise, inputs, table, indent)
