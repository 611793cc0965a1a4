"""What a Triton kernel does with each pointer, since Triton has no `Out`. Read from its IR."""

import functools
import operator
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

FOREIGN = -1  # a pointer made from an integer, such as an entry of a table

_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_NAME = re.compile(r"%[\w.$-]+")
_DEFINED = re.compile(r"^%[^=]* = |%[\w.$-]+ = ")  # an operation's results, and a loop's variables
_LINE = re.compile(r"(?:((?:%[\w.$-]+(?::\d+)?(?:, )?)+) = )?([\w.]+)(.*)")
_QUOTED_NAME = re.compile(r'"(\w+\.[\w.]+)"(?=\(%)')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_READS = ("tt.load", "tt.atomic_load", "tt.atomic_poll", "tt.descriptor_load", "tt.descriptor_gather")
_WRITES = ("tt.store", "tt.atomic_store", "tt.descriptor_store", "tt.descriptor_scatter")
_BOTH = ("tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce")
_OPAQUE = ("tt.call", "tt.elementwise_inline_asm", "tt.extern_elementwise", "cf.br", "cf.cond_br")
_HARMLESS = re.compile(  # operations that touch no global memory
    r"(arith|math|ub)\..*|scf\.(for|if|while|yield|condition)|(gpu|ttg)\.(local_)?barrier|llvm\.intr\.assume|"
    r"ttg\.convert_layout|gluon\.set_auto_layout|"
    r"tt\.(addptr|advance|approx_divf|assert|bitcast|broadcast|cat|clampf|dot|dot_scaled|expand_dims|fp_to_fp|gather|"
    r"get_num_programs|get_program_id|grid_dependency_\w+|histogram|int_to_ptr|join|make_range|make_tensor_descriptor|"
    r"make_tensor_ptr|(map_elementwise|reduce|scan)(\.return)?|mulhiui|precise_divf|precise_sqrt|print|ptr_to_int|"
    r"reshape|return|splat|split|trans|unsplat)"
)


class Loaded(NamedTuple):
    """Pointers that a kernel makes from integers. `tables` are the arguments that it loads those from, if known."""

    tables: frozenset[int]
    read: bool
    written: bool


@dataclass(frozen=True)
class Access:
    """Pointers are numbered in the order of the kernel's tensor arguments."""

    reads: frozenset[int] = frozenset()
    writes: frozenset[int] = frozenset()
    iterates: bool = False  # it has a while loop, which other values may keep from ending
    quantizes: bool = False  # it rounds floats to integers, which may then differ by one
    tiled: frozenset[int] = frozenset()  # written a block at a time; the others get single values
    loaded: frozenset[Loaded] = frozenset()
    hides_code: bool = False  # some of its code cannot be read, and may use any integer as an address
    is_guess: bool = False  # the roles are not known, so every pointer counts as read and written

    def __or__(self, other: "Access") -> "Access":
        return Access(*map(operator.or_, vars(self).values(), vars(other).values()))


@functools.lru_cache(maxsize=32)  # configs that differ only in warps or stages share their IR
def read_access(ir: str, pointers: int) -> Access:
    """Follow each pointer to the loads, stores and atomics that it reaches. What is unclear is read and written."""
    found = Access(
        iterates="scf.while" in ir or "tt.atomic_poll" in ir,
        quantizes="arith.fptosi" in ir or "arith.fptoui" in ir,
        hides_code="tt.call" in ir or "pure = false" in ir,
    )
    every = frozenset(range(pointers))
    worst_case = found | Access(every, every, iterates=True, tiled=every, hides_code=True, is_guess=True)
    if "tt.int_to_ptr" in ir:
        worst_case |= Access(loaded=frozenset([Loaded(every, True, True)]))
    header, _, body = ir.partition("tt.func public")[2].partition("\n")
    roots = re.findall(r"(%[\w.$-]+): !tt\.(?:ptr|tensordesc)<", header)
    if len(roots) != pointers or not body:
        return worst_case
    flow = _Flow(body.partition("tt.func")[0].partition("\n#loc")[0].splitlines())
    derived = {index: flow.reached_from({root}) for index, root in enumerate(roots)}
    made = flow.from_integers.difference(*derived.values())
    derived[FOREIGN] = flow.reached_from(made)
    if flow.has_unknown or flow.addresses.difference(*derived.values()):
        return worst_case
    reads, writes, tiled = (
        frozenset(index for index, values in derived.items() if values & used)
        for used in (flow.read, flow.written, flow.tiled)
    )
    return replace(found, reads=reads, writes=writes, tiled=tiled, loaded=_loaded(flow, derived, made))


