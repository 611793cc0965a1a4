"""Arrays of every type that torch, JAX and `ml_dtypes` have, and tensors that are not plain elements in memory."""

import ml_dtypes
import numpy as np
import pytest
from jobs import first_is_default, statuses, written

import truetune as tt
from truetune.cases.arrays import in_memory_order, layout_of, like, origin_of, to_host
from truetune.cases.libraries import lend, take
from truetune.core.dtypes import is_known
from truetune.core.memory import Region
from truetune.devices.host.memory import bytes_of
from truetune.verify.values import as_array

E8M0, FNUZ = ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fnuz
ML_DTYPES = [each for each in vars(ml_dtypes).values() if isinstance(each, type) and issubclass(each, np.generic)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def normal(n=2048, seed=0):
    return np.random.default_rng(seed).standard_normal(n, np.float32)


def tried(function, ways, **options):
    """Return the status of each way that a function has, of which the first is the default."""
    return statuses(tt.tune(tt.Job(tt.Function(function), first_is_default({"HOW": ways}), **options)), "HOW")


def journey(array):
    """Return an array as a function gets it, its bytes when that returns it, and a reference's copy of it."""
    host = to_host(array, "x")
    layout, data = layout_of(host, "x"), in_memory_order(host.values, host.values)
    lent = lend(Region(data.ctypes.data, data.nbytes, data), layout, origin_of(array), None)
    returned = take(lent, "output")
    assert is_known(layout.dtype) and returned.layout.dtype == layout.dtype
    return (lent.dtype, lent.shape), bytes_of(returned.region).tobytes(), like(array, as_array(data, layout))


@pytest.mark.parametrize("kind", ML_DTYPES)
def test_an_array_of_any_type_of_ml_dtypes_keeps_its_type_and_bits(kind):
    array = np.array([[1, 5, 2], [4, 1, 3]]).astype(kind).T

    given, returned, copy = journey(array)

    assert (given, returned) == ((array.dtype, array.shape), array.tobytes())
    assert (copy.dtype, copy.tobytes()) == (array.dtype, array.tobytes())


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_tensor_of_any_type_of_torchs_keeps_its_type_and_bits(torch):
    kinds = {each for each in vars(torch).values() if isinstance(each, torch.dtype) and "torch.q" not in str(each)}
    for kind in kinds - {torch.bool}:
        bits = torch.arange(6 * kind.itemsize, dtype=torch.uint8).view(2, -1) + 17
        in_row_order = bits.view(2, 3, -1).transpose(0, 1).numpy().tobytes()

        given, returned, copy = journey(bits.view(kind).T)

        assert (given, returned) == ((kind, (3, 2)), in_row_order), kind
        assert (copy.dtype, to_host(copy, "x").values.tobytes()) == (kind, in_row_order), kind


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e8m0fnu", "float8_e3m4", "float4_e2m1fn", "int4", "uint2"])
def test_a_jax_array_of_a_narrow_type_keeps_its_type_and_bits(name):
    values = np.array([[1, 2, 2], [2, 1, 1]]).astype(name)

    given, returned, copy = journey(pytest.importorskip("jax.numpy").asarray(values))

    assert (given, returned) == ((values.dtype, values.shape), values.tobytes())
    assert np.asarray(copy).tobytes() == values.tobytes()


def test_a_jax_function_may_take_and_return_4_bit_integers():
    jnp = pytest.importorskip("jax.numpy")
    q = jnp.asarray(np.random.default_rng(0).integers(-7, 8, 256).astype(ml_dtypes.int4))

    def negated(q, HOW):
        return (q.astype("int8") * HOW).astype(q.dtype)

    assert tried(negated, [-1, 1], arguments={"q": q}, reference=lambda q: -q.astype("int32")) == {-1: "ok", 1: "wrong"}


def stepped(values, steps, every=1):
    """Return floats of one byte, with some moved so many steps away from zero."""
    moved = values.copy()
    moved.view(np.uint8)[::every] += steps
    return moved


def test_8_bit_floats_without_negative_zero_may_be_a_step_off_and_are_varied_as_inputs():
    first = (normal() + 8).astype(FNUZ)

    def halved(x, HOW):
        y = ((first if HOW == "remembers" else x).astype(np.float32) / 2).astype(FNUZ)
        return {"a step off": stepped(y, 1, every=100), "far off": stepped(y, 12, every=100)}.get(HOW, y)

    found = tried(halved, ["plain", "a step off", "far off"], arguments={"x": first})
    remembering = tt.compare(lambda x: halved(x, "plain"), lambda x: halved(x, "remembers"), arguments={"x": first})

    assert found == {"plain": "ok", "a step off": "ok", "far off": "wrong"}
    assert remembering.verdict == "wrong"


@pytest.mark.parametrize("kind", [E8M0, ml_dtypes.float4_e2m1fn])
def test_only_a_few_coarse_floats_may_be_a_step_off(kind):
    def rounded(x, HOW):
        y = np.abs(x).clip(0.5, 1.4).astype(kind)
        return {
            "a few tipped": stepped(y, 1, every=100),
            "all tipped": stepped(y, 1),
            "a few far above": stepped(y, 4, every=100),
            "a few far below": np.where(np.arange(len(y)) % 100, y, kind(2.0**-20)),
        }.get(HOW, y)

    wanted = {"plain": "ok", "a few tipped": "ok", "all tipped": "wrong"}
    wanted |= {"a few far above": "wrong", "a few far below": "wrong"}

    assert tried(rounded, list(wanted), arguments={"x": normal()}) == wanted


def test_mx_scales_are_varied_but_stay_positive_numbers():
    first = np.exp2(np.random.default_rng(0).integers(-8, 8, 2048)).astype(E8M0)

    def widened(scales):
        assert (scales.astype(np.float32) > 0).all()
        return scales.astype(np.float32)

    same = tt.compare(widened, widened, arguments={"scales": first})
    remembering = tt.compare(widened, lambda scales: widened(first), arguments={"scales": first})

    assert (same.verdict != "wrong", same.verified != "none", remembering.verdict) == (True, True, "wrong")


@pytest.mark.parametrize("device", DEVICES)
def test_a_function_of_packed_4_bit_floats_and_mx_scales_is_checked_against_a_float32_reference(torch, device):
    table = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32).tolist()
    random = torch.Generator().manual_seed(0)
    packed = torch.randint(256, (64, 16), dtype=torch.uint8, generator=random).to(device).view(torch.float4_e2m1fn_x2)
    scales = torch.randint(120, 130, (64, 1), dtype=torch.uint8, generator=random).to(device).view(torch.float8_e8m0fnu)

    def exact(packed, scales):
        assert (packed.dtype, scales.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
        codes = packed.view(torch.uint8).long()
        values = torch.tensor(table, device=device)[torch.stack([codes & 15, codes >> 4], -1).flatten(1)]
        return {"y": values * torch.exp2(scales.view(torch.uint8) - 127.0), "q": packed, "s": scales}

    def unpacked(packed, scales, HOW):
        found = exact(packed, scales)
        if HOW != "right":
            bits = found[HOW].view(torch.uint8).clone()
            bits[5, 0] ^= 1 if HOW == "q" else 4
            found[HOW] = bits.view(found[HOW].dtype)
        return found | {"y": found["y"].bfloat16()}

    arguments = {"packed": packed, "scales": scales}

    found = tried(unpacked, ["right", "q", "s"], arguments=arguments, reference=exact, tolerance=0.02)

    assert found == {"right": "ok", "q": "wrong", "s": "wrong"}


@pytest.mark.parametrize("kind", [FNUZ, E8M0, ml_dtypes.int4])
def test_a_compiled_kernel_takes_narrow_types_and_its_reference_may_give_wider_ones(tmp_path, kind):
    source = (
        "void k(char *y, const char *x, int n) { for (int i = 0; i < n - SKIP; i++) y[i] = x[i] + (i == 9) * OFF; }"
    )
    x = np.random.default_rng(0).choice([1, 2, 4], 256).astype(kind)
    space = tt.Space({"OFF": [0, 10], "SKIP": [0, 1]}, default={"OFF": 0, "SKIP": 0})
    kernel, arguments = tt.CKernel(written(tmp_path / "k.c", source), "k"), {"y": tt.Out(x), "x": x, "n": 256}

    result = tt.tune(tt.Job(kernel, space, arguments=arguments, reference=lambda x: x.astype(np.float64)))

    found = {(trial.config["OFF"], trial.config["SKIP"]): trial.status for trial in result.trials}
    assert found == {(0, 0): "ok", (10, 0): "wrong", (0, 1): "unwritten", (10, 1): "unwritten"}


def test_a_reference_that_gives_floats_for_a_packed_output_is_refused(torch):
    y = torch.zeros(8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    job = tt.Job(tt.Function(lambda y: None), arguments={"y": tt.Out(y)}, reference=lambda: torch.ones(8))

    with pytest.raises(tt.InputError, match="gives float32 for an output of type float4_e2m1fn_x2"):
        tt.tune(job)


@pytest.mark.parametrize("device", DEVICES)
def test_conjugated_and_negated_views_arrive_with_their_values(torch, device):
    z = torch.complex(torch.arange(1.0, 9), torch.arange(11.0, 19)).to(device)
    right = {"a": np.arange(1, 9) - 1j * np.arange(11, 19), "b": -np.arange(11.0, 19)}
    arguments = {"a": z.conj(), "b": z.conj().imag}

    def copied(a, b, HOW):
        return {"a": a * 1, "b": b * HOW}

    assert tried(copied, [1, -1], arguments=arguments, reference=lambda: right) == {1: "ok", -1: "wrong"}


UNREADABLE = {
    "a sparse tensor": lambda torch: torch.eye(4).to_sparse(),
    "a sparse tensor.": lambda torch: torch.eye(1024).to_sparse_csr(),
    "a quantized tensor": lambda torch: torch.quantize_per_tensor(torch.eye(4), 0.1, 0, torch.qint8),
    "a nested tensor": lambda torch: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "a nested tensor.": lambda torch: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    "a tensor on the meta device": lambda torch: torch.ones(4, device="meta"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_tensor_that_is_not_plain_elements_is_refused_by_name(torch, tmp_path, kind):
    odd, plain = UNREADABLE[kind](torch), torch.ones(4)
    compiled = tt.CKernel(written(tmp_path / "k.c", "void k(void *w) {}"), "k")
    jobs = [
        ("the argument w", tt.Job(tt.Function(lambda w: w), arguments={"w": odd})),
        ("the argument w", tt.Job(compiled, tt.Space({"A": [1]}), arguments={"w": odd})),
        ("the reference's output", tt.Job(tt.Function(lambda w: w), arguments={"w": plain}, reference=lambda: odd)),
    ]

    for place, job in jobs:
        with pytest.raises(tt.InputError, match=f"{place} is {kind}"):
            tt.tune(job)


def test_a_config_that_returns_a_sparse_tensor_is_wrong_and_says_so(torch):
    result = tt.compare(lambda x: 2 * x, lambda x: (2 * x).to_sparse(), arguments={"x": torch.arange(8.0)})

    assert result.verdict == "wrong" and "it returns output as a sparse tensor" in result.trials[-1].detail
