"""How a Triton kernel uses each `constexpr` integer that sizes a block, read from its source.

A check shows that another size is right on the values that were captured. Whether it stays right when the lengths and
tables in the kernel's tensors change, only the source can tell. So the kernel is walked through, and each variable
gets the set of things that it was computed from.
"""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_UNKNOWN: Any = object()
_DEEPEST_CALL, _LONGEST_PATH = 8, 3
_RANGES = "range", "static_range"
_ON_FLOATS = "dot", "dot_scaled", "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sigmoid", "zeros", "zeros_like"


class _Counter(NamedTuple):
    """A program's number on an axis of the grid, or a loop's variable. `path` has a q or an r for each // and %."""

    axis: int | None
    loop: ast.AST | None = None
    tiles: frozenset[str] = frozenset()  # of a loop: those that decide how often it runs
    path: str = ""

    def overlaps(self, other: "_Counter") -> bool:
        """Return whether one may change with the other. A quotient and its remainder do not."""
        return self[:2] == other[:2] and (self.path.startswith(other.path) or other.path.startswith(self.path))


class _Fact(NamedTuple):
    """Something that a value was computed from.

    The kinds are `size` (a tile's value), `blocks` (a length over that), `lanes` (its `arange`), `count` (a counter),
    `step` (a counter times the tile), `argument` (any other), `loaded` (memory, at an address with these facts),
    `lowered` (a subtraction or division, after which an index may be below a bound that its position is beyond) and
    `programs` (the grid's size).
    """

    kind: str
    name: str = ""  # of the tile or the argument
    counter: _Counter | None = None
    address: frozenset["_Fact"] = frozenset()


_LOWERED, _PROGRAMS = _Fact("lowered"), _Fact("programs")


class _Value(NamedTuple):
    facts: frozenset[_Fact] = frozenset()
    constant: Any = _UNKNOWN
    argument: str | None = None  # if it is one of the kernel's, unchanged

    def of(self, kind: str) -> list[_Fact]:
        return [each for each in self.facts if each.kind == kind]

    def names(self, kind: str) -> set[str]:
        return {each.name for each in self.of(kind)}


def _joined(values: Iterable[_Value], more: Iterable[_Fact] = ()) -> _Value:
    return _Value(frozenset(more).union(*(each.facts for each in values)))


@dataclass
class Usage:
    """What the kernel does with one tile."""

    counters: set[_Counter] = field(default_factory=set)  # by which it moves from one block to the next
    extents: list[str] = field(default_factory=list)  # the arguments that it may divide up, the likeliest first
    is_masked: bool = False  # as it moves, its indices are compared with something
    has_computed_bound: bool = False  # one of those comparisons is not simply of its indices with an argument
    has_unmasked_store: bool = False  # some store moves with the tile, and its mask does not depend on the indices
    must_cover: bool = False  # somewhere they are compared without having moved, so one block may have to hold all
    must_cover_data: bool = False  # and with a value from memory
    is_in_data: bool = False  # a table in memory has an entry for each block, or holds numbers of blocks
    lengths: set[str] = field(default_factory=set)  # the arguments in the address of a load that says how far it moves
    follows_data: bool = False  # some bound or address of the kernel's comes from memory
    # A program may go on to further blocks by a stride that does not follow the grid. Under another size, some lengths
    # then have blocks that are taken twice, or never.
    has_fixed_stride: bool = False  # it does, and the grid changes with the tile
    # It does, from the program's number on this axis and by this argument or constant, and the grid stays as it is.
    strides: set[tuple[int, Any]] = field(default_factory=set)

    @property
    def axes(self) -> set[int]:
        return {each.axis for each in self.counters if each.axis is not None}

    @property
    def shares_its_axis(self) -> bool:
        """Whether its block's number is only a part of the program's, as where one axis holds rows and columns."""
        return any(each.path for each in self.counters if each.axis is not None)


