"""A rewrite is judged by its measured error, and a refusal says how large that is and why."""

import ml_dtypes
import numpy as np
import pytest
from jobs import first_is_default, statuses

import truetune as tt


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def refusal(old, new, **options):
    result = tt.compare(old, new, **options)
    assert result.verified == "reference"
    return result.trials[1].detail if result.verdict == "wrong" else ""


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tensor(request, torch):
    return lambda *shape, seed=0: torch.from_numpy(normal(*shape, seed=seed)).to(request.param)


def test_a_more_exact_formula_passes_and_the_less_exact_one_does_not():
    arguments = {"x": 1e-6 * abs(normal(500))}

    assert refusal(lambda x: np.log(1 + x), lambda x: np.log1p(x), arguments=arguments) == ""
    assert "Against the baseline run in float64" in refusal(
        lambda x: np.log1p(x), lambda x: np.log(1 + x), arguments=arguments
    )


def test_another_order_passes_where_both_sides_lose_digits():
    def variance(x, axis):
        return ((x * x).mean(axis) - x.mean(axis) ** 2) / 100

    arguments = {"x": 300 + 10 * normal(256, 64)}
    result = tt.compare(lambda x: variance(x, 1), lambda x: variance(x[:, ::-1].copy(), 1), arguments=arguments)

    assert result.trials[1].status == "ok"
    assert 0 < result.accuracy["output"]["rms"] < 3 * result.accuracy["output"]["baseline"]["rms"]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize(("gain", "said"), [(1.02, "% too large as a whole"), (0.98, "% too small")])
def test_a_bias_of_two_percent_is_wrong_in_narrow_types(dtype, gain, said):
    result = tt.compare(
        lambda x: np.tanh(x).astype(dtype), lambda x: (gain * np.tanh(x)).astype(dtype), arguments={"x": normal(50_000)}
    )

    assert said in result.trials[1].detail
    assert result.accuracy["output"]["bias"] == pytest.approx(gain - 1, abs=0.006)


def test_an_offset_over_the_whole_output_is_wrong():
    def shifted(x, by):
        return (x + by).astype(ml_dtypes.bfloat16)

    arguments = {"x": np.sign(normal(9999)) * (1 + abs(normal(9999, seed=1)) / 9)}

    assert "too high as a whole" in refusal(lambda x: shifted(x, 0), lambda x: shifted(x, 0.025), arguments=arguments)


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (lambda x: 1.001 * (x @ x.T), "a constant factor: the output is 1.001 times the right one"),
        (lambda x: (cut := x.astype(np.float16).astype(np.float32)) @ cut.T, "TF32"),
        (lambda x: (x @ x.T) * (np.arange(70) < 64), "a tail that is not handled: the errors begin at index 64 of 70"),
    ],
)
def test_a_refusal_names_the_likely_cause(new, cause):
    result = tt.compare(lambda x: x @ x.T, new, arguments={"x": normal(70, 64)})

    assert cause in result.accuracy["output"]["cause"]
    assert cause in result.trials[1].detail


def test_the_tolerance_that_a_refusal_names_lets_it_pass():
    pair = lambda x: np.exp(x), lambda x: np.exp(x).astype(np.float16).astype(np.float32)
    options = {"arguments": {"x": normal(4096) / 4}, "ranges": (-1, 1)}

    found = tt.compare(*pair, **options).accuracy["output"]

    assert found["limit"] < found["worst"] < found["tolerance"] < 4 * found["worst"]
    assert refusal(*pair, tolerance=found["tolerance"], **options) == ""


def test_a_result_gives_the_accuracy_of_both_sides_also_when_it_is_stored(tmp_path):
    job = tt.Job(tt.Function(lambda x: x.cumsum()), arguments={"x": normal(4096)})

    first, again = (tt.tune(job, db=tmp_path / "t.db").to_dict()["accuracy"]["output"] for _ in range(2))

    assert first == again
    assert (first["against"], first["reason"]) == ("the baseline run in float64", "the default for float32")
    assert 0 < first["rms"] < first["worst"] == first["baseline"]["worst"] < first["limit"]


