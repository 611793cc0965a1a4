"""Prototypes, flags and includes are read as a compiler reads them, and no text is a crash."""

import shlex
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from jobs import written

from truetune.backends.flags import libraries, parse_flags, paths
from truetune.backends.prototype import check_arguments, find_prototype
from truetune.backends.sources import Sources, without_comments
from truetune.model.arguments import Parameter, Role
from truetune.model.errors import InputError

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
def test_any_parameter_list_is_read_or_left_to_the_compiler(text):
    found = find_prototype(without_comments(f"void f({text}) {{}}"), "f")

    assert all(each.name in each.text for each in found or ())


@given(
    st.lists(
        st.sampled_from(["-I", "-L", "-D", "-include", "a.c", "-l", "'"]) | st.text('-Ia. /é\\\0"', max_size=5),
        max_size=6,
    )
)
def test_any_flags_parse_alike_as_a_list_and_as_a_string(words):
    flags = parse_flags(words, BASE)

    assert parse_flags(shlex.join(words), BASE) == flags
    assert all(flag.path is None or flag.path.is_absolute() for flag in flags)
    assert libraries(flags) == []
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


@given(st.lists(st.sampled_from(INCLUDES + MENTIONS), max_size=5))
def test_a_snapshot_holds_what_is_included_and_nothing_else(lines):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        headers = [written(folder / "in c" / f"é{index}.h", '#include "../main.c"') for index in range(len(lines))]
        main = folder / "main.c"
        main.write_text("\n".join(line.format(header.name) for line, header in zip(lines, headers, strict=True)))

        found = Sources(main, [], [folder / "in c"]).files

    assert set(found) == {main, *(header for line, header in zip(lines, headers, strict=True) if line in INCLUDES)}


def test_two_sources_that_could_include_each_other_are_not_confused(tmp_path):
    first, second = (written(tmp_path / name, f"#include CHOSEN\nint {name[0]};") for name in ("a.c", "b.c"))

    assert Sources(first, [], []).fingerprint() != Sources(second, [], []).fingerprint()
