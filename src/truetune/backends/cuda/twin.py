"""The deadline twin: a kernel's PTX with checks that make it exit when it is overdue.

The twin has one global, `DEADLINE_SYMBOL`, of three 64-bit words. Before a launch the host writes the limit in
nanoseconds and two zeros. The first block puts its start time in the second word, and the third is non-zero
afterwards if any thread left early. A twin that was stopped leaves its buffers and globals half written.

Threads leave at three kinds of place:

- At the entry, a block leaves whole or not at all.
- In a loop. The timer is slow to read, so each turn only lowers a count in a register, the "fuel", by the size of its
  loop, and the timer is read when that runs out. A counted loop is cut into stretches instead, with no check
  inside, so that ptxas still unrolls it. A thread raises the flag before it leaves.
- After a barrier or a warp collective, if the flag is up. Exits release both, and the threads released would go on
  with values that nobody wrote, perhaps as addresses. Only their own block matters, so this read stays in L1.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from truetune.backends.cuda.statements import Counter, PtxFunction, Statement, blank_noise, counter, functions
from truetune.core.errors import InputError, suggest

DEADLINE_SYMBOL = "truetune_deadline"

_UNSAFE_OPCODE = re.compile(r"mbarrier|cluster|wgmma|tcgen05|tensormap|\.bulk|setmaxnreg|^mapa|^getctarank")
_UNSAFE_REGISTER = re.compile(r"%(n?clusterid|cluster_|is_explicit_cluster|envreg)")  # grid sync reads an envreg
_CLUSTER_DIRECTIVE = re.compile(r"\.(reqnctapercluster|explicitcluster|blocksareclusters)\b")
_VARIABLE = re.compile(r"(?<!\S)\.global\s[^;=]*?([\w$]+)\s*(?:\[\d*\]\s*)*[;=]")
_SYSTEM_CALLS = {"vprintf", "malloc", "free", "__assertfail"}
_WARP_COLLECTIVES = {"shfl", "vote", "match", "redux", "elect"}
_WHOLE_WARP = "-1"

_FUEL = 4096  # about this many simple instructions run between two readings of the timer
_MOST_COST = _FUEL // 8  # a large loop may skip most of its text, so its size must not force a reading each turn
_MEMORY_COST = 16  # the fuel that a load or a store off the chip costs
_SLOW_COST = 256  # likewise for a call or an atomic

_REGISTERS = """
.reg .pred %truetune_p, %truetune_late;
.reg .b32 %truetune_fuel, %truetune_a, %truetune_b, %truetune_stop32;
.reg .b64 %truetune_now, %truetune_start, %truetune_word, %truetune_stop64;
"""
_REFUEL = f"mov.b32 %truetune_fuel, {_FUEL};\n"
_READ_START = f"""
mov.u64 %truetune_now, %globaltimer;
ld.relaxed.cta.global.u64 %truetune_start, [{DEADLINE_SYMBOL}+8];
setp.eq.u64 %truetune_p, %truetune_start, 0;
"""
_COMPARE = f"""
setp.gt.u64 %truetune_p, %truetune_now, %truetune_start;
setp.ne.and.u64 %truetune_p, %truetune_start, 0, %truetune_p;
sub.u64 %truetune_now, %truetune_now, %truetune_start;
ld.relaxed.cta.global.u64 %truetune_word, [{DEADLINE_SYMBOL}];
setp.gt.and.u64 %truetune_late, %truetune_now, %truetune_word, %truetune_p;
"""
_READ_FLAG = f"ld.relaxed.cta.global.u32 %truetune_a, [{DEADLINE_SYMBOL}+16];\n"
# ptxas would move a plain read ahead of the collective, which orders no memory. It cannot move this one.
_READ_FLAG_IF_LANES_ARE_MISSING = f"""
activemask.b32 %truetune_a;
not.b32 %truetune_a, %truetune_a;
setp.ne.u32 %truetune_p, %truetune_a, 0;
@%truetune_p {_READ_FLAG}"""
_RAISE_FLAG = f"""{_READ_FLAG}
setp.eq.and.u32 %truetune_p, %truetune_a, 0, %truetune_late;
@%truetune_p st.relaxed.gpu.global.u32 [{DEADLINE_SYMBOL}+16], 1;
"""
_ENTRY = f"""
mov.u32 %truetune_a, %tid.x;
mov.u32 %truetune_b, %tid.y;
or.b32 %truetune_a, %truetune_a, %truetune_b;
mov.u32 %truetune_b, %tid.z;
or.b32 %truetune_a, %truetune_a, %truetune_b;
mov.pred %truetune_late, 0;
setp.ne.u32 %truetune_p, %truetune_a, 0;
@%truetune_p bra $truetune_decided;
{_READ_START}
@%truetune_p atom.relaxed.gpu.global.cas.b64 %truetune_start, [{DEADLINE_SYMBOL}+8], 0, %truetune_now;
{_COMPARE}{_RAISE_FLAG}
$truetune_decided:
bar.red.or.pred %truetune_late, 0, %truetune_late;
@%truetune_late exit;
"""


@dataclass(frozen=True)
class _Edit:
    start: int
    end: int
    text: str


def instrument(ptx: str, entry: str, threads: int | None = None) -> str | None:
    """Return the PTX of the twin of the kernel `entry`, or None if its threads cannot exit safely.

    The checks cost registers. `threads` keeps the twin launchable with blocks of that size.
    """
    code = blank_noise(ptx)
    module = functions(code)
    kernels = [name for name, function in module.items() if function.is_kernel]
    if entry not in kernels:
        raise InputError(f"the PTX has no kernel named {entry}. {suggest(entry, kernels)}")
    kernel = module[entry]
    calls = {name: set(_callees(function, module)) for name, function in module.items()}
    names = _reachable(entry, calls) | {entry}
    used = [function for name, function in module.items() if name in names]
    statements = [statement for function in used for statement in function.statements]
    preamble = re.search(r"\.address_size\s+64", code)
    if (
        not preamble
        or DEADLINE_SYMBOL in code
        or names - module.keys() - _SYSTEM_CALLS
        or _CLUSTER_DIRECTIVE.search(code, kernel.start, kernel.brace)
        or any(map(_is_unsafe, statements))
    ):
        return None
    recursive = {function.name for function in used if function.name in _reachable(function.name, calls)}
    checks = _Checks(
        guarded=bool(recursive) or any(s.loop_head is not None or s.verb == "brx" for s in statements),
        copies=any(statement.opcode.startswith("cp.async") for statement in statements),
    )
    edits = [_Edit(preamble.end(), preamble.end(), f"\n.visible .global .align 8 .u64 {DEADLINE_SYMBOL}[3];\n")]
    edits += _bounds(code, kernel, threads)
    for function in used:
        edits += checks.edits(function, function.name in recursive)
    return _apply(ptx, edits)


def uses_variables(ptx: str) -> bool:
    """Return whether the code uses a variable in global memory, where a launch can leave something for the next."""
    code = blank_noise(ptx)
    return any(code.count(name) > 1 for name in _VARIABLE.findall(code))


def _callees(function: PtxFunction, module: Mapping[str, PtxFunction]) -> Iterator[str]:
    for statement in function.statements:
        if statement.verb == "call":
            target = re.sub(r"\([^)]*\)|,", " ", ",".join(statement.operands)).split()
            if len(target) == 1:
                yield target[0]
            else:  # a pointer and its prototype
                yield from (name for name, other in module.items() if not other.is_kernel)


def _reachable(name: str, calls: Mapping[str, set[str]]) -> set[str]:
    found: set[str] = set()
    pending = [name]
    while pending:
        fresh = calls.get(pending.pop(), set()) - found
        found |= fresh
        pending += fresh
    return found


def _is_block_barrier(statement: Statement) -> bool:
    return statement.verb in ("bar", "barrier") and statement.opcode != "bar.warp.sync"


def _is_unsafe(statement: Statement) -> bool:
    """Return whether other threads could wait here for ever, once one has exited."""
    if _UNSAFE_OPCODE.search(statement.opcode) or any(map(_UNSAFE_REGISTER.match, statement.operands)):
        return True
    if not _is_block_barrier(statement):
        return False
    name_and_count = statement.operands[1:-1] if ".red" in statement.opcode else statement.operands
    return ".arrive" in statement.opcode or name_and_count != ("0",)


@dataclass(frozen=True)
class _Checks:
    guarded: bool
    """Whether a part of a block can leave, so that the rest must look at the flag."""
    copies: bool
    """Whether asynchronous copies may be on their way to shared memory that an exit would give up."""

    def edits(self, function: PtxFunction, recursive: bool) -> Iterator[_Edit]:
        first = ""
        if function.is_kernel:
            first = _ENTRY
        elif recursive:
            first = self._poll("entry")
        yield _Edit(function.brace + 1, function.brace + 1, _REGISTERS + _REFUEL + first)
        for index, statement in enumerate(function.statements):
            if statement.loop_head is not None:
                yield from self._loop(function.statements[statement.loop_head : index + 1])
            elif statement.verb == "brx":
                yield _Edit(statement.start, statement.start, self._before_jump(statement))
        if self.guarded:
            yield from (_Edit(s.end, s.end, self._guard(s)) for s in _sync_points(function.statements))

    def _guard(self, sync_point: Statement) -> str:
        read = f"\n{_READ_FLAG}" if _is_block_barrier(sync_point) else _READ_FLAG_IF_LANES_ARE_MISSING
        return f"{read}setp.ne.u32 %truetune_late, %truetune_a, 0;\n{self._leave('@%truetune_late ')}"

    def _loop(self, loop: Sequence[Statement]) -> Iterator[_Edit]:
        branch, cost = loop[-1], _fuel_cost(loop)
        if cost >= _MOST_COST or not (count := counter(loop)):
            yield _Edit(branch.start, branch.end, self._back_edge(branch, cost))
            return
        stretch = f"$truetune_stretch_{branch.start}"
        test = f"{count.test.opcode} {branch.predicate}, {count.register}"
        again = f"@{branch.predicate} bra {stretch};\n{test}, {count.bound};\n"
        yield _Edit(loop[0].labels[0], loop[0].labels[0], f"{_open_stretch(count, cost)}{stretch}:\n")
        yield _Edit(count.test.start, count.test.end, f"{test}, %truetune_stop{count.kind[1:]};")
        yield _Edit(branch.start, branch.end, again + self._back_edge(branch, cost))

    def _leave(self, condition: str = "") -> str:
        wait = f"{condition}cp.async.wait_all;\n" if self.copies else ""
        return f"{wait}{condition}exit;\n"

    def _poll(self, tag: int | str) -> str:
        return f"""{_READ_START}{_COMPARE}
