"""Where an input or a weight requires a gradient, a function's backward is checked too."""

import copy
import time

import pytest

import truetune as tt

torch = pytest.importorskip("torch")


def arguments():
    return {"x": torch.randn(8, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)}


def trials(functions, **more):
    result = tt.tune(tt.Job(tt.Function(functions), arguments=arguments, **more))
    return {each.config["implementation"]: "ok" if each.status == "ok" else each.detail for each in result.trials}


def cube_with(backward):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x * x

        @staticmethod
        def backward(context, slope):
            return backward(context.saved_tensors[0], slope)

    return lambda x: Cube.apply(x)


@pytest.mark.parametrize("reference", [None, lambda x: x.detach().numpy() ** 3], ids=["alone", "beside_numpy"])
def test_a_wrong_or_missing_backward_is_refused(reference):
    functions = {
        "eager": lambda x: x**3,
        "overwrites_its_cotangent": cube_with(lambda x, slope: slope.mul_(3 * x * x)),
        "ignores_its_cotangent": cube_with(lambda x, slope: 3 * x * x),
        "omits": cube_with(lambda x, slope: None),
        "detaches": lambda x: x.detach() ** 3,
    }
    found = trials(functions, reference=reference)

    assert found["eager"] == found["overwrites_its_cotangent"] == "ok"
    assert "elements of the gradient of x differ" in found["ignores_its_cotangent"]
    assert "no gradient for x" in found["omits"]
    assert "cuts off the gradient" in found["detaches"]


def test_a_reference_overrules_the_defaults_backward():
    functions = {"wrong": cube_with(lambda x, slope: 2 * x * slope), "right": lambda x: x**3}
    found = trials(functions, reference=lambda x: x.double() ** 3)

    assert found["right"] == "ok" and "the gradient of x" in found["wrong"]


def test_an_argument_that_the_baseline_detaches_must_get_no_gradient():
    functions = {
        "detaches": lambda x, target: (x - target.detach()) ** 2,
        "leaks": lambda x, target: (x - target) ** 2,
        "also_detaches": lambda x, target: (x - target.detach()).square(),
    }
    given = arguments() | {"target": torch.rand(8, 16, requires_grad=True)}

    result = tt.tune(tt.Job(tt.Function(functions), arguments=given))

    assert [each.status for each in result.trials] == ["ok", "wrong", "ok"]
    assert "the gradient of target" in result.trials[1].detail
    assert result.verified == "default" and not [each for each in result.warnings if "target" in each]


def test_the_weights_that_a_function_holds_get_their_gradients():
    layer = torch.nn.Linear(16, 4)
    twin, halved = copy.deepcopy(layer), copy.deepcopy(layer)
    halved.weight.data /= 2
    functions = {
        "module": lambda x: layer(x),
        "doubled": lambda x: x @ (2 * twin.weight - twin.weight.detach()).T + twin.bias,
        "frozen": lambda x: x @ layer.weight.T + layer.bias.detach(),
        "twin": lambda x: x @ twin.weight.T + twin.bias,
    }
    found = trials(functions)

    assert found["module"] == found["twin"] == "ok"
    assert "the gradient of layer.weight" in found["doubled"]
    assert "no gradient for layer.bias" in found["frozen"]
    rescaled = tt.compare(lambda x: layer(x), lambda x: x @ (2 * halved.weight).T + halved.bias, arguments=arguments)
    assert rescaled.verdict != "wrong", rescaled.trials[-1].detail
    assert any("layer.weight was not compared" in each for each in rescaled.warnings)


def test_what_a_function_leaves_in_grad_is_compared():
    def step(cube):
        def function(x):
            (loss := cube(x).sum()).backward()
            return loss

        return function

    right, wrong = cube_with(lambda x, slope: 3 * x * x * slope), cube_with(lambda x, slope: x * slope)
    found = trials({"eager": step(lambda x: x**3), "right": step(right), "wrong": step(wrong)})

    assert found["eager"] == found["right"] == "ok" and "the gradient of x" in found["wrong"]


def test_the_backward_is_timed_on_request():
    slow = cube_with(lambda x, slope: (time.sleep(0.004), 3 * x * x * slope)[1])

    result = tt.tune(tt.Job(tt.Function(slow, backward=True), arguments=arguments))

    assert min(result.trials[0].times.values()) >= 0.004
    with pytest.raises(tt.InputError, match="has none"):
        tt.tune(tt.Job(tt.Function(lambda x: x.detach() * 2, backward=True), arguments=arguments))


@pytest.mark.gpu
def test_a_backward_is_checked_and_timed_behind_the_gpus_gate():
    functions = {"eager": lambda x: x**3, "wrong": cube_with(lambda x, slope: 2 * x * slope)}
    given = {"x": torch.randn(512, 512, device="cuda", requires_grad=True)}
    result = tt.tune(tt.Job(tt.Function(functions, backward=True), arguments=given))

    assert [each.status for each in result.trials] == ["ok", "wrong"]
    assert not [each for each in result.warnings if "clock" in each]
