"""Sources, PTX and command lines are read as a compiler or a shell reads them, and no text is a crash."""

import shlex
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jobs import written

from truetune.backends.command import outputs, templates
from truetune.backends.cuda.statements import blank_noise, counter, functions
from truetune.backends.nvbench.axes import parse_overrides
from truetune.backends.nvbench.cmake import _chain
from truetune.core.arguments import Parameter, Role, Tolerance
from truetune.core.errors import InputError
from truetune.toolchain.flags import parse_flags, paths
from truetune.toolchain.parameter_use import always_defined
from truetune.toolchain.prototype import check_arguments, find_prototype
from truetune.toolchain.sources import Sources, without_comments

BASE = Path("/no such földer")
TYPES = {"float": "float32", "double": "float64", "unsigned int": "uint32", "std::int64_t": "int64", "Real": None}
gaps = st.sampled_from([" ", "\t", "  ", " /* a, b) { */ ", "/**/"])
shapes = st.sampled_from(["{} {}", "const {} {}", "{} *{}", "const {}* __restrict__ {}", "{} const *{}", "{} {}[4]"])
declarations = st.lists(st.tuples(st.sampled_from(list(TYPES)), shapes), max_size=6)
fragments = [
    "f",
    "(",
    ")",
    "{",
    "}",
    "[",
    "*",
    "&",
    ",",
    ";",
    " ",
    "int ",
    "x",
    "const ",
    '"',
    "'",
    "/",
    "\\",
    "\n",
    "#",
]
soup = st.lists(st.sampled_from(fragments), max_size=30).map("".join)


@given(declarations, gaps)
def test_a_prototype_gives_back_its_parameters_and_takes_arguments_that_match(parameters, gap):
    listed = ", // next\n".join(shape.format(kind, f"p{i}") for i, (kind, shape) in enumerate(parameters))
    code = f"void f({listed}); void leaf(int a) {{}} void f ({listed}) {{ leaf(1); }}".replace(" ", gap)

    found = find_prototype(without_comments(code.replace(f"//{gap}", "//")), "f")

    expected = [(f"p{i}", TYPES[kind], "*" in shape or "[" in shape) for i, (kind, shape) in enumerate(parameters)]
    assert [(each.name, each.dtype, each.is_pointer) for each in found] == expected
    check_arguments([Parameter(n, t or "int8", Role.IN if p else None) for n, t, p in expected], found, "f")


@given(soup)
@example("int *x, const int x[4]")
def test_any_parameter_list_is_read_or_left_to_the_compiler_and_hides_no_other(text):
    code = without_comments(f"void leaf(double *y) {{}} void f({text}) {{}}")

    found = find_prototype(code, "f")

    assert [(each.name, each.dtype) for each in find_prototype(code, "leaf")] == [("y", "float64")]
    assert all(each.name in each.text for each in found or ())


@given(st.lists(st.tuples(st.sampled_from(["int ", "const int ", "Real "]), st.text("*& ", max_size=3)), max_size=4))
def test_a_plain_parameter_list_is_never_left_to_the_compiler(parameters):
    listed = ",".join(f"{kind}{marks}p{i}" for i, (kind, marks) in enumerate(parameters))

    found = find_prototype(f"void f({listed}) {{}}", "f")

    expected = [(f"p{i}", "*" in marks) for i, (_, marks) in enumerate(parameters)]
    assert [(each.name, each.is_pointer) for each in found] == expected


@given(
    st.lists(
        st.sampled_from(["-I", "-L", "-D", "-include", "a.c", "-l", "'"]) | st.text('-Ia. /é\\"', max_size=5),
        max_size=6,
    )
)
def test_any_flags_parse_alike_as_a_list_and_as_a_string(words):
    flags = parse_flags(words, BASE)

    assert parse_flags(shlex.join(words), BASE) == flags
    assert all(flag.path is None or flag.path.is_absolute() for flag in flags)
    with suppress(InputError):
        parse_flags(" ".join(words), BASE)


@given(st.lists(st.sampled_from(["a", "b c", "é"]), min_size=1, max_size=3).map("/".join), st.booleans())
def test_only_a_flag_that_names_a_local_path_is_resolved(name, apart):
    pairs = [("-I", name), ("-idirafter", name), ("-D", f"H={name}.h"), ("-include", f"{name}.h")]

    flags = parse_flags([word for pair in pairs for word in (pair if apart else ["".join(pair)])], BASE)

    assert paths(flags, "folder") == [BASE / name] * 2
    assert [flag.spelled(".") for flag in flags[2:]] == [f"-DH={name}.h", f"-include{name}.h"]


INCLUDES = ['#include "{}"', "#include<{}>", '  #  include /* why */ "{}"', '#include \\\n"{}"', "#include_next <{}>"]
INCLUDES += ["char quote = '\"'; /* \" */\n#include <{}>", 'const char *glob = "a/*";\n#include "{}" /* */']
MENTIONS = ['// #include "{}"', "/* # included by\n#include <{}> */", '// so \\\n#include "{}"']