activemask.b32 %truetune_a;
vote.sync.any.pred %truetune_late, %truetune_late, %truetune_a;
@!%truetune_late bra $truetune_early_{tag};
{_RAISE_FLAG}membar.cta;
{self._leave()}$truetune_early_{tag}:
{_REFUEL}"""

    def _back_edge(self, branch: Statement, cost: int) -> str:
        """Fold the test of the fuel into the loop's own branch, so that a turn gains no second one."""
        taken = branch.predicate
        test = f"and.s32 %truetune_p, %truetune_fuel, 0, {taken}" if taken else "s32 %truetune_p, %truetune_fuel, 0"
        not_taken = taken[1:] if taken.startswith("!") else f"!{taken}"
        fall_through = f"@{not_taken} bra $truetune_done_{branch.start};" if taken else ""
        return f"""sub.s32 %truetune_fuel, %truetune_fuel, {cost};
setp.gt.{test};
@%truetune_p bra {branch.operands[0]};
{fall_through}{self._poll(branch.start)}bra {branch.operands[0]};
$truetune_done_{branch.start}:
"""

    def _before_jump(self, jump: Statement) -> str:
        """Check before a jump through a table, which may lead backwards."""
        return f"""sub.s32 %truetune_fuel, %truetune_fuel, {_MEMORY_COST};
setp.gt.s32 %truetune_p, %truetune_fuel, 0;
@%truetune_p bra $truetune_done_{jump.start};
{self._poll(jump.start)}$truetune_done_{jump.start}:
"""


