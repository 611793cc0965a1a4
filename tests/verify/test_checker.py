"""The comparison itself, in the CPU's memory and in a GPU's."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import doubling_job, statuses, waiting_job, written

import truetune as tt
from truetune.core.dtypes import DTYPES, FOREIGN, Specials
from truetune.core.memory import Change, Limit, Probe
from truetune.core.memory import Test as Kind
from truetune.verify.values import decode, encode

FLOATS = [
    name for name, dtype in DTYPES.items() if dtype.kind == "f" and (name not in FOREIGN or hasattr(ml_dtypes, name))
]
BYTE_FLOATS = [name for name in FLOATS if DTYPES[name].size == 1]
SIGNED = [name for name in FLOATS if DTYPES[name].lowest < 0 and DTYPES[name].specials is not Specials.NONE]


def placed(memory, values):
    region = memory.allocate(values.nbytes)
    memory.upload(region, values.view(np.uint8))
    return region


def beyond(memory, got, want, rtol, atol=0.0):
    dtype = DTYPES[got.dtype.name]
    return memory.scan([Probe(Kind.BEYOND, dtype, placed(memory, got), placed(memory, want), None, Limit(rtol, atol))])[
        0
    ]


@pytest.mark.parametrize("name", SIGNED)
def test_floats_match_within_the_tolerance_and_nan_only_by_position(memory, name):
    got = np.array([1, -0.0, np.nan, 1.25, -2, np.nan, 1] + [4] * 100_000 + [8]).astype(name)
    want = np.array([1, 0.0, -np.nan, 1, -2, 1, np.nan] + [4] * 100_000 + [4]).astype(name)

    assert beyond(memory, got[:5], want[:5], 0.5) == (0, 0, 0.5)
    assert beyond(memory, got, want, 0.5) == (3, 5, np.inf)
    assert beyond(memory, got, want, 0.1)[:2] == (4, 3)


@pytest.mark.parametrize("name", FLOATS)
def test_a_float_types_limits_are_those_of_ml_dtypes(name):
    dtype, theirs = DTYPES[name], ml_dtypes.finfo(name)

    assert (dtype.lowest, dtype.largest, dtype.epsilon) == (float(theirs.min), float(theirs.max), float(theirs.eps))


@pytest.mark.parametrize("name", BYTE_FLOATS)
def test_every_byte_is_read_as_the_float_that_ml_dtypes_reads(memory, name):
    dtype, every = DTYPES[name], np.arange(256, dtype=np.uint8).view(name)
    got, ones, right = placed(memory, every), placed(memory, np.ones(256, name)), every.astype(np.float64)

    squares = memory.scan([Probe(Kind.SQUARES, dtype, got.part(at, 1)) for at in range(256)])
    errors = memory.scan(
        [Probe(Kind.BEYOND, dtype, got.part(at, 1), ones.part(at, 1), None, Limit(1.0)) for at in range(256)]
    )

    assert [each.value if each.count else None for each in squares] == [
        x * x if np.isfinite(x) else None for x in right
    ]
    assert [each.value for each in errors] == pytest.approx(np.where(np.isnan(right), np.inf, abs(right - 1)))


@pytest.mark.parametrize("name", BYTE_FLOATS)
@pytest.mark.parametrize("factor", [0.3, 0.75, 1.25, 16.0, -1.0])
def test_every_float_of_one_byte_is_changed_to_the_nearest_value_in_its_range(memory, name, factor):
    dtype, old = DTYPES[name], np.arange(256, dtype=np.uint8).view(name)
    target, exact = memory.allocate(256), factor * old.astype(np.float64)
    change = Change(factor=factor, low=dtype.lowest, high=dtype.largest)

    memory.rewrite(target, placed(memory, old), dtype, change)

    inside = exact.clip(dtype.lowest, dtype.largest)
    right = np.where(inside == exact, inside.astype(name), old)
    got = memory.download(target).view(name)
    judged = ~((exact > 0) & (exact < 2.0**-126))  # among float32's subnormal values, ml_dtypes rounds e8m0 upwards
    np.testing.assert_array_equal(got[judged].astype(np.float64), right[judged].astype(np.float64))


def test_infinity_matches_only_itself(memory):
    got, want = np.float32([np.inf, -np.inf, 1e38, np.inf]), np.float32([np.inf, np.inf, np.inf, 1])

    assert beyond(memory, got, want, 0.5)[:2] == (3, 1)


def test_integers_match_exactly_however_large(memory):
    assert beyond(memory, np.int64([5, 2**62]), np.int64([5, 2**62 + 1]), 0)[:2] == (1, 1)
    assert beyond(memory, np.int8([-1, -3]), np.int8([0, 0]), 0, atol=1)[:2] == (1, 1)


def test_the_other_probes_count_what_they_say(memory):
    first, second = (placed(memory, np.float32(each)) for each in ([3, 0, np.nan, 4, 0], [0, 0, 1, 4, 0]))
    single = DTYPES["float32"]
    probes = [
        Probe(Kind.CHANGED, single, first, second),
        Probe(Kind.KEPT, single, first, 0, (second, 0)),
        Probe(Kind.SQUARES, single, first, same=(first, 0)),
    ]

    assert memory.scan(probes * 10) == [(2, 0, 0), (2, 1, 0), (2, 0, 25)] * 10


@pytest.mark.parametrize(
    "name", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int32", "uint8"]
)
@pytest.mark.parametrize(
    "change", [Change(7), Change(factor=0.7, pivot=1, whole=True), Change(jiggle=0.25, low=-9, high=9, seed=3)]
)
def test_a_changed_array_has_the_values_that_the_change_describes(memory, name, change):
    dtype, random = DTYPES[name], np.random.default_rng(0)
    old = (
        random.normal(size=5000) * 10.0 ** random.integers(-7, 2, 5000) if dtype.kind == "f" else np.arange(100)
    ).astype(name)
    change = change._replace(whole=change.whole or dtype.kind != "f")
    target = memory.allocate(old.nbytes)

    memory.rewrite(target, placed(memory, old), dtype, change)

    new, start = memory.download(target).view(name), old[np.arange(len(old)) * change.step % len(old)]
    down, up = (
        change.pivot + (change.factor + sign * change.jiggle) * (start.astype(float) - change.pivot) for sign in (-1, 1)
    )
    down, up = ((np.rint(each) if change.whole else each).astype(name) for each in (down, up))
    assert ((new == down) | (new == up) | ((new == start) & (np.abs(start) > 7))).all()
    assert min((new == down).mean(), (new == up).mean()) > (0.3 if dtype.kind == "f" else 0.02)


@pytest.mark.parametrize("name", ["float16", "float64"])
def test_an_element_that_moves_with_the_inputs_is_allowed_a_larger_error(memory, name):
    dtype, zeros = DTYPES[name], placed(memory, np.zeros(4, name))
    moves, got = placed(memory, np.zeros(4, dtype.wide.name)), placed(memory, np.full(4, 1, name))
    for moved in ([0, 3, np.nan, 300], [0, -4, 1, 400]):
        memory.add_moves(moves, placed(memory, np.array(moved, name)), zeros, dtype, 1.0)

    tallies = memory.scan(
        [Probe(Kind.BEYOND, dtype, got, zeros, None, Limit(0.2, 0.5, moves, 0, top)) for top in (20, 2)]
    )

    assert memory.download(moves).view(dtype.wide.name).tolist() == [0, 5, 1, 500]
    assert [tally.count for tally in tallies] == [2, 4]


@pytest.mark.parametrize(("highest", "wrong"), [(np.inf, 0), (5, 1), (0.5, 2)])
def test_a_scale_above_the_ceiling_counts_only_up_to_the_highest(memory, highest, wrong):
    got, zeros = placed(memory, np.array([0.01, 0.3, 1], np.float32)), placed(memory, np.zeros(3, np.float32))
    limit = Limit(0.1, 0.0, placed(memory, np.full(3, 1e9, np.float32)), uncapped=1.0, highest=highest)

    assert memory.scan([Probe(Kind.BEYOND, DTYPES["float32"], got, zeros, None, limit)])[0].count == wrong


@pytest.mark.parametrize("name", ["bfloat16", *BYTE_FLOATS])
@given(values=st.lists(st.floats(-400, 400, width=32), min_size=1))
def test_foreign_floats_convert_as_ml_dtypes_does(name, values):
    dtype = DTYPES[name]
    values = np.float32(values).clip(dtype.lowest, dtype.largest)
    theirs = values.astype(getattr(ml_dtypes, name))

    ours = decode(encode(values, dtype), dtype)

    assert np.array_equal(decode(theirs.view(f"u{dtype.size}"), dtype), theirs.astype(np.float32))
    assert np.array_equal(np.abs(ours - values), np.abs(theirs.astype(np.float32) - values))


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({}, "wrong"),
        ({"tolerance": 0.01}, "ok"),
        ({"tolerance": {"y": (0, 1e-5)}}, "wrong"),
        ({"compare": lambda actual, expected: np.testing.assert_allclose(actual, expected, rtol=0.01)}, "ok"),
        ({"compare": lambda actual, expected: actual == expected}, "wrong"),
    ],
)
def test_tolerance_and_compare_override_the_comparison(options, status):
    job = waiting_job([1], reference=lambda x: {"y": 2.002 * x}, **options)

    assert tt.tune(job).trials[0].status == status


def test_a_lenient_compare_does_not_excuse_unwritten_output():
    arguments = {"y": tt.Out(np.empty(9, np.float32)), "x": np.ones(9, np.float32), "n": 8}
    job = waiting_job([1], arguments=arguments, compare=lambda actual, expected: True)

    assert tt.tune(job).trials[0].status == "unwritten"


def test_outputs_that_look_like_poison_are_no_false_alarm_but_a_constant_one_is_warned_of(tmp_path):
    source = "void fill(int *a, float *b, _Bool *c) { for (int i = 0; i < 4; i++) a[i] = -1, b[i] = 0. / 0, c[i] = V; }"
    right = {"a": np.full(4, -1, np.int32), "b": np.full(4, np.nan, np.float32), "c": np.zeros(4, bool)}
    kernel, outputs = tt.CKernel(written(tmp_path / "k.c", source), "fill"), {k: tt.Out(v) for k, v in right.items()}

    result = tt.tune(doubling_job(kernel, {"V": [0, 1]}, arguments=lambda: outputs, reference=lambda: right))

    assert statuses(result, "V") == {0: "ok", 1: "wrong"}
    assert any("Every expected element of a is the same" in warning for warning in result.warnings)


@pytest.mark.parametrize("library", ["ml_dtypes", "torch"])
def test_bfloat16_arrays_keep_their_memory_order(tmp_path, library):
    source = "void twice(short *y, short *x, int n) { for (int i = 0; i < n; i++) y[i] = x[i] + STEP; }"
    values = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
    if library == "torch":
        x = pytest.importorskip("torch").tensor(values).bfloat16().T
    else:
        x = values.astype(ml_dtypes.bfloat16).T
    kernel, arguments = tt.CKernel(written(tmp_path / "k.c", source), "twice"), {"y": tt.Out(x), "x": x, "n": 12}

    result = tt.tune(doubling_job(kernel, {"STEP": [128, 160]}, arguments=arguments, reference=lambda: 2 * values.T))

    assert statuses(result, "STEP") == {128: "ok", 160: "wrong"}


def test_structs_are_compared_field_by_field_and_their_padding_not_at_all(tmp_path):
    source = """
        typedef struct { char kind; struct { double at[2]; } inner; } Hit;
        void k(Hit *y, const double *x) {
          for (int i = 0; i < 8; i++) {
            if (MODE != 2 || i != 5) y[i].kind = i;
            y[i].inner.at[0] = x[i] * (1 + (MODE == 1 && i == 3 ? 1e-6 : 1e-15));
            y[i].inner.at[1] = 1;
          }
        }"""
    hit, x = np.dtype([("kind", "i1"), ("inner", [("at", "f8", 2)])], align=True), np.arange(1.0, 9)

    def job(padding):
        right = np.full(8 * hit.itemsize, padding, np.uint8).view(hit)
        right["kind"], right["inner"]["at"] = range(8), np.stack([x, np.ones(8)], axis=1)
        kernel, arguments = tt.CKernel(written(tmp_path / "k.c", source), "k"), {"y": tt.Out(right), "x": x}
        return tt.Job(kernel, tt.Space({"MODE": [0, 1, 2]}), arguments=arguments, reference=lambda: right)

    first, again = (tt.tune(job(padding), db=tmp_path / "t.db") for padding in (1, 2))

    assert [trial.status for trial in first.trials] == ["ok", "wrong", "unwritten"]
    assert "1 of 8 elements of y differ, starting at y[3].inner.at: 4.00000" in first.trials[1].detail
    assert "1 of 8 elements of y were never written, starting at y[5]." in first.trials[2].detail
    assert again.measured == 0
