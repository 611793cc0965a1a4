"""Notices are data: each has the values that its sentence needs, and no code reads a sentence."""

import ast
from pathlib import Path
from string import Formatter

import pytest

import truetune
from truetune.core.notices import Kind

ROOT = Path(truetune.__file__).parent
SOURCES = {str(path.relative_to(ROOT)): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
MESSAGES = {"detail", "warning", "warnings", "sentences", "message", "said"}
SEARCHES = {"startswith", "endswith", "find", "index", "search", "match", "fullmatch"}
# These look at a detail that is a compiler's own line.
READ_COMPILERS = {"backends/c/backend.py", "backends/cuda/kernel.py", "backends/cuda_launcher/builder.py"}


def kinds_in(tree):
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {Kind[node.attr] for node in names if getattr(node.value, "id", "") == "Kind"}


def is_message(node):
    """Return whether an expression is one of our messages, to judge by its name."""
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "str":
        return any(getattr(each, "id", "") == "notice" for each in node.args)
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", getattr(node, "id", "")) in MESSAGES


def lines_that_match_messages(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot):
            parts = [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in SEARCHES:
            parts = [node.func.value, *node.args]
        else:
            continue
        if any(map(is_message, parts)):
            yield node.lineno


@pytest.mark.parametrize(
    "code",
    [
        "trial.detail.startswith('it ran')",
        "each.detail == failure.detail",
        "SHARED in result.warnings",
        "'unverified' in str(notice)",
        "re.search('tuned again', warning)",
    ],
)
def test_matching_on_a_message_is_recognised(code):
    assert list(lines_that_match_messages(ast.parse(code))) == [1]


def test_no_code_matches_on_a_message():
    ours = {name: tree for name, tree in SOURCES.items() if name not in READ_COMPILERS}

    assert [f"{name}:{line}" for name, tree in ours.items() for line in lines_that_match_messages(tree)] == []


def notices_made_in(function):
    """Yield the kinds that each call of `Notice` may give, with the names of its values."""
    nodes = list(ast.walk(function))
    variables = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    for call in nodes:
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "Notice":
            kind = variables.get(ast.unparse(call.args[0]), call.args[0])
            yield kinds_in(kind), {each.arg for each in call.keywords}


def test_each_notice_is_given_the_values_of_its_sentence():
    """Many are made only on a GPU or a cluster, and a missing value would show only when one is printed."""
    functions = [
        node
        for tree in SOURCES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    made = [(kind, names) for each in functions for kinds, names in notices_made_in(each) for kind in kinds]

    for kind, names in made:
        needed = {name for _, name, _, _ in Formatter().parse(kind.value) if name}
        assert needed <= names or None in names, kind  # None stands for **values
    assert set(Kind) - {kind for kind, _ in made} <= {Kind.QUOTED, Kind.QUOTED_CAVEAT}
