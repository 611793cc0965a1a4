"""The arguments of a T1 job, and its reference outputs."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from truetune.core.arguments import Constant, InOut
from truetune.core.errors import InputError, suggest
from truetune.formats.files import brief, member
from truetune.formats.t1 import KERNEL, Formula, problem_size
from truetune.space.space import Space

MAX_BYTES = 16 * 2**30  # of all arrays together
MAX_GENERATED = 2**22  # values of one array that come from a formula, which is evaluated for each

# For each of T1's types: NumPy's type of an element, and how many elements it has.
_TYPES = {name: (name, 1) for name in ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))}
_TYPES |= {"int": ("int32", 1), "uint": ("uint32", 1)}
_TYPES |= {  # float16 is a vector of 16 floats
    f"{name}{lanes if lanes > 1 else ''}": (dtype, lanes)
    for name, dtype in (("half", "float16"), ("float", "float32"), ("double", "float64"))
    for lanes in (1, 2, 4, 8, 16)
}
_METHODS = ("SideBySideComparison", "SideBySideRelativeComparison", "AbsoluteDifference")


def find(name: str, job: Path, what: str) -> Path:
    """Return a file that a job names: beside the job, in the working folder, or one folder up."""
    for folder in (job.parent, Path.cwd(), job.parent.parent):
        if os.path.isfile(folder / name):
            return folder / name
    raise InputError(f"the {what} {name} is not beside the job, in the working folder or one folder up. Put it there.")


def _choice(entry: Any, name: str, choices: Collection[str], place: str, *default: str) -> str:
    word: str = member(entry, name, str, place, *default)
    if word not in choices:
        raise InputError(f"{name} of {place} is {brief(word)}, which truetune does not take. {suggest(word, choices)}")
    return word


class Arguments:
    """A job's arguments, in the kernel's order. Outputs are `InOut`, since T1 fills them and allows partial writes."""

    def __init__(self, kernel: dict[str, Any], space: Space, job: Path) -> None:
        self._job, self._bytes = job, 0
        self._is_opencl = str(kernel.get("Language")).upper() == "OPENCL"  # its constant memory is an argument
        self._scope = {**space.parameters, "ProblemSize": problem_size(kernel)}
        self.values: dict[str, Any] = {}
        self.expected: dict[str, Any] = {}
        self.tolerances: dict[str, tuple[float, float]] = {}
        self.shared_bytes = Formula(kernel.get("SharedMemory") or 0, self._scope, "SharedMemory").count(self._scope)
        self.local_bytes: list[int] = []  # of each argument in local memory
        for number, entry in enumerate(member(kernel, "Arguments", list, KERNEL, []), 1):
            self._add(entry, member(entry, "Name", str, f"argument {number}", f"argument_{number}"))
        for number, entry in enumerate(member(kernel, "ReferenceArguments", list, KERNEL, []), 1):
            self._expect(entry, f"reference argument {number}")

    def _add(self, entry: dict[str, Any], name: str) -> None:
        place = f"the argument {name}"
        if name in self.values:
            raise InputError(f"{place} is declared twice. Rename one.")
        dtype, lanes = _TYPES[_choice(entry, "Type", _TYPES, place)]
        memory = _choice(entry, "MemoryType", ("Scalar", "Vector", "Symbol", "Local"), place)
        if memory == "Scalar":
            if lanes > 1:
                raise InputError(f"{place} is a scalar of a vector type. Pass its parts one by one.")
            if entry.get("FillType") == "Random" and entry.get("FillValue") is not None:
                entry = entry | {"FillType": "Constant"}  # KTT and Kernel Tuner both pass the value itself
            self.values[name] = self._filled(entry, dtype, 1, place)[0]
            return
        is_one_value = memory == "Symbol" and entry.get("Size") is None
        size = 1 if is_one_value else member(entry, "Size", (int, float, str), place)
        count = lanes * Formula(size, self._scope, f"Size of {name}").count(self._scope)
        if memory == "Local":
            self.local_bytes.append(count * np.dtype(dtype).itemsize)
            return
        array = self._filled(entry, dtype, count, place)
        access = _choice(entry, "AccessType", ("ReadOnly", "WriteOnly", "ReadWrite"), place, "ReadWrite")
        if memory == "Symbol" or (entry.get("MemType") == "Constant" and not self._is_opencl):
            if memory == "Vector":  # Kernel Tuner passes it as an argument too
                self.values[f"{name} (argument)"] = array
            self.values[name] = Constant(array)
        else:
            self.values[name] = InOut(array) if access != "ReadOnly" or entry.get("Output") else array

    def _expect(self, entry: Any, place: str) -> None:
        outputs = {name: value.array for name, value in self.values.items() if isinstance(value, InOut)}
        name = _choice(entry, "TargetName", outputs, place)
        self.expected[name] = self._filled(entry, outputs[name].dtype.name, outputs[name].size, place)
        if (limit := member(entry, "ValidationThreshold", (int, float), place, None)) is not None:
            if not 0 <= limit < 1e300:
                raise InputError(f"the ValidationThreshold of {place} is {brief(limit)}. Give an error of 0 or more.")
            method = _choice(entry, "ValidationMethod", _METHODS, place, _METHODS[0])
            share = max(1, outputs[name].size) if method == "AbsoluteDifference" else 1  # that limit is on the sum
            self.tolerances[name] = (limit, 0) if "Relative" in method else (0, limit / share)

    def _filled(self, entry: Mapping[str, Any], dtype: str, count: int, place: str) -> Any:
        self._bytes += count * np.dtype(dtype).itemsize
        if self._bytes > MAX_BYTES:
            raise InputError(f"with {place}, the arrays take more than {MAX_BYTES // 2**30} GiB. Check its Size.")
        fill = _choice(entry, "FillType", ("Constant", "Random", "Generator", "BinaryRaw"), place, "Constant")
        if fill == "Random":
            random = np.random.default_rng(abs(member(entry, "RandomSeed", int, place, len(self.values))))
            if end := member(entry, "FillValue", (int, float), place, 0):
                return _random_up_to(random, _fitted(end, dtype, 1, place)[0], count)
            return _random_by_type(random, dtype, count)
        if fill == "BinaryRaw":
            path = find(member(entry, "DataSource", str, place), self._job, "DataSource")
            if (size := path.stat().st_size) != count * np.dtype(dtype).itemsize:
                raise InputError(f"{path.name} has {size:,} bytes, but {place} is {count:,} values of {dtype}.")
            return np.fromfile(path, dtype)
        if fill == "Generator" and count > MAX_GENERATED:
            raise InputError(f"{place} has over {MAX_GENERATED:,} values to generate. Give them as BinaryRaw.")
        if fill == "Constant":
            values = member(entry, "FillValue", (int, float), place, 0)
        else:
            formula = Formula(member(entry, "DataSource", str, place), ["i"], f"DataSource of {place}")
            values = [formula({"i": i}) for i in range(count)]
        return _fitted(values, dtype, count, place)


def _fitted(values: Any, dtype: str, count: int, place: str) -> Any:
    try:
        with np.errstate(over="raise"):
            return np.full(count, np.array(values, dtype))
    except (ArithmeticError, TypeError, ValueError) as error:
        raise InputError(f"the values of {place} do not fit {dtype}: {error}.") from None


def _random_up_to(random: np.random.Generator, end: np.generic, count: int) -> Any:
    """Return random values between 0 and `end`, of the same type as `end`, as KTT draws them.

    Whole numbers exclude `end`, so that they can index an array of that size, unless they would then all be 0.
    """
    if end.dtype.kind == "f":
        values = random.random(count, np.float64 if end.dtype == np.float64 else np.float32)
        values *= end.item()
        return values.astype(end.dtype, copy=False)
    last = end.item()
    if abs(last) > 1:
        last -= 1 if last > 0 else -1
    return random.integers(min(0, last), max(0, last), count, end.dtype, endpoint=True)


def _random_by_type(random: np.random.Generator, dtype: str, count: int) -> Any:
    if dtype.startswith("float"):
        return random.standard_normal(count, np.float64 if dtype == "float64" else np.float32).astype(dtype, copy=False)
    return random.integers(0, 2 if dtype == "bool" else 100, count, np.uint8).astype(dtype)
