"""How the user's function is called: which value goes in each of its parameters, and the code that passes them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from numbers import Real

from truetune.backends.compiled import VALUES_TRIED, SourceKernel, Unit
from truetune.backends.entry import ENTRY, PREAMBLE, passed
from truetune.backends.scalars import scalar_bytes
from truetune.cases.job import Job
from truetune.core.arguments import Case, Parameter, Role, Scalar, Shapes
from truetune.core.config import Config, as_macro
from truetune.core.errors import InputError
from truetune.core.workload import Workload
from truetune.toolchain.opening import opening_of
from truetune.toolchain.prototype import Declared, find_prototype

_STREAMS = {"cudaStream_t", "CUstream"}
# A call, followed by a comma and one of these, has its result noted if that is a CUDA error.
_RESULT = """
extern "C" int truetune_note(int);
struct truetune_result {};
inline void operator,(cudaError_t truetune_error, truetune_result) { truetune_note(truetune_error); }
"""


_Passed = Parameter | str  # what goes in one place of the call: an argument or a parameter, or some C++


def _filled(
    declared: Sequence[Declared], given: Sequence[Parameter], parameters: Collection[str]
) -> tuple[list[_Passed], list[Declared]]:
    """Return what goes in each of a function's places, and the places that the job's arguments take.

    A place that is named like a parameter gets its value. A stream or a default that the job leaves out is supplied.
    """
    rest = [each for each in given if each.name not in parameters]
    names = {each.name for each in rest}
    lacking = sum(each.name not in parameters for each in declared) - len(rest)
    slots: list[_Passed] = []
    taken = []
    for each in declared:
        if each.name in parameters:
            slots.append(Parameter(each.name, ""))
        elif lacking > 0 and each.name not in names and _STREAMS & set(each.text.split()):
            slots.append("0")
            lacking -= 1
        elif rest or each.default is None:
            slots.append(rest.pop(0) if rest else "")
            taken.append(each)
        else:
            slots.append(each.default)
    # Leave the last defaults to the compiler, since the names in them may not be in scope at our call.
    while slots and slots[-1] == declared[len(slots) - 1].default:
        slots.pop()
    return slots, taken


class LauncherUnit(Unit):
    """A launcher's sources. It may take parameters as arguments, and configs that differ only there share a build."""

    def __init__(self, kernel: SourceKernel, job: Job, cases: Sequence[Case], init: str) -> None:
        self._space, self._init, self._shapes = job.space.parameters, init, Shapes(cases)
        self._found: dict[str, list[Declared] | None] = {}  # by function
        self._first_workload = cases[0].workload
        super().__init__(kernel, job, cases, [init, *(each.name for each in cases[0].arguments)])

    def _check(self, code: str, case: Case) -> dict[str, str]:
        for array in case.arrays:
            if array.role is Role.CONSTANT:
                raise InputError(f"a launcher takes no tt.Constant. Pass {array.name} bare, and copy it to its symbol.")
            if array.name in self._space:
                raise InputError(f"{array.name} is both a parameter and an array. Rename one.")
        own = tuple(each for each in case.arguments if each.name not in self._space)
        types = super()._check(code, replace(case, arguments=own))
        for scalar in (each for each in own if isinstance(each, Scalar)):
            scalar_bytes(scalar, types.get(scalar.name))  # refuses an overflow
        for each in self._declared(self.sample, case.workload) or ():
            for value in islice(self._space.get(each.name, ()), VALUES_TRIED):
                if isinstance(value, float) and each.dtype and "float" not in each.dtype and value % 1:
                    raise InputError(
                        f"the parameter {each.name} has the value {value}, but it is passed as {each.text}."
                    )
                if isinstance(value, int):
                    scalar_bytes(Scalar(each.name, value), each.dtype)
        return types

    def _prototype(self, code: str, name: str, case: Case) -> list[Declared] | None:
        declared = self._declared(self.sample, case.workload)
        return declared and _filled(declared, case.parameters, self._space)[1]

    def _declared(self, config: Config, workload: Workload) -> list[Declared] | None:
        """Return the function's parameters, unless the source hides them or the job's arguments give their order."""
        name = self.bare_name(config, workload)
        if name not in self._found:
            self._found[name] = find_prototype(self.sources.code(), name, defaults=True)
        kept_places = {each.name for each in self._shapes[workload].arguments if each.name in self._space}
        return self._found[name] if kept_places <= {each.name for each in self._found[name] or ()} else None

    def _slots(self, config: Config, workload: Workload) -> Sequence[_Passed]:
        given, declared = self._shapes[workload].parameters, self._declared(config, workload)
        return given if declared is None else _filled(declared, given, self._space)[0]

    def macros(self, config: Config) -> dict[str, str]:
        passed = self._passed(config, self._first_workload) | self._passed(self.sample, self._first_workload)
        return {name: value for name, value in super().macros(config).items() if name not in passed}

    def _passed(self, config: Config, workload: Workload) -> set[str]:
        return {each.name for each in self._slots(config, workload) if isinstance(each, Parameter)}

    def places(self, config: Config, workload: Workload) -> list[tuple[str, Real | None]]:
        """Return the name in each place of the call, with its value if it is a parameter that is passed as a number."""
        names = [each.name if isinstance(each, Parameter) else "" for each in self._slots(config, workload)]
        return [(name, config[name] if isinstance(config.get(name), Real) else None) for name in names]

    def call(self, config: Config, workload: Workload) -> str:
        """Return the functions that `guard.cpp` calls."""
        listed = [self._spelled(each, index, config) for index, each in enumerate(self._slots(config, workload))]
        call = f"(void)({self.entry(config, workload)}({', '.join(listed)}), truetune_result());"
        return (
            f"{PREAMBLE}void {ENTRY}(void **truetune_arguments) {{ {call} }}\n"
            f'#line 1 "init"\nextern "C" void truetune_init(void **) {{ {self._init}\n; }}\n'
        )

    def _spelled(self, slot: _Passed, index: int, config: Config) -> str:
        if isinstance(slot, str):
            return slot
        if slot.name in config:
            value = config[slot.name]
            if not isinstance(value, Real):
                text = "nullptr" if value is None else as_macro(value)
                return f"{{{text}}}" if isinstance(value, tuple) else text
            slot = Parameter(slot.name, "float" if isinstance(value, float) else "int")
        return passed(slot, f"truetune_arguments[{index}]")

    def source(self, config: Config, workload: Workload, definitions: str) -> str:
        """Return the file to compile: the user's, with `definitions` after its opening includes, and then the call."""
        main, sources = self.sources.main, self.sources_for(config, workload)
        opening = opening_of(sources).decode(errors="surrogateescape")
        if self.kernel.generator:  # the unpacked snapshot has the sample's text, and its includes
            text = sources.files[main].decode(errors="surrogateescape")
            return f'{opening}\n{_RESULT}{definitions}#line 1 "{main.name}"\n{text}{self.call(config, workload)}'
        return f'{opening}\n{_RESULT}{definitions}#include "{main.name}"\n{self.call(config, workload)}'
