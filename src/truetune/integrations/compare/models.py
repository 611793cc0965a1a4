"""Problems and solutions in KernelBench's form, made as its `eval_kernel_against_ref` makes them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from truetune.backends.function.implementations import Deferred
from truetune.cases import sides
from truetune.cases.generators import seed_for_call
from truetune.core.arguments import Scratch
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError, Failure, Status
from truetune.integrations.compare.files import File
from truetune.integrations.compare.weights import Variation, copy_weights, have_equal_weights

_PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def type_named(precision: str) -> str:
    """Return torch's name of a type, given that or KernelBench's."""
    if precision not in (*_PRECISIONS, *_PRECISIONS.values()):
        raise InputError(f"--precision takes fp32, fp16 or bf16, not {precision!r}.")
    return _PRECISIONS.get(precision, precision)


@dataclass(frozen=True)
class Mode:
    """How the models are made and called."""

    dtype: str | None = None  # of all floats. None leaves them as the files make them
    is_eval: bool = False
    may_overwrite: bool = False  # its inputs
    backward: bool = False

    def placed(self, value: Any) -> Any:
        """Move a tensor or a model to the device. Integers keep their type, though KernelBench casts them too."""
        torch = sys.modules["torch"]
        if not isinstance(value, torch.Tensor | torch.nn.Module):
            return value
        is_cast = self.dtype and (isinstance(value, torch.nn.Module) or value.is_floating_point())
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return value.to(device=device, dtype=getattr(torch, str(self.dtype)) if is_cast else None)


@dataclass(frozen=True)
class Model(Deferred):
    """Stands for a problem's `Model`, or with `solution` for that file's `ModelNew`."""

    problem: File  # it defines `Model`
    inputs: File  # it defines `get_inputs` and `get_init_inputs`
    mode: Mode
    solution: File | None = None
    takes_weights: bool = False  # of the problem's model

    def new_side(self) -> sides.Side:
        return (self.solution or self.problem).new_side()

    def loaded(self) -> Callable[..., Any]:
        import torch

        made = self._solved(self.solution) if self.solution else self._made(self.problem.member("Model"), Variation())
        model, backward = self.mode.placed(made), self.mode.backward
        if self.mode.is_eval:
            model.eval()

        def forward(**inputs: Any) -> Any:
            with torch.set_grad_enabled(backward):
                return model(*(value for name, value in inputs.items() if name.startswith("input")))

        return forward

    def _solved(self, solution: File) -> Any:
        try:
            model_class = solution.member("ModelNew")
        except InputError as error:
            raise CandidateError(Failure(Status.BUILD_FAILED, str(error))) from None
        variation = Variation()
        with sides.entered(self.problem.new_side()):
            old = self._made(self.problem.member("Model"), variation)
        own = self._made(model_class, Variation(most=variation.counts))
        if not self.takes_weights:
            return own
        taken = self._made(model_class, Variation(most={}))
        copy_weights(old, taken)
        if have_equal_weights(own, taken):  # a fault that shows only now and then must not get a second chance
            raise CandidateError(Failure(Status.BUILD_FAILED, "the old model's weights change nothing in it."))
        return taken

    def _made(self, model_class: Any, variation: Variation) -> Any:
        torch, get_init_inputs = sys.modules["torch"], self.inputs.member("get_init_inputs")
        _seed()
        given = [self.mode.placed(each) for each in get_init_inputs()]
        with torch.no_grad():
            _seed()
            return variation.made(lambda: model_class(*given))


def _seed() -> None:
    seed_for_call()
    sys.modules["torch"].manual_seed(0)  # this also reaches a GPU that has not started yet


def model_arguments(inputs: File, mode: Mode) -> Any:
    get_inputs = inputs.member("get_inputs")

    def arguments(seed: int) -> dict[str, Any]:
        import torch

        torch.manual_seed(seed)
        values = [mode.placed(each) for each in get_inputs()]
        for index, each in enumerate(values):
            if isinstance(each, torch.Tensor) and mode.backward and each.is_floating_point():
                values[index] = each.detach().requires_grad_()
            elif isinstance(each, torch.Tensor) and mode.may_overwrite:
                values[index] = Scratch(each)
        return {f"input{index}": each for index, each in enumerate(values)}

    return inputs.as_its_own(arguments)
