"""Picks as a Python module that imports nothing."""

from collections.abc import Iterator, Sequence

from truetune.ship.dispatch import Branch, Dispatch, identifiers


def write_module(jobs: Sequence[Dispatch]) -> str:
    names = identifiers(job.name for job in jobs)
    lines = ['"""Written by truetune export. Export again rather than edit."""']
    for job, name in zip(jobs, names, strict=True):
        lines += _job(job, name)
    lines += ["\n\nPICKS = {", *(f"    {job.name!a}: {name}_pick," for job, name in zip(jobs, names, strict=True)), "}"]
    lines += [f"pick = {names[0]}_pick"] * (len(jobs) == 1)
    return "\n".join(lines) + "\n"


def _job(job: Dispatch, name: str) -> Iterator[str]:
    table = f"{name.upper()}_CONFIGS"
    yield f"\n\n# {job.name!a} on {', '.join(map(ascii, job.devices))}. The first config is the fallback."
    yield from (f"{table} = [", *(f"    {dict(config)!a}," for config in job.configs), "]")
    inputs = identifiers(("arch" if each.axis is None else each.axis for each in job.inputs), [table])
    yield f"\n\ndef {name}_pick({', '.join(inputs)}):"
    yield '    """Return the config to use."""'
    # So that torch.float16 may be passed for "torch.float16". An f-string needs no name that an axis could hide.
    yield from (
        f'    {each} = f"{{{each}}}"' for each, input in zip(inputs, job.inputs, strict=True) if input.kind is str
    )
    yield from _statements(job, job.tree, inputs, table, "    ")


def _statements(job: Dispatch, tree: Branch | int, inputs: Sequence[str], table: str, indent: str) -> Iterator[str]:
    if isinstance(tree, int):
        yield f"{indent}return {table}[{tree}].copy()"
        return
    for value, below in tree.cases:
        yield f"{indent}if {inputs[tree.input]} {'<' if job.inputs[tree.input].ordered else '=='} {value!a}:"
        yield from _statements(job, below, inputs, table, f"{indent}    ")
    yield from _statements(job, tree.otherwise, inputs, table, indent)
