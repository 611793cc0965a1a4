"""A job's arguments as the bytes of a compiled CUDA kernel's parameters."""

from collections.abc import Mapping, Sequence

from truetune.backends.scalars import scalar_bytes
from truetune.core.arguments import Array, Scalar
from truetune.core.backend import Artifact
from truetune.core.memory import Region
from truetune.measure.runner import Misfit

_SHORT_FLOATS = {"6__half": "float16", "13__nv_bfloat16": "bfloat16"}  # by their mangled names


def kernel_arguments(
    built: Artifact, passed: Sequence[Array | Scalar], declared: Mapping[str, str], arrays: Mapping[str, Region]
) -> list[bytes]:
    """`declared` has the types of the scalars that the source spells plainly."""
    kinds, sizes = built.details["kinds"], built.details["sizes"]
    if len(sizes) != len(passed):
        given = f"{len(passed)} ({', '.join(each.name for each in passed)})"
        raise Misfit(f"the kernel takes {len(sizes)} arguments, but the job gives {given}.")
    values = []
    for each, kind, size, by_value in zip(passed, kinds, sizes, built.details["by_value"], strict=True):
        if isinstance(each, Scalar):
            dtype = declared.get(each.name) or _compiled_type(each, kind, size, built.details["symbol"])
            values.append(scalar_bytes(each, dtype, size))
        elif kind == "f":
            raise Misfit(f"the argument {each.name} is an array, but the kernel takes a float there.")
        elif by_value:
            raise Misfit(
                f"the argument {each.name} is an array, which is passed as an address, but the kernel takes a struct "
                "by value there. Pass a NumPy scalar of a structured type, such as np.array((3, 1), 'f4,f4')[()]."
            )
        else:
            values.append(arrays[each.name].address.to_bytes(8, "little"))
        if len(values[-1]) != size:
            raise Misfit(f"the argument {each.name} has {len(values[-1])} bytes, but the kernel takes {size} there.")
    return values


def _compiled_type(given: Scalar, kind: str, size: int, symbol: str) -> str | None:
    """Return the type to convert a number to where a typedef or a template hides it, or None to pass it as it is.

    This keeps a whole number from being read as a float's bits, or the reverse.
    """
    if (kind, size) == ("b", 2) and isinstance(given.value, int | float):  # only the mangled name tells the type
        named = [dtype for struct, dtype in _SHORT_FLOATS.items() if struct in symbol]
        return named[0] if len(named) == 1 else None
    is_float = given.parameter.dtype in ("float", "float32", "float64")
    if is_float and kind in ("u", "s"):
        raise Misfit(f"the argument {given.name} is a float, but the kernel takes a whole number there.")
    return f"float{8 * size}" if kind == "f" and not is_float else None
