"""A kernel's arguments: as users mark them, and as workers receive them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from truetune.core.memory import Bytes, Parts
from truetune.core.workload import Workload

if TYPE_CHECKING:
    from numpy.typing import NDArray


RETURN = "return"  # what a job's reference and tolerance call the value of a C or Fortran function
GRADIENT = "the gradient of "  # begins the name of such an output


class Role(StrEnum):
    IN = "in"
    OUT = "out"
    IN_OUT = "in_out"
    SCRATCH = "scratch"
    CONSTANT = "constant"

    @property
    def is_input(self) -> bool:
        return self in (Role.IN, Role.IN_OUT)

    @property
    def is_output(self) -> bool:
        return self in (Role.OUT, Role.IN_OUT)


@dataclass(frozen=True, eq=False)
class Marked:
    array: Any
    role: ClassVar[Role]


class Out(Marked):
    """An array that the kernel must write whole, and must not read. Only its shape and type are used."""

    role = Role.OUT


class InOut(Marked):
    """An array that the kernel reads and writes. Every launch starts from these values."""

    role = Role.IN_OUT


class Scratch(Marked):
    """Working memory, which is not checked. Every launch starts from these values."""

    role = Role.SCRATCH


class Constant(Marked):
    """Data for the `__constant__` variable of the same name. It takes no place in the argument list."""

    role = Role.CONSTANT


@dataclass(frozen=True)
class Layout:
    """How an array's elements lie in memory. Strides and offset count elements."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    record: Any = None  # the NumPy type of an array of structs

    @property
    def nbytes(self) -> int:
        """The bytes from the start of the memory to the end of the last element."""
        reach = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (self.offset + reach + 1) * self.itemsize

    def index_at(self, byte: int) -> str:
        return str(self.indices_at(byte))

    def indices_at(self, byte: int) -> list[int]:
        """Return the index of the element that holds a byte.

        >>> Layout("float32", 4, (2, 3), (3, 1)).indices_at(20)
        [1, 2]
        """
        rest, index = byte // self.itemsize - self.offset, [0] * len(self.shape)
        for axis in sorted(range(len(index)), key=lambda axis: -self.strides[axis]):
            if self.shape[axis] > 1 and self.strides[axis]:
                index[axis], rest = divmod(rest, self.strides[axis])
        return index


@dataclass(frozen=True)
class Parameter:
    """An argument's name and type, without its data. A scalar has no role; Python's are typed `int` or `float`."""

    name: str
    dtype: str
    role: Role | None = None


class Origin(NamedTuple):
    """What kind of array the user gave, so that a Python function can be given the same."""

    library: str = "numpy"
    on_gpu: bool = False
    requires_grad: bool = False


@dataclass(frozen=True, eq=False)
class Array:
    """An array of a case. `data` and `expected` are bytes in memory order, on the host or on the user's GPU.

    An `Out` has no `data`, and a view of a storage has neither. An input has `expected` if the reference updates it in
    place, since the baseline may do so too.
    """

    name: str
    role: Role
    layout: Layout
    data: Bytes | None
    expected: Bytes | Parts | None = None
    origin: Origin = field(default_factory=Origin)
    within: tuple[str, int] | None = None  # the storage that it shares with other arrays, and its first byte there
    written: NDArray[Any] | None = None  # the chunks of a large array that launches are known to change
    # `verify.spec.Spec` explains these.
    partial: bool = False
    slots: bool = False
    shown: str = ""
    misalignment: int = 0
    borrowed: bool = False

    @property
    def parameter(self) -> Parameter:
        return Parameter(self.name, self.layout.dtype, self.role)


@dataclass(frozen=True, eq=False)
class Scalar:
    name: str
    value: Any

    @property
    def parameter(self) -> Parameter:
        return Parameter(self.name, str(getattr(self.value, "dtype", type(self.value).__name__)))


@dataclass(frozen=True)
class Tolerance:
    """An element passes within `rtol * |expected| + atol`. Without `atol`, it is `rtol` times the element's scale."""

    rtol: float
    atol: float | None = None


Range = tuple[float, float]  # the least and the greatest value that an input can hold


@dataclass(frozen=True, eq=False)
class Case:
    """All that a device needs to check and time candidates on one workload."""

    workload: Workload
    arguments: tuple[Array | Scalar, ...] = ()
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    compare: Callable[[Any, Any], Any] | None = None
    hot: bool = False
    returned: tuple[Array, ...] = ()  # what a function must return, in the reference's own types
    ranges: Mapping[str, Range] = field(default_factory=dict)  # of the inputs whose range the user has stated
    storages: tuple[Array, ...] = ()  # each is the memory that some arrays share, and has the name of one

    @property
    def arrays(self) -> list[Array]:
        return [argument for argument in self.arguments if isinstance(argument, Array)]

    @property
    def held(self) -> list[Array]:
        """The arrays that own memory: those that share none, and the storages of those that do."""
        return [*(array for array in self.arrays if array.within is None), *self.storages]

    def changed(self, change: Callable[[Array], Array]) -> Case:
        """Return the case with a change to each array that is `held` or `returned`."""
        arguments = (change(each) if isinstance(each, Array) and not each.within else each for each in self.arguments)
        storages, returned = tuple(map(change, self.storages)), tuple(map(change, self.returned))
        return replace(self, arguments=tuple(arguments), storages=storages, returned=returned)

    def without_data(self) -> Case:
        """Return the types and shapes alone, which is all that a builder needs."""
        bare = self.changed(lambda each: replace(each, data=None, expected=None))
        return Case(self.workload, bare.arguments, returned=bare.returned, storages=bare.storages)

    @property
    def data(self) -> dict[str, Bytes]:
        """The first values of the arrays that have any, by name."""
        return {each.name: each.data for each in self.held if each.data is not None}

    def with_data(self, data: Mapping[str, Bytes | None]) -> Case:
        return self.changed(lambda each: replace(each, data=data[each.name]) if each.name in data else each)

    @property
    def nbytes(self) -> int:
        return sum(array.layout.nbytes for array in (*self.held, *self.returned))

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(argument.parameter for argument in self.arguments)


class Shapes:
    """The cases without their data, by workload. A workload that was added later carries its own case."""

    def __init__(self, cases: Iterable[Case]) -> None:
        self._cases = {case.workload.label: case.without_data() for case in cases}

    def __getitem__(self, workload: Workload) -> Case:
        found: Case = workload.case or self._cases[workload.label]
        return found