def test_an_eager_default_passes_beside_a_wider_reference_unless_it_is_wrong(tensor):
    def running(x, V):
        total = x[0]
        for row in x[1 : len(x) - 8 * V]:
            total = total + row
        return total

    def tuned(order):
        arguments = {"x": (1 + tensor(200, 64) / 8).bfloat16()}
        function, space = tt.Function(running), first_is_default({"V": order})
        return statuses(
            tt.tune(tt.Job(function, space, arguments=arguments, reference=lambda x: x.float().sum(0))), "V"
        )

    assert tuned([0])[0] == "ok"
    assert tuned([1])[1] == "wrong"


def test_a_quantized_layer_may_tip_roundings_but_not_drop_terms(tensor, torch):
    fp8 = torch.float8_e4m3fn

    def linear(x, w, reciprocal=False, terms=512):
        scale = x.float().abs().amax(1, keepdim=True) / 448
        rounded = (x.float() * (1 / scale) if reciprocal else x.float() / scale).to(fp8)
        return (rounded.float()[:, :terms] @ w.float().T[:terms] * scale).bfloat16()

    options = {"arguments": {"x": tensor(64, 512).bfloat16(), "w": (50 * tensor(64, 512, seed=1)).to(fp8)}}

    assert refusal(lambda x, w: linear(x, w), lambda x, w: linear(x, w, True), **options) == ""
    assert refusal(lambda x, w: linear(x, w), lambda x, w: linear(x, w, terms=508), **options)


