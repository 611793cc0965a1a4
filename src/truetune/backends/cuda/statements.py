"""Just enough of PTX's grammar to find functions, instructions and loops, with their places in the text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_NAME = r"[A-Za-z_$%][\w$]*"

_NOISE = re.compile(r'"(?:\\.|[^"\\\n])*"|//[^\n]*|/\*.*?\*/|(?<![\w.])\.loc\s[^\n]*', re.DOTALL)
_HEADER = re.compile(
    rf"\.(entry|func)\b\s*(?:\.attribute\s*\(.*?\)\s*\)\s*)?(?:\([^)]*\)\s*)?({_NAME})(?:\.pragma[^;]*;|[^{{;])*([{{;])"
)
_STATEMENT = re.compile(
    rf"\s*(?:(?P<brace>[{{}}])|(?P<label>{_NAME})\s*:"
    rf"|(?P<whole>(?:@\s*(?P<predicate>!?\s*{_NAME})\s*)?(?P<opcode>[\w.:]*)(?P<operands>[^;]*);))"
)
_COUNTER_TEST = re.compile(
    r"setp\.(?P<relation>\w+)\.(?P<kind>[su](?:32|64)) (?P<result>%p\d+),(?P<register>%rd?\d+),(?P<bound>%rd?\d+|-?\d+)"
)


@dataclass(frozen=True)
class Statement:
    """An instruction or a declaration."""

    start: int
    end: int
    predicate: str
    """Such as "%p1" or "!%p1"; empty if the instruction always runs."""
    opcode: str
    operands: tuple[str, ...]
    labels: tuple[int, ...]
    """Where each label that leads here ends."""
    loop_head: int | None
    """For a branch backwards, the index of the statement that it goes to. Every loop holds one, or a `brx`."""

    @property
    def verb(self) -> str:
        """The opcode without its qualifiers."""
        return self.opcode.partition(".")[0]

    @property
    def results(self) -> list[str]:
        """The registers that it may write."""
        first = re.match(r"\{[^}]*\}[^,]*|\([^)]*\)|[^,\[]*", ",".join(self.operands))
        return re.findall(_NAME, first[0]) if first else []


@dataclass(frozen=True)
class PtxFunction:
    """A kernel or a device function."""

    name: str
    is_kernel: bool
    start: int
    brace: int
    """Where the body opens. The parameters and the directives lie between `start` and here."""
    statements: tuple[Statement, ...]


def blank_noise(ptx: str) -> str:
    """Return the text with spaces for its comments, strings and line records. Every offset is kept."""
    return _NOISE.sub(lambda match: " " * len(match[0]), ptx)


def functions(code: str) -> dict[str, PtxFunction]:
    """Return the functions that have a body in `code`, which went through `blank_noise`."""
    return {
        header[2]: PtxFunction(
            header[2], header[1] == "entry", header.start(), header.start(3), _body(code, header.end())
        )
        for header in _HEADER.finditer(code)
        if header[3] == "{"
    }


def _body(code: str, position: int) -> tuple[Statement, ...]:
    statements: list[Statement] = []
    scopes: list[dict[str, int]] = [{}]  # inline assembly repeats its labels, each time in braces of its own
    labels: tuple[int, ...] = ()
    while scopes and (match := _STATEMENT.match(code, position)):
        position = match.end()
        if match["brace"] == "{":
            scopes.append({})
        elif match["brace"]:
            scopes.pop()
        elif match["label"]:
            scopes[-1][match["label"]] = len(statements)
            labels += (position,)
        else:
            operands = tuple(operand.strip() for operand in match["operands"].split(","))
            heads = [scope[operands[0]] for scope in scopes if operands[0] in scope]
            head = heads[-1] if heads and match["opcode"] in ("bra", "bra.uni") else None
            predicate = "".join((match["predicate"] or "").split())
            statements.append(Statement(*match.span("whole"), predicate, match["opcode"], operands, labels, head))
            labels = ()
    return tuple(statements)


@dataclass(frozen=True)
class Counter:
    """The end of a loop of the form `do { ...; register += step; } while (register <relation> bound)`."""

    register: str
    step: int
    relation: str
    kind: str
    """The type of the comparison, such as "s32"."""
    bound: str
    test: Statement


def counter(loop: Sequence[Statement]) -> Counter | None:
    """Return the counter of a loop with one way in and a fixed bound, or None for any other loop."""
    *body, branch = loop
    if len(loop[0].labels) != 1 or any(s.labels for s in loop[1:]) or any(s.loop_head is not None for s in body):
        return None
    users = [s for s in body if branch.predicate in re.findall(_NAME, " ".join((s.predicate, *s.operands)))]
    test = _COUNTER_TEST.fullmatch(_text(users[0])) if len(users) == 1 else None
    if not test or test["result"] != branch.predicate:
        return None
    writers = [s for s in body if test["register"] in s.results or test["bound"] in s.results]
    if len(writers) != 1 or writers[0].start > users[0].start:
        return None
    add = re.fullmatch(rf"add\.[su]\d+ {test['register']},{test['register']},(-?[1-9]\d{{0,5}})", _text(writers[0]))
    if (
        not add
        or test["relation"] not in ("ne", "lt" if int(add[1]) > 0 else "gt")
        or test["bound"] == test["register"]
    ):
        return None
    return Counter(test["register"], int(add[1]), test["relation"], test["kind"], test["bound"], users[0])


def _text(statement: Statement) -> str:
    return f"{statement.predicate}{statement.opcode} {','.join(statement.operands)}"
