"""A job's arguments as the bytes of a compiled CUDA kernel's parameters."""

from collections.abc import Mapping, Sequence

from truetune.backends.scalars import scalar_bytes
from truetune.core.arguments import Array, Scalar
from truetune.core.backend import Artifact
from truetune.core.memory import Region
from truetune.measure.runner import Misfit


def kernel_arguments(
    built: Artifact, passed: Sequence[Array | Scalar], declared: Mapping[str, str], arrays: Mapping[str, Region]
) -> list[bytes]:
    """`declared` has the types of the scalars that the source spells plainly."""
    kinds, sizes = built.details["kinds"], built.details["sizes"]
    if len(sizes) != len(passed):
        given = f"{len(passed)} ({', '.join(each.name for each in passed)})"
        raise Misfit(f"the kernel takes {len(sizes)} arguments, but the job gives {given}.")
    values = []
    for each, kind, size in zip(passed, kinds, sizes, strict=True):
        if isinstance(each, Scalar):
            values.append(scalar_bytes(each, declared.get(each.name) or _compiled_type(each, kind, size), size))
        elif kind == "f":
            raise Misfit(f"the argument {each.name} is an array, but the kernel takes a float there.")
        else:
            values.append(arrays[each.name].address.to_bytes(8, "little"))
        if len(values[-1]) != size:
            raise Misfit(f"the argument {each.name} has {len(values[-1])} bytes, but the kernel takes {size} there.")
    return values


def _compiled_type(given: Scalar, kind: str, size: int) -> str | None:
    """Keep a whole number from being read as a float's bits, or the reverse, where a typedef hides the type."""
    is_float = given.parameter.dtype in ("float", "float32", "float64")
    if is_float and kind in ("u", "s"):
        raise Misfit(f"the argument {given.name} is a float, but the kernel takes a whole number there.")
    return f"float{8 * size}" if kind == "f" and not is_float else None