@functools.lru_cache(maxsize=256)
def usage_of(source: str, constants: tuple[tuple[str, Any], ...]) -> Mapping[str, Usage]:
    """Return the tiles of a module's last function. `constants` are its `constexpr` arguments, and those that are None.

    >>> source = '''def scale(x, n, BLOCK, FACTOR):
    ...     i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ...     tl.store(x + i, tl.load(x + i, i < n) * FACTOR, i < n)'''
    >>> [(name, each.axes, each.extents) for name, each in usage_of(source, (("BLOCK", 64), ("FACTOR", 2))).items()]
    [('BLOCK', {0}, ['n'])]
    """
    functions = {each.name: each for each in ast.parse(source).body if isinstance(each, ast.FunctionDef)}
    powers = [name for name, value in constants if type(value) is int and value > 0 and value.bit_count() == 1]
    tiles = _Walk(functions, dict(constants), powers).ranged
    # The first walk found which powers of two are tiles. The second knows the rest as constants, and so skips the
    # branches that they rule out.
    return _Walk(functions, dict(constants), tiles).usage()


class _Walk:
    """Walks the last of `functions`, taking `tiles` for the candidates, and notes how each is used."""

    def __init__(self, functions: Mapping[str, ast.FunctionDef], constants: dict[str, Any], tiles: Iterable[str]):
        self.ranged: set[str] = set()  # the tiles that size an `arange` or a block pointer
        self._functions, self._depth = functions, 0
        self._found: dict[str, Usage] = defaultdict(Usage)
        self._steering: set[_Fact] = set()  # the loads that addresses, masks, bounds and branches are computed from
        self._addresses: set[frozenset[_Fact]] = set()  # of all loads and stores
        self._stores: set[tuple[frozenset[_Fact], frozenset[_Fact]]] = set()  # the address and the mask of each
        self._loops: list[_Counter] = []
        self._returned: list[_Value] = []
        kernel = list(functions.values())[-1]
        self._order = [each.arg for each in kernel.args.args]
        self._names = {e: _Value(frozenset([_Fact("argument", e)]), constants.get(e, _UNKNOWN), e) for e in self._order}
        self._names |= {name: _Value(frozenset([_Fact("size", name)])) for name in tiles}
        self._block(kernel.body)

    def usage(self) -> dict[str, Usage]:
        found = {name: self._found[name] for name in self._order if name in self.ranged}
        for name, usage in found.items():
            lanes = _Fact("lanes", name)
            # A check shows a wrong size for a block's own scale or sum, unless the captured lengths were too short.
            unchecked = self._addresses if usage.lengths else {each.address for each in self._steering}
            usage.is_in_data |= any(lanes not in address and _follows_blocks(address, usage) for address in unchecked)
            unmasked = (address for address, mask in self._stores if lanes not in mask)
            usage.has_unmasked_store = any(lanes in address or _follows_blocks(address, usage) for address in unmasked)
            # A program that stores only a block of its own may read any others, as in attention or a convolution.
            stored = [_Value(address) for address, _ in self._stores if _moves_with_the_grid(_Value(address), name)]
            usage.has_fixed_stride &= not stored or any(_has_fixed_stride(each, name) for each in stored)
            usage.follows_data = bool(self._steering)
            usage.extents = list(dict.fromkeys(usage.extents))
        return found

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for node in statements:
            match node:
                case ast.Assign([*targets], value):
                    self._assign(targets, value)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign([target], value)
                case ast.AugAssign(ast.Name(name), operator, value):
                    self._assign([node.target], ast.BinOp(ast.Name(name, ast.Load()), operator, value))
                case ast.If(test, body, otherwise):
                    self._branch(self._note_steering(self._value(test)), body, otherwise)
                case ast.For():
                    self._for(node)
                case ast.While(test, body):
                    steps = [each for each in body if isinstance(each, ast.AugAssign)]
                    added = [self._value(e.value) for e in steps if _names_in(e.target)[0] in _names_in(test)]
                    tiles = frozenset(_joined(added).names("size"))
                    self._note_bounds(tiles, self._value(test))
                    self._repeat(_Counter(None, node, tiles), [ast.If(test, body, [])])
                case ast.With(_, body):
                    self._block(body)
                case ast.Return(ast.expr() as value):
                    self._returned.append(self._value(value))
                case ast.Expr(value):
                    self._value(value)

    def _assign(self, targets: Sequence[ast.expr], node: ast.expr) -> None:
        if isinstance(targets[0], ast.Tuple) and isinstance(node, ast.Tuple) and len(targets[0].elts) == len(node.elts):
            pairs = [(target, self._value(each)) for target, each in zip(targets[0].elts, node.elts, strict=True)]
        else:
            pairs = [(target, self._value(node)) for target in targets]
        for target, value in pairs:
            for name in _names_in(target):
                if self._loops and name in _names_in(node):  # it goes on from its value in the last round
                    value = self._stepped(_joined([value], [_Fact("count", counter=self._loops[-1])]), self._loops[-1:])
                self._names[name] = value

    def _branch(self, test: _Value, body: Sequence[ast.stmt], otherwise: Sequence[ast.stmt]) -> None:
        if test.constant is not _UNKNOWN:
            self._block(body if test.constant else otherwise)
            return
        before = dict(self._names)
        self._block(body)
        after, self._names = self._names, before
        self._block(otherwise)
        self._merge(after)

    def _merge(self, other: Mapping[str, _Value]) -> None:
        for name, value in other.items():
            if self._names.setdefault(name, value) != value:
                self._names[name] = _joined([value, self._names[name]])

    def _for(self, node: ast.For) -> None:
        is_range = isinstance(node.iter, ast.Call) and _called(node.iter) in _RANGES
        arguments = node.iter.args if is_range and isinstance(node.iter, ast.Call) else [node.iter]
        values = [self._note_steering(self._value(each)) for each in arguments]
        start, step = _joined(values[:1] if len(values) > 1 else ()), _joined(values[2:3])
        loop = _Counter(None, node, frozenset(_joined(values[:2]).names("blocks") | step.names("size")))
        self._note_bounds(loop.tiles, _joined(values))
        if len(values) == 3 and not (step.of("size") or step.of("programs")) and values[2].constant != 1:
            axes = {e.counter.axis for e in start.of("count") if e.counter and e.counter.axis is not None}
            for tile in loop.tiles:
                self._found[tile].strides |= {(axis, values[2].argument or values[2].constant) for axis in axes}
        variable = self._stepped(_joined([step], [_Fact("count", counter=loop), *start.of("step")]), [loop])
        self._names |= dict.fromkeys(_names_in(node.target), variable)
        self._repeat(loop, node.body)

    def _note_bounds(self, tiles: Iterable[str], bounds: _Value) -> None:
        """Note the tensors from which the bounds of these tiles were loaded."""
        for tile in tiles:
            self._found[tile].lengths |= _joined(_Value(each.address) for each in bounds.of("loaded")).names("argument")

    def _repeat(self, loop: _Counter, body: Sequence[ast.stmt]) -> None:
        """Walk a loop's body twice. The first walk only finds what one round hands to the next."""
        found, before = self._found, dict(self._names)
        self._loops.append(loop)
        self._found = defaultdict(Usage)
        self._block(body)
        self._merge(before)
        self._found = found
        self._block(body)
        self._merge(before)
        self._loops.pop()

    def _stepped(self, value: _Value, counters: Iterable[_Counter]) -> _Value:
        """Turn a value's sizes into steps. A loop that runs as often whatever the size makes no step."""
        sizes = value.names("size")
        steps = [_Fact("step", tile, e) for tile in sizes for e in counters if e.axis is not None or tile in e.tiles]
        for each in steps:
            assert each.counter
            self._found[each.name].counters.add(each.counter)
        return _Value((value.facts - {_Fact("size", each.name) for each in steps}).union(steps))

    def _note_steering(self, value: _Value) -> _Value:
        self._steering.update(value.of("loaded"))
        return value

    def _value(self, node: ast.expr) -> _Value:
        match node:
            case ast.Name(name):
                return self._names.get(name, _Value())
            case ast.Call():
                return self._call(node)
            case ast.IfExp(test, body, otherwise) if (known := self._value(test).constant) is not _UNKNOWN:
                return self._value(body if known else otherwise)
        if (constant := self._constant(node)) is not _UNKNOWN:
            return _Value(constant=constant)
        parts = [self._value(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        match node:
            case ast.Compare():
                self._compare(parts)
                return _Value(frozenset(each for each in _joined(parts).facts if each.kind != "size"))
            case ast.BinOp(op=ast.Mult()):
                return self._product(*parts)
            case ast.BinOp(op=ast.FloorDiv() | ast.Div()):
                return self._quotient(parts[0], parts[1], "q")
            case ast.BinOp(op=ast.Mod()):
                return self._quotient(parts[0], parts[1], "r")
            case ast.BinOp(op=ast.Sub() | ast.RShift()):
                return _joined(parts, [_LOWERED])
        return _joined(parts)

    def _constant(self, node: ast.expr) -> Any:
        """Return the value of an expression that only constants decide."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._names.get(name, _Value()).constant
            case ast.UnaryOp(ast.Not(), operand) if (value := self._constant(operand)) is not _UNKNOWN:
                return not value
            case ast.BoolOp(operator, operands):
                values, decisive = [self._constant(each) for each in operands], isinstance(operator, ast.Or)
                if any(each is not _UNKNOWN and bool(each) is decisive for each in values):
                    return decisive
                return _UNKNOWN if any(each is _UNKNOWN for each in values) else not decisive
            case ast.Compare(left, [comparison], [right]):
                return _compared(self._constant(left), comparison, self._constant(right))
        return _UNKNOWN

    def _compare(self, sides: Sequence[_Value]) -> None:
        both = self._note_steering(_joined(sides))
        for tile in both.names("lanes"):
            usage = self._found[tile]
            usage.extents += [each.argument for each in sides if each.argument]
            if tile in both.names("step"):
                usage.is_masked = True
                usage.has_fixed_stride |= any(_has_fixed_stride(each, tile) for each in sides)
                usage.has_computed_bound |= len(sides) > 1 and not all(map(_is_plain_side, sides))
                self._note_bounds([tile], both)
            else:
                usage.must_cover = True
                usage.must_cover_data |= bool(both.of("loaded"))

    def _product(self, left: _Value, right: _Value) -> _Value:
        for number, size in (left, right), (right, left):
            if size.of("size") and not (size.of("count") or size.of("lanes") or size.of("loaded")):
                if number.of("loaded"):  # a number of blocks from memory, unless it was divided by this tile here
                    for tile in size.names("size") - number.names("blocks"):
                        self._found[tile].is_in_data = True
                return _joined([number, self._stepped(size, [e.counter for e in number.of("count") if e.counter])])
        return _joined([left, right])

    def _quotient(self, left: _Value, right: _Value, part: str) -> _Value:
        def divided(fact: _Fact) -> _Fact:
            if fact.kind != "count" or not fact.counter:
                return fact
            return fact._replace(counter=fact.counter._replace(path=(fact.counter.path + part)[:_LONGEST_PATH]))

        tiles = right.names("size")
        if left.argument:
            for tile in tiles:
                self._found[tile].extents.insert(0, left.argument)
        facts = {*map(divided, left.facts), *right.facts} - {_Fact("size", each) for each in tiles}
        if left.of("lanes"):
            facts.add(_LOWERED)
        return _Value(frozenset(facts).union(_Fact("blocks", each) for each in tiles))

    def _call(self, node: ast.Call) -> _Value:
        name = _called(node)
        if name in ("make_block_ptr", "make_tensor_descriptor"):
            return self._block_pointer(node, has_offsets=name == "make_block_ptr")
        values = [self._value(each) for each in node.args]
        named = {each.arg or "": self._value(each.value) for each in node.keywords}
        if isinstance(node.func, ast.Name) and name in self._functions and self._depth < _DEEPEST_CALL:
            return self._inlined(self._functions[name], values, named)
        owner = self._value(node.func)  # of a method
        values += named.values()
        if name in ("to", "cast", "multiple_of", "max_contiguous") and values:
            return owner if owner.facts or name == "to" else values[0]
        if name == "program_id" and values and type(values[0].constant) is int:
            return _Value(frozenset([_Fact("count", counter=_Counter(values[0].constant))]))
        if name == "num_programs":
            return _Value(frozenset([_PROGRAMS]))
        if name == "arange":
            tiles = _joined(values).names("size")
            self.ranged |= tiles
            return _Value(frozenset(_Fact("lanes", each) for each in tiles))
        if name == "cdiv" and len(values) == 2:
            return self._quotient(values[0], values[1], "q")
        if name in ("load", "store") or name.startswith("atomic_"):
            mask = values[2] if len(node.args) > 2 else named.get("mask", _Value())
            return self._access(name, owner, values, mask, is_checked="boundary_check" in named)
        return _Value() if name in _ON_FLOATS else _joined([owner, *values])

    def _access(
        self, name: str, descriptor: _Value, values: Sequence[_Value], mask: _Value, is_checked: bool
    ) -> _Value:
        """Note a load, a store or an atomic. A descriptor or a `boundary_check` masks it by its own address."""
        address = self._note_steering(_joined([descriptor, *values[:1]]))
        if is_checked or descriptor.facts:
            self._compare([address])
            mask = address
        facts = _without_loads(address)
        self._addresses.add(facts)
        if name != "load":
            self._stores.add((facts, _without_loads(mask)))
        return _Value(frozenset([_Fact("loaded", address=facts)]))

    def _block_pointer(self, node: ast.Call, has_offsets: bool) -> _Value:
        names = ["base", "shape", "strides", *(["offsets"] if has_offsets else []), "block_shape"]
        given = dict(zip(names, node.args, strict=False)) | {each.arg: each.value for each in node.keywords if each.arg}
        shape, block = (getattr(given.get(name), "elts", ()) for name in ("shape", "block_shape"))
        for extent, size in zip(map(self._value, shape), map(self._value, block), strict=False):
            for tile in size.names("size"):
                if extent.argument:
                    self._found[tile].extents.append(extent.argument)
                else:
                    self._found[tile].has_computed_bound = True
        tiles = self._value(given.pop("block_shape", ast.Constant(None))).names("size")
        self.ranged |= tiles
        return _joined(map(self._value, given.values()), [_Fact("lanes", each) for each in tiles])

    def _inlined(self, function: ast.FunctionDef, values: Sequence[_Value], named: dict[str, _Value]) -> _Value:
        outer = self._names, self._returned, self._loops
        self._names = dict(zip((each.arg for each in function.args.args), values, strict=False)) | named
        self._returned, self._loops, self._depth = [], [], self._depth + 1
        self._block(function.body)
        returned = _joined(self._returned)
        (self._names, self._returned, self._loops), self._depth = outer, self._depth - 1
        return returned


def _follows_blocks(address: Iterable[_Fact], usage: Usage) -> bool:
    """Return whether an address may change when a tile moves to its next block."""
    return any(fact.counter.overlaps(counter) for fact in address if fact.counter for counter in usage.counters)


def _moves_with_the_grid(indices: _Value, tile: str) -> bool:
    counters = [each.counter for each in indices.of("step") if each.name == tile and each.counter]
    return tile in indices.names("lanes") and any(each.axis is not None for each in counters)


def _has_fixed_stride(indices: _Value, tile: str) -> bool:
    """Return whether a tile's indices move with the grid and also with a loop, whose step is not the grid's size."""
    loops = [each.counter for each in indices.of("count") if each.counter and each.counter.loop]
    is_in_its_loop = any(tile in each.tiles or not each.tiles for each in loops)  # and not in another tile's
    return _moves_with_the_grid(indices, tile) and is_in_its_loop and not indices.of("programs")


def _without_loads(value: _Value) -> frozenset[_Fact]:
    """Return a value's facts with each load replaced by its lanes: an index from memory has those of its address."""
    loads = value.of("loaded")
    return value.facts.difference(loads).union(fact for load in loads for fact in load.address if fact.kind == "lanes")


def _is_plain_side(side: _Value) -> bool:
    """Return whether one side of a comparison is a tile's own indices, an argument as it was passed, or zero."""
    if side.of("lanes"):
        return all(each.kind in ("lanes", "step", "count", "programs") for each in side.facts)
    return bool(side.argument) or side.constant == 0


def _called(node: ast.Call) -> str:
    return getattr(node.func, "attr", None) or str(getattr(node.func, "id", ""))


def _names_in(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]


def _compared(left: Any, comparison: ast.cmpop, right: Any) -> Any:
    if left is _UNKNOWN or right is _UNKNOWN:
        return _UNKNOWN
    outcomes = {ast.Eq: left == right, ast.NotEq: left != right, ast.Is: left == right, ast.IsNot: left != right}
    if isinstance(left, int | float) and isinstance(right, int | float):
        outcomes |= {ast.Lt: left < right, ast.LtE: left <= right, ast.Gt: left > right, ast.GtE: left >= right}
    return outcomes.get(type(comparison), _UNKNOWN)