def _open_stretch(count: Counter, cost: int) -> str:
    """Return code that sets where the counter next stops, never past its bound, and pays for the turns until then."""
    bits = count.kind[1:]
    stop, rising = f"%truetune_stop{bits}", count.step > 0
    turns = 1 << ((_FUEL // cost).bit_length() - 1)
    low, high = (count.register, count.bound) if rising else (count.bound, count.register)
    clamp = f"{'min' if rising else 'max'}.{count.kind} {stop}, {stop}, {count.bound};"
    return f"""
sub.s{bits} {stop}, {high}, {low};
min.u{bits} {stop}, {stop}, {turns * abs(count.step)};
cvt.u32.u{bits} %truetune_a, {stop};
shr.u32 %truetune_a, %truetune_a, {abs(count.step).bit_length() - 1};
mad.lo.s32 %truetune_fuel, %truetune_a, {-cost}, %truetune_fuel;
{"add" if rising else "sub"}.s{bits} {stop}, {count.register}, {stop};
{"" if count.relation == "ne" else clamp}
"""


def _fuel_cost(loop: Sequence[Statement]) -> int:
    """Return the fuel that one turn of a loop costs. Loops within it lower the same count."""
    cost = 0
    for statement in loop[-_MOST_COST:]:
        off_chip = not re.search(r"\.(shared|param|const)", statement.opcode)
        if statement.verb == "call" or (off_chip and statement.verb in ("atom", "red")):
            cost += _SLOW_COST
        elif off_chip and statement.verb in ("ld", "ldu", "st", "cp", "tex", "tld4", "suld", "sust", "membar", "fence"):
            cost += _MEMORY_COST
        else:
            cost += 1
    return _FUEL if any(statement.verb == "nanosleep" for statement in loop) else min(cost, _MOST_COST)


def _sync_points(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Yield each block barrier, and each warp collective whose lanes may have lost one since they last met."""
    whole = {s.operands[0] for s in statements if s.verb == "mov" and s.operands[1:] == (_WHOLE_WARP,)}
    met = None  # the mask of the lanes that are known to be all here
    for statement in statements:
        if statement.labels or statement.verb in ("bra", "brx", "call"):
            met = None
        if _is_block_barrier(statement):
            mask = _WHOLE_WARP
        elif statement.verb in _WARP_COLLECTIVES or statement.opcode == "bar.warp.sync":
            mask = statement.operands[-1]
            mask = _WHOLE_WARP if mask in whole or mask.lower() == "0xffffffff" else mask
            if met in (mask, _WHOLE_WARP):
                continue
        else:
            continue
        met = None if statement.predicate else mask
        yield statement


def _bounds(code: str, kernel: PtxFunction, threads: int | None) -> Iterator[_Edit]:
    """Yield the directives that hold the twin's registers down. A kernel's own launch bounds do that already."""
    header = code[kernel.start : kernel.brace]
    if own := re.search(r"\.maxnreg\s+(\d+)", header):
        caps = [int(own[1])]
        yield _Edit(kernel.start + own.start(), kernel.start + own.end(), "")
        if threads:  # .maxnreg overrules .maxntid. A warp's registers come from a quarter of the SM's, in eights
            caps.append(512 // math.ceil(threads / 128) // 8 * 8)
        yield _Edit(kernel.brace, kernel.brace, f".maxnreg {min(*caps, 255)}\n")
    elif threads and not re.search(r"\.(maxntid|reqntid)\b", header):
        yield _Edit(kernel.brace, kernel.brace, f".maxntid {threads}, 1, 1\n")


def _apply(text: str, edits: Iterable[_Edit]) -> str:
    pieces: list[str] = []
    position = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        pieces += text[position : edit.start], edit.text
        position = edit.end
    return "".join(pieces) + text[position:]