def _loaded(flow: "_Flow", derived: dict[int, set[str]], made: set[str]) -> frozenset[Loaded]:
    if not made:
        return frozenset()
    contents = {
        index: flow.reached_from({result for address in values for result in flow.loads.get(address, ())})
        for index, values in derived.items()
    }
    found = set()
    for pointer in made:
        tables = frozenset(index for index, values in contents.items() if pointer in values)
        reached = flow.reached_from({pointer})
        known = frozenset() if FOREIGN in tables else tables  # a table that another points to is not followed
        found.add(Loaded(known, bool(reached & flow.read), bool(reached & flow.written)))
    return frozenset(found)


class _Flow:
    """Which values are computed from which, and which are used as addresses."""

    def __init__(self, lines: list[str]) -> None:
        self._feeds: dict[str, set[str]] = defaultdict(set)
        self.loads: dict[str, set[str]] = defaultdict(set)  # by address: the values that are read there
        self.addresses: set[str] = set()
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.tiled: set[str] = set()
        self.from_integers: set[str] = set()
        self.has_unknown = False
        self._regions: list[tuple[str, list[str], list[str]]] = []  # each open operation, its results and arguments
        self._definitions: Counter[str] = Counter()
        for line in lines:
            self._read_line(self._renamed(_LOCATION.sub("", _STRING.sub("", _QUOTED_NAME.sub(r"\1", line))).strip()))

    def _renamed(self, line: str) -> str:
        """Give each value a name of its own. Two loops or branches may use the same names for different values."""
        defined = line if line.startswith("^") else " ".join(_DEFINED.findall(line))
        self._definitions.update(_NAME.findall(defined))
        return _NAME.sub(lambda name: name[0] + "$" * self._definitions[name[0]], line)

    def reached_from(self, roots: set[str]) -> set[str]:
        reached, pending = set(roots), list(roots)
        while pending:
            new = self._feeds[pending.pop()] - reached
            reached |= new
            pending += new
        return reached

    def _connect(self, sources: list[str], targets: list[str]) -> None:
        for source, target in zip(sources, targets, strict=False):
            self._feeds[source].add(target)

    def _read_line(self, line: str) -> None:
        if line.startswith("}") and self._regions and not line.endswith("{"):
            self._regions.pop()
        elif line.startswith("^") and self._regions:  # the body of a while loop takes what its condition passes on
            self._connect(self._regions[-1][1], _VALUE.findall(line))
        elif found := _LINE.match(line):
            results = [
                f"{name}#{index}" if count else name
                for name, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", found[1] or "")
                for index in range(int(count or 1))
            ]
            self._operation(found[2], results, found[3])

    def _operation(self, name: str, results: list[str], rest: str) -> None:
        operands = _VALUE.findall(rest)
        self.has_unknown |= not (name in _READS + _WRITES + _BOTH + _OPAQUE or _HARMLESS.fullmatch(name))
        if rest.endswith("{"):
            loop = rest.partition("iter_args")[2] if name == "scf.for" else rest
            carried = re.findall(r"(%[\w.$-]+) = (%[\w.$#-]+)", loop)
            arguments, initial = [each for each, _ in carried], [each for _, each in carried]
            self._connect(initial, arguments)
            if name == "scf.for":  # it may run no round
                self._connect(initial, results)
            self._regions.append((name, results, arguments))
        if name in ("scf.yield", "scf.condition") and self._regions:
            owner, outer_results, arguments = self._regions[-1]
            if name == "scf.condition":
                self._connect(operands[1:], outer_results)
            else:
                self._connect(operands, arguments)
                if owner != "scf.while":
                    self._connect(operands, outer_results)
        elif name in _READS + _WRITES + _BOTH:
            address = operands[0]
            self.addresses.add(address)
            self.loads[address].update(results)
            if name not in _WRITES:
                self.read.add(address)
            if name not in _READS:
                self.written.add(address)
                if "tensor<" in rest:
                    self.tiled.add(address)
        elif not name.startswith("scf."):
            if name in _OPAQUE:
                for used in (self.read, self.written, self.tiled):
                    used.update(operands)
            if name == "tt.int_to_ptr":
                self.from_integers.update(results)
            for operand in operands:
                self._feeds[operand].update(results)
