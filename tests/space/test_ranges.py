"""`%RANGE%` lines, and the names of their variants."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import truetune as tt
from truetune.space.ranges import parse_ranges, parse_registry, variant_name, variant_values

SOURCE = """// %RANGE% TUNE_BIF_BIAS bif -16:16:4
// %RANGE% TUNE_THREADS tpb 1:512:511
// %//RANGE//% TUNE_OFF off 0:1:1
// Prose may mention %RANGE% in passing.
  //   %RANGE%   TUNE_VSP vsp2 1:6:2
void kernel(void) {}
"""
SPACE = {"TUNE_BIF_BIAS": list(range(-16, 17, 4)), "TUNE_THREADS": [1, 512], "TUNE_VSP": [1, 3, 5]}


@pytest.mark.parametrize(
    "saved",
    [
        SOURCE.encode(),
        SOURCE.replace("\n", "\r\n").encode(),
        SOURCE.replace("\n", "\r").encode(),
        SOURCE.encode("utf-8-sig"),
        SOURCE.encode("utf-16"),
        SOURCE.replace(" ", "\t").encode(),
        SOURCE.replace(" ", "\xa0").encode(),
        SOURCE.replace("\n", " \t\n").encode(),
        (SOURCE + "// café").encode("latin-1"),
    ],
)
def test_however_a_source_is_saved_it_gives_the_same_space(tmp_path, saved):
    (tmp_path / "kernel.c").write_bytes(saved)

    space = tt.CKernel(tmp_path / "kernel.c", "kernel").space()

    assert {name: list(values) for name, values in space.parameters.items()} == SPACE


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("B b 1:4", "must read"),
        ("B 1:4:1", "must read"),
        ("B b 1:4:1:1", "must read"),
        ("B b 1:4:0.5", "must read"),
        ("B b.c 1:4:1", "must read"),
        ("", "must read"),
        ("B b 1:4:0", "must be at least 1"),
        ("B b 4:1:-1", "must be at least 1"),
        ("B b 5:4:1", "above its end"),
        ("A b 1:4:1", "A is declared twice"),
        ("B a 1:4:1", "a is declared twice"),
    ],
)
def test_a_malformed_range_is_an_error_with_its_file_and_line(fields, message):
    with pytest.raises(tt.InputError, match=rf"^sum\.cu, line 3: .*{message}"):
        parse_ranges(f"// %RANGE% A a 1:2:1\r\n\r\n// %RANGE% {fields}\r\n", "sum.cu")


def test_the_registry_gives_the_same_ranges_as_the_source():
    line = "sum,TUNE_BIF_BIAS|bif=-16:16:4 ,TUNE_THREADS|tpb=1:512:511,TUNE_VSP|vsp2=1:6:2"

    found = parse_registry(f"ctk_version,13.0\r\ncccl_revision,v3\r\n{line}\r\nbare\r\n", "meta.csv")

    assert found == {"sum": parse_ranges(SOURCE, ""), "bare": []}
    with pytest.raises(tt.InputError, match=r"meta\.csv, line 2: the step of A is 0"):
        parse_registry("bare\nsum,A|a=1:2:0", "meta.csv")


@given(st.dictionaries(st.sampled_from(["ipt", "vsp2", "a_b", "x_1"]), st.integers(-(10**17), 10**17), max_size=4))
def test_a_variants_name_gives_back_its_values(values):
    assert variant_values(variant_name(values, {short: short for short in values})) == values