def test_a_type_that_only_holds_data_widens_no_tolerance(tensor):
    arguments = {"x": tensor(64, 64), "w": tensor(64, 64, seed=1).bfloat16()}

    def old(x, w):
        return x @ w.T.contiguous().float()

    assert "the default for float32" in refusal(old, lambda x, w: old(x.bfloat16().float(), w), arguments=arguments)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fused_attention_passes_with_its_backward_though_larger_inputs_saturate_it(tensor, torch, dtype):
    def eager(q, k, v):
        hidden = torch.ones(64, 64, dtype=torch.bool, device=q.device).triu(1)
        return (q @ k.mT / 8).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    def fused(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    given = (tensor(2, 4, 64, 64, seed=seed).to(getattr(torch, dtype)).requires_grad_() for seed in range(3))

    assert refusal(eager, fused, arguments=dict(zip("qkv", given, strict=True))) == ""


def test_a_backward_that_is_wrong_only_on_larger_inputs_is_refused(tensor, torch):
    def passing_through(x):
        return x + (x.clamp(-8, 8) - x).detach()

    arguments = {"x": tensor(4096).bfloat16().requires_grad_()}

    assert "16 times as large" in refusal(lambda x: x.clamp(-8, 8), passing_through, arguments=arguments)


def test_the_noise_of_dropout_is_no_yardstick(tensor, torch):
    def old(x):
        return torch.nn.functional.dropout(x, 0.01)

    assert refusal(old, lambda x: x + 0, arguments={"x": tensor(4096)})


def test_a_fault_that_shows_in_one_launch_is_not_forgiven():
    calls = []

    def new(x):
        calls.append(1)
        return x + (len(calls) == 2)

    assert tt.compare(lambda x: x + 0, new, arguments={"x": normal(100)}).trials[1].status == "unstable"


def test_outputs_that_ignore_their_inputs_verify_nothing():
    result = tt.compare(
        lambda x: 1 + 1e-9 * x, lambda x: np.ones_like(x), arguments=lambda seed: {"x": normal(99, seed=seed)}
    )

    assert result.verified == "none"
    assert any("a constant would pass" in each for each in result.warnings)


def test_an_output_that_only_other_seeds_change_is_verified():
    def arguments(seed):
        return {"x": normal(999, seed=seed)}

    assert refusal(lambda x: (x > 0).sum(), lambda x: np.int64(np.count_nonzero(x > 0)), arguments=arguments) == ""


def test_rows_that_the_baseline_never_writes_are_not_compared_but_the_rest_are():
    def padded(make, factor):
        def function(x):
            y = make(x)
            y[:48] = factor * x[:48]
            return y

        return function

    options = {"arguments": {"x": normal(64, 64)}}
    result = tt.compare(padded(np.empty_like, 2), padded(np.zeros_like, 2), **options)

    assert (result.trials[1].status, result.verified) == ("ok", "reference")
    assert "The baseline never writes 1,024 elements of output, so those were not compared." in result.warnings
    assert "3,072 of 4,096" in refusal(padded(np.empty_like, 2), padded(np.zeros_like, 3), **options)


def test_indices_may_differ_among_equal_values_alone():
    def last_largest(x, skip=0):
        return (x.shape[1] - 1 - x[:, ::-1].argmax(1) + skip) % x.shape[1]

    options = {"arguments": {"x": np.round(2 * normal(50, 40)), "mask": np.ones((50, 40), np.float32)}}

    assert refusal(lambda x: x.argmax(1), lambda x: last_largest(x), **options) == ""
    assert "differ" in refusal(lambda x: x.argmax(1), lambda x: last_largest(x, 1), **options)


def test_a_comparison_may_name_the_inputs_and_all_outputs():
    def holds(actual, expected, x, n, name, outputs):
        return name == "largest" or np.array_equal(np.sort(x)[-n:], x[outputs["places"]])

    def top(x, n, shift=0):
        places = np.argsort(x)[-n - shift : len(x) - shift]
        return {"places": places}

    options = {"arguments": {"x": normal(99), "n": 5}, "compare": holds}

    assert "compare rejected places" in refusal(lambda x, n: top(x, n), lambda x, n: top(x, n, 1), **options)
    assert tt.compare(lambda x, n: top(x, n), lambda x, n: top(x, n), **options).trials[1].status == "ok"


def test_a_comparison_that_names_something_else_is_told_so():
    with pytest.raises(tt.InputError, match=r"compare takes weigths, which is no input or output.*weights"):
        tt.compare(
            lambda weights: weights + 1,
            lambda weights: 1 + weights,
            arguments={"weights": normal(9)},
            compare=lambda a, b, weigths: True,
        )


def test_integers_may_be_those_of_the_baseline_in_a_wider_type(tensor):
    arguments = {"x": tensor(256, 64).bfloat16(), "w": tensor(64, 500, seed=1).bfloat16()}

    def old(x, w):
        return (x @ w).argmax(-1)

    def wider(x, w):
        return (x.float() @ w.float()).argmax(-1)

    assert not old(**arguments).equal(wider(**arguments))
    assert not refusal(old, wider, arguments=arguments)
    assert "differ" in refusal(old, lambda x, w: wider(x, w[:, :-8]), arguments=arguments)
    assert not refusal(old, lambda x, w: old(x, w), arguments=arguments, reference=wider)
    with pytest.raises(tt.InputError, match="differ"):
        tt.compare(lambda x, w: old(x, w[:, :-8]), wider, arguments=arguments, reference=wider)


def test_a_router_may_choose_before_its_softmax_which_larger_inputs_saturate(tensor):
    arguments = {"x": tensor(256, 64).bfloat16(), "w": tensor(64, 16, seed=1).bfloat16() / 8}

    def old(x, w):
        weights, experts = (x @ w).softmax(-1).topk(2)
        return weights / weights.sum(-1, keepdim=True), experts

    def new(x, w, shift=0):
        scores, experts = (x.float() @ w.float()).topk(2)
        experts[:, 1] += shift
        return scores.softmax(-1).to(x.dtype), experts

    assert not refusal(old, new, arguments=arguments)
    assert "output[1] differ" in refusal(old, lambda x, w: new(x, w, shift=1), arguments=arguments)


def test_a_few_quantized_values_may_round_the_other_way_but_no_more():
    x = normal(64, 512, dtype=ml_dtypes.bfloat16).astype(np.float32)

    def old(x):
        return np.rint(x / (np.abs(x).max(1, keepdims=True) / 127)).astype(np.int8)

    def by_reciprocal(x, rounded=np.rint):
        return rounded(x * (127 / np.abs(x).max(1, keepdims=True))).astype(np.int8)

    def one_far_off(x):
        y = old(x)
        y[3, 5] ^= 2
        return y

    assert (old(x) != by_reciprocal(x)).any()
    assert not refusal(old, by_reciprocal, arguments={"x": x})
    assert "differ" in refusal(old, by_reciprocal, arguments={"x": x}, tolerance={"output": (0, 0)})
    assert "differ" in refusal(old, lambda x: by_reciprocal(x, np.trunc), arguments={"x": x})
    assert "1 of 32,768" in refusal(old, one_far_off, arguments={"x": x})


@pytest.mark.parametrize(
    "new",
    [lambda x, w, b: x + b, lambda x, w, b: x * w, lambda x, w, b: x * w[0] + b],
    ids=["no weight", "no bias", "one weight for all"],
)
def test_a_weight_of_ones_or_a_bias_of_zeros_hides_no_fault(new):
    arguments = {"x": normal(16, 64), "w": np.ones(64, np.float32), "b": np.zeros(64, np.float32)}

    assert "all ones or zeros" in refusal(lambda x, w, b: x * w + b, new, arguments=arguments)
    assert not refusal(lambda x, w, b: x * w + b, new, arguments=arguments, ranges={"w": (1, 1), "b": (0, 0)})


def test_a_rewrite_may_take_ones_or_zeros_for_a_mask():
    ones, zeros = np.ones(64, np.float32), np.zeros(64, np.float32)

    def old(x, keep, done, hide):
        return np.exp(np.tanh(x) + hide) * keep * (1 - done)

    def new(x, keep, done, hide):
        return np.exp(np.tanh(x)) * ((keep != 0) & (done == 0) & (hide == 0))

    assert not refusal(old, new, arguments={"x": normal(16, 64), "keep": ones, "done": zeros, "hide": zeros.copy()})


def test_a_sparse_input_is_not_taken_for_zeros():
    one_hot = np.zeros(1 << 20, np.float32)
    one_hot[12345] = 1

    def new(x, one_hot):
        return x * one_hot.argmax().astype(np.float32)

    def old(x, one_hot):
        return x * (one_hot @ np.arange(len(one_hot), dtype=np.float32))

    assert not refusal(old, new, arguments={"x": normal(64), "one_hot": one_hot})


@pytest.mark.parametrize(("count", "error", "status"), [(1, 0.05, "ok"), (1, 0.08, "wrong"), (9, 0.05, "wrong")])
def test_only_a_rare_element_may_be_off_by_the_rounding_of_large_terms_that_cancel(count, error, status):
    x, y = normal(2, 200_000, dtype=ml_dtypes.bfloat16) / ml_dtypes.bfloat16(2**0.5)
    x[:count], y[:count] = 8, -8  # where one step of bfloat16 is 0.06

    def added(x, y):
        return (x.astype(np.float32) + y + error * (x == 8)).astype(x.dtype)

    job = tt.Job(tt.Function(added), arguments={"x": x, "y": y}, reference=lambda x, y: x.astype(np.float32) + y)

    assert tt.tune(job).trials[0].status == status


@pytest.mark.parametrize("outputs", [4096, 1])
def test_a_wrong_term_that_swings_with_the_inputs_does_not_excuse_itself(outputs):
    decay = -np.cumsum(2 * np.random.default_rng(0).random(4096, np.float32))

    def doubled(x, decay):
        y = 2 * x
        y[0] += np.exp(decay[3001] - decay[3000] + 3)
        return y

    job = tt.Job(tt.Function(doubled), arguments={"x": normal(outputs), "decay": decay}, reference=lambda x: 2 * x)

    assert tt.tune(job).trials[0].status == "wrong"


def nearly_equal(convert=np.asarray):
    """Return arguments in which the rows of `a` and `b` have huge terms, and sums that differ by about 0.6."""
    a = 1e5 * normal(256, 32, seed=1)
    return {"x": convert(normal(256)), "a": convert(a), "b": convert(a + 0.1 * normal(256, 32, seed=2))}


def plus_differences(times):
    return lambda x, a, b: x + times * (a - b).sum(1)


@pytest.mark.parametrize("right_times", [0, 2], ids=["a term too many", "half of a term"])
def test_a_wrong_term_that_cancels_in_every_element_is_refused(right_times):
    right, wrong = plus_differences(right_times), plus_differences(1)

    alone = tt.tune(tt.Job(tt.Function(wrong), arguments=nearly_equal(), reference=right)).trials[0]
    said = refusal(right, wrong, arguments=nearly_equal())

    assert alone.status == "wrong"
    assert all("with slightly moved inputs" in each and "tolerance=" not in each for each in (alone.detail, said))


def test_sums_that_cancel_may_be_reordered_but_not_changed(torch, tensor):
    arguments = nearly_equal(lambda values: torch.from_numpy(values).to(tensor(1).device))
    options = {"arguments": arguments, "reference": plus_differences(1)}

    right = tt.compare(plus_differences(1), lambda x, a, b: x + (a.sum(1) - b.sum(1)), **options)

    assert (right.trials[1].status, right.verified) == ("ok", "reference")
    assert "slightly moved inputs" in right.checked
    assert "slightly moved inputs" in refusal(plus_differences(1), plus_differences(2), **options)


@pytest.mark.parametrize("digits", [3, 5], ids=["a jiggle spoils its symmetry", "a jiggle makes it raise"])
def test_a_solver_may_assume_a_positive_definite_matrix(digits):
    rotation = np.linalg.qr(normal(64, 64))[0]
    matrix = (rotation * np.logspace(0, -digits, 64, dtype=np.float32)) @ rotation.T

    def by_cholesky(matrix, b):
        inverse = np.linalg.inv(np.linalg.cholesky(matrix))
        return inverse.T @ (inverse @ b)

    arguments = {"matrix": (matrix + matrix.T) / 2, "b": normal(64)}
    job = tt.Job(tt.Function(by_cholesky), arguments=arguments, reference=lambda matrix, b: np.linalg.solve(matrix, b))

    assert tt.tune(job).trials[0].status == "ok"


@pytest.mark.parametrize(("value", "is_right"), [(0, True), (1e-3, False)])
def test_exact_zeros_pass_where_the_baseline_gives_only_its_rounding_errors(value, is_right):
    def old(x):
        return x + 1, (x - x.mean(1, keepdims=True)).sum(1)

    def new(x):
        return x + 1, np.full(len(x), value, x.dtype)

    assert (not refusal(old, new, arguments={"x": normal(64, 1024)})) == is_right


@pytest.mark.parametrize(("error", "status"), [(0, "ok"), (0.02, "wrong")])
def test_an_element_whose_first_jiggles_all_miss_a_kink_is_measured_again(error, status):
    """Each of the first 40 sums lies just above the kink, where a coarse product puts it just below."""
    x = normal(400_000, 2)
    x[:40] = 1, -1 + 2.0**-9

    def coarse(x):
        summed = x.sum(1)
        summed[:40] -= 2.0**-8
        summed[0] += error
        return summed.clip(0)

    job = tt.Job(tt.Function(coarse), arguments={"x": x}, reference=lambda x: x.sum(1).clip(0), tolerance=2.0**-8)

    assert tt.tune(job).trials[0].status == status
