"""What a Triton kernel does with each pointer, since Triton has no `Out`. Read from its IR."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass

FOREIGN = -1  # a pointer made from an integer, such as an entry of a table

_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_LINE = re.compile(r'\s*(?:((?:%[\w.$-]+(?::\d+)?(?:, )?)+) = )?"?([\w.]+)"?(.*)')
_NOISE = re.compile(r' loc\(.*\)|(?<=[ =])"[^"]*"')
_READS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
_WRITES = ("tt.store", "tt.descriptor_store", "tt.descriptor_scatter")
_BOTH = ("tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce")
_OPAQUE = ("tt.call", "tt.elementwise_inline_asm", "tt.extern_elementwise", "cf.br", "cf.cond_br")


@dataclass(frozen=True)
class Access:
    """Pointers are numbered in the order of the kernel's tensor arguments."""

    reads: frozenset[int] = frozenset()
    writes: frozenset[int] = frozenset()
    iterates: bool = False  # it has a while loop, which other values may keep from ending
    quantizes: bool = False  # it rounds floats to integers, which may then differ by one
    tiled: frozenset[int] = frozenset()  # written a block at a time; the others get single values

    def __or__(self, other: "Access") -> "Access":
        both = self.reads | other.reads, self.writes | other.writes
        return Access(
            *both, self.iterates or other.iterates, self.quantizes or other.quantizes, self.tiled | other.tiled
        )


@functools.lru_cache(maxsize=32)  # configs that differ only in warps or stages share their IR
def read_access(ir: str, pointers: int) -> Access:
    """Follow each pointer to the loads, stores and atomics that it reaches. What is unclear is read and written."""
    iterates = "scf.while" in ir
    quantizes = "arith.fptosi" in ir or "arith.fptoui" in ir
    header, _, body = ir.partition("tt.func public")[2].partition("\n")
    roots = re.findall(r"(%[\w.$-]+): !tt\.(?:ptr|tensordesc)<", header)
    if len(roots) != pointers or not body:
        every = frozenset(range(pointers))
        return Access(every, every, iterates, quantizes, every)
    flow = _Flow(body.partition("tt.func")[0].partition("\n#loc")[0].splitlines())
    derived = {index: flow.reached_from({root}) for index, root in enumerate(roots)}
    derived[FOREIGN] = flow.reached_from(flow.from_integers.difference(*derived.values()))
    reads, writes, tiled = (
        frozenset(index for index, values in derived.items() if values & used)
        for used in (flow.read, flow.written, flow.tiled)
    )
    return Access(reads, writes, iterates, quantizes, tiled)


class _Flow:
    """Which values are computed from which, and which are used as addresses."""

    def __init__(self, lines: list[str]) -> None:
        self._feeds: dict[str, set[str]] = defaultdict(set)
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.tiled: set[str] = set()
        self.from_integers: set[str] = set()
        self._regions: list[tuple[str, list[str], list[str]]] = []  # each open operation, its results and arguments
        for line in lines:
            if "arith.constant" not in line:
                self._take(_NOISE.sub("", line).strip())

    def reached_from(self, roots: set[str]) -> set[str]:
        reached, pending = set(roots), list(roots)
        while pending:
            new = self._feeds[pending.pop()] - reached
            reached |= new
            pending += new
        return reached

    def _pass(self, sources: list[str], targets: list[str]) -> None:
        for source, target in zip(sources, targets, strict=False):
            self._feeds[source].add(target)

    def _take(self, line: str) -> None:
        if line.startswith("}") and self._regions and not line.endswith("{"):
            self._regions.pop()
        elif line.startswith("^") and self._regions:  # the body of a while loop takes what its condition passes on
            self._pass(self._regions[-1][1], _VALUE.findall(line))
        elif found := _LINE.match(line):
            results = [
                f"{name}#{index}" if count else name
                for name, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", found[1] or "")
                for index in range(int(count or 1))
            ]
            self._operation(found[2], results, found[3])

    def _operation(self, name: str, results: list[str], rest: str) -> None:
        operands = _VALUE.findall(rest)
        if rest.endswith("{"):
            loop = rest.partition("iter_args")[2] if name == "scf.for" else rest
            carried = re.findall(r"(%[\w.$-]+) = (%[\w.$#-]+)", loop)
            arguments, initial = [each for each, _ in carried], [each for _, each in carried]
            self._pass(initial, arguments)
            self._pass(initial if name == "scf.for" else [], results)
            self._regions.append((name, results, arguments))
        elif name in ("scf.yield", "scf.condition") and self._regions:
            owner, outer_results, arguments = self._regions[-1]
            if name == "scf.condition":
                self._pass(operands[1:], outer_results)
            else:
                self._pass(operands, arguments)
                self._pass(operands, [] if owner == "scf.while" else outer_results)
        elif name in _READS + _WRITES + _BOTH:
            self.read.update(operands[:1] if name not in _WRITES else ())
            self.written.update(operands[:1] if name not in _READS else ())
            self.tiled.update(operands[:1] if name not in _READS and "tensor<" in rest else ())
        else:
            if name in _OPAQUE:
                self.read.update(operands)
                self.written.update(operands)
            self.from_integers.update(results if name == "tt.int_to_ptr" else ())
            for operand in operands:
                self._feeds[operand].update(results)
