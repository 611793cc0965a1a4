"""An op written twice, its inputs, and the mutants of its rewrite."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch

_GAINS = {"gain_2": 1.02, "gain_5": 1.05}
_GRADIENT_GAINS = {"gradient_gain_2": 1.02, "gradient_gain_5": 1.05}


@dataclass(frozen=True)
class Draw:
    """Makes random inputs. Small ones are for Triton's interpreter, and all their floats are float32."""

    device: str
    dtype: torch.dtype
    is_small: bool

    def sizes(self, full, small):
        return small if self.is_small else full

    def normal(self, *shape, scale=1.0, mean=0.0, grad=False):
        values = torch.randn(shape, device=self.device) * scale + mean
        return values.to(torch.float32 if self.is_small else self.dtype).requires_grad_(grad)

    def integers(self, least, beyond, *shape, dtype=torch.int64):
        return torch.randint(least, beyond, shape, device=self.device, dtype=dtype)

    def fp8(self, *shape):
        values = (torch.randn(shape, device=self.device) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
        return values.float() if self.is_small else values

    def scales(self, *shape, around):
        return (torch.rand(shape, device=self.device) + 0.5) * around


@dataclass(frozen=True)
class Pair:
    """`inputs` takes a `Draw`. `new` takes what `old` does and then `fault`, the name of a fault in its kernels."""

    name: str
    dtype: torch.dtype
    inputs: Callable
    old: Callable
    new: Callable
    mutants: tuple[str, ...]

    def arguments(self, device, is_small):
        inputs, draw = self.inputs, Draw(device, self.dtype, is_small)

        def arguments(seed):
            torch.manual_seed(seed)
            return inputs(draw)

        return arguments

    def rewrite(self, mutant=""):
        """Return `new` or one of its mutants, as a function of the arguments of `old`."""
        new, names = self.new, list(inspect.signature(self.old).parameters)
        gain, gradient_gain = _GAINS.get(mutant), _GRADIENT_GAINS.get(mutant)
        fault = "" if gain or gradient_gain else mutant

        def rewrite(**given):
            output = new(*(given[name] for name in names), fault)
            if gradient_gain:
                return _GradientGain.apply(output, gradient_gain)
            if gain and isinstance(output, tuple):
                return output[0] * gain, *output[1:]
            return output * gain if gain else output

        return rewrite


class _GradientGain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain, None