@given(st.lists(st.sampled_from(INCLUDES + MENTIONS), max_size=5), st.sampled_from(["\n", "\r\n", "\r"]))
def test_a_snapshot_holds_what_is_included_and_nothing_else(lines, newline):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        headers = [written(folder / "in c" / f"é{index}.h", '#include "../main.c"') for index in range(len(lines))]
        main = folder / "main.c"
        text = "\n".join(line.format(header.name) for line, header in zip(lines, headers, strict=True))
        main.write_text(text, newline=newline)

        found = Sources(main, [], [folder / "in c"]).files

    assert set(found) == {main, *(header for line, header in zip(lines, headers, strict=True) if line in INCLUDES)}


def test_two_sources_that_could_include_each_other_are_not_confused(tmp_path):
    first, second = (written(tmp_path / name, f"#include CHOSEN\nint {name[0]};") for name in ("a.c", "b.c"))

    assert Sources(first, [], []).fingerprint() != Sources(second, [], []).fingerprint()


CONDITIONALS = ["#if A\n{}\n#endif", " # ifndef M0\n{}\n#else\n#endif", "#ifdef B\n#if C\n#endif\n{}\n# endif"]


@given(st.lists(st.sampled_from(["{}", "  {}", "{}\n#undef M#", *CONDITIONALS]), max_size=5))
def test_only_a_macro_outside_every_conditional_is_always_defined(forms):
    code = "\n".join(form.format(f"#define M{i} 1").replace("M#", f"M{i}") for i, form in enumerate(forms))

    assert always_defined(code) == {f"M{i}" for i, form in enumerate(forms) if form.strip() == "{}"}


words = st.text("a {}'\"\\$*é-", max_size=4)


@given(st.lists(words, min_size=1, max_size=4), words)
def test_a_template_keeps_its_words_and_a_value_stays_one_argument(given_words, value):
    escaped = [word.replace("{", "{{").replace("}", "}}") for word in given_words]

    parts = templates.split(shlex.join([*escaped, "-x={V}"]), "run")

    assert [templates.fill(part, {"V": value}) for part in parts] == [*given_words, f"-x={value}"]
    assert templates.names_in(parts) == {"V"}


@given(st.lists(st.lists(words.filter(lambda word: "\\$" not in word), min_size=1, max_size=3), max_size=3))
def test_a_build_tools_line_gives_back_its_commands(commands):
    assert _chain(" && ".join(map(shlex.join, commands))) == commands


@given(st.lists(st.floats(1e-30, 1e30), min_size=1, max_size=4), st.sampled_from(["e", "g", "E"]), st.data())
def test_numbers_in_an_output_are_compared_by_value(numbers, style, data):
    def printed(values, style):
        return " ".join(f"x: {-value:.9{style}}" for value in values).encode()

    wrong = list(numbers)
    wrong[data.draw(st.integers(0, len(numbers) - 1))] *= 1.01

    assert outputs.difference(printed(numbers, style), printed(numbers, "e"), Tolerance(1e-6)) is None
    assert "line 1" in outputs.difference(printed(wrong, style), printed(numbers, "e"), Tolerance(1e-6))


@pytest.mark.parametrize(
    ("text", "is_number"),
    [("x={}", True), ("{}ms", True), ("1-{}", True), ("9fa{}", False), ("{}ab3", False), ("\0 {}", False)],
)
def test_a_tolerance_forgives_no_digit_of_a_checksum_or_of_a_binary_file(text, is_number):
    actual, expected = (text.format(each).encode() for each in (123456, 123457))

    assert (outputs.difference(actual, expected, Tolerance(1e-3)) is None) == is_number


@given(st.lists(st.sampled_from(["1", "-2.5", "I32", "a b"]), min_size=1, max_size=4), st.text("=[],: a1", max_size=8))
def test_an_axis_flag_gives_back_its_values_and_any_other_is_read_or_refused(values, text):
    assert parse_overrides([f"N{{io}}[pow2] = [{', '.join(values)}]"]) == {"N{io}[pow2]": values}
    with suppress(InputError):
        assert all(name and all(found) for name, found in parse_overrides([text]).items())


INSTRUCTIONS = {"add.s32 %r1, %r1, 1;": "add", "@!%p1 bra TOP;": "bra", "{ L: mov.b64 {%r1, %r2}, %rd1; }": "mov"}
noise = st.sampled_from(["\n", " // } ret;\n", " /* { ; */ ", "\n.loc 1 2 3\n"])


@given(st.lists(st.sampled_from(list(INSTRUCTIONS)), max_size=6), noise)
def test_ptx_gives_back_its_instructions_and_loops_whatever_lies_between(lines, between):
    ptx = between.join([".visible .entry k(.param .u64 p) {", "TOP:", *lines, "ret;", "}"])

    found = functions(blank_noise(ptx))["k"].statements

    assert [each.verb for each in found] == [*map(INSTRUCTIONS.get, lines), "ret"]
    assert [each.loop_head for each in found] == [0 if each.verb == "bra" else None for each in found]
    assert all(each.opcode in ptx[each.start : each.end] for each in found)


@given(st.lists(st.sampled_from([*INSTRUCTIONS, "TOP:", "{", "}", ";", "@", '"', "/*", ".func f", "bra"]), max_size=12))
def test_any_ptx_is_read_in_order_without_a_crash(parts):
    for function in functions(blank_noise(".entry k() { TOP: " + " ".join(parts))).values():
        found = function.statements
        assert [each.start for each in found] == sorted(each.start for each in found)
        loops = [found[each.loop_head : end + 1] for end, each in enumerate(found) if each.loop_head is not None]
        assert not any(counter(loop) for loop in loops)  # none of them tests a bound
