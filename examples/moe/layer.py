"""A mixture-of-experts layer: its inputs, its right output, and the space that servers search."""

import functools
import math
from dataclasses import dataclass

import torch

import truetune as tt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FP8 = torch.float8_e4m3fn
TOKENS = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096]
PARAMETERS = {
    "BLOCK_SIZE_M": [16, 32, 64, 128, 256],
    "BLOCK_SIZE_N": [32, 64, 128, 256],
    "BLOCK_SIZE_K": [64, 128, 256],
    "GROUP_SIZE_M": [1, 16, 32, 64],
    "num_warps": [4, 8],
    "num_stages": [2, 3, 4, 5],
}
SPACE = tt.Space(PARAMETERS, default=dict(zip(PARAMETERS, [64, 128, 64, 1, 4, 3], strict=True)))


@dataclass(frozen=True)
class Layer:
    experts: int = 8
    n: int = 1792  # an expert's width on this GPU: the model's intermediate size over the number of shards
    hidden: int = 4096
    top_k: int = 2
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype = torch.bfloat16
    # With 8-bit weights: the rows and columns that share a scale. Otherwise each row has one, or each expert.
    block_shape: tuple[int, int] | None = None
    per_channel: bool = False

    @property
    def is_fp8(self):
        return self.weight_dtype is FP8

    def arguments(self, M, seed):
        random = torch.Generator(DEVICE).manual_seed(seed)
        x = torch.randn(M, self.hidden, generator=random, device=DEVICE).to(self.dtype)
        chosen = torch.randn(M, self.experts, generator=random, device=DEVICE).topk(self.top_k)
        return {"x": x, **weights(self), "gates": chosen.values.softmax(-1), "ids": chosen.indices.int()}

    def needs(self, BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, num_stages):
        """The least shared memory that a config takes, so that one over the limit is never compiled."""
        if num_stages is None:  # an implementation that has no tiles to choose
            return {}
        tiles = (BLOCK_SIZE_M + BLOCK_SIZE_N) * BLOCK_SIZE_K * self.weight_dtype.itemsize
        return {"shared_bytes": (num_stages - 1) * tiles}

    def scales_shape(self, experts, rows, columns):
        if self.block_shape:
            return experts, math.ceil(rows / self.block_shape[0]), math.ceil(columns / self.block_shape[1])
        return (experts, rows, 1) if self.per_channel else (experts,)

    def spread(self, scales, rows, columns):
        """Return an expert's scales in a shape that its weights can be multiplied by."""
        if not self.block_shape:
            return scales
        for axis, repeats in enumerate(self.block_shape):
            scales = scales.repeat_interleave(repeats, axis)
        return scales[:rows, :columns]

    def rounded(self, activations):
        """Round to 8 bits as the servers do: with a scale for each block of a row, for each row, or for all."""
        activations = activations.to(self.dtype).float()
        if self.block_shape:
            return torch.cat([_rounded(each, [-1]) for each in activations.split(self.block_shape[1], -1)], -1)
        return _rounded(activations, [-1] if self.per_channel else list(range(activations.ndim)))

    @property
    def fp8_tolerance(self):
        """A few activations round the other way than in the reference, by a large step if many share a scale.

        Such a step is multiplied by a weight of up to 2 / sqrt(n). The outputs have an rms of about 0.5.
        """
        step = 2 if self.block_shape else 4
        return 0.02, 0.06 + step * 2 / self.n**0.5

    def fp8_reference(self, x, w1, w2, gates, ids, w1_scale, w2_scale):
        def scaled(w, scales):
            return (each.float() * self.spread(scale, *each.shape) for each, scale in zip(w, scales, strict=True))

        gate, up = products(self.rounded(x)[:, None], scaled(w1, w1_scale), ids).to(self.dtype).float().chunk(2, -1)
        outputs = products(self.rounded(torch.nn.functional.silu(gate) * up), scaled(w2, w2_scale), ids)
        return (outputs * gates[..., None]).sum(1)


def _rounded(values, axes):
    scale = values.abs().amax(axes, keepdim=True).clamp(min=1e-10) / torch.finfo(FP8).max
    return (values / scale).to(FP8).float() * scale


@functools.cache
def weights(layer):
    """All sizes share these, so they exist only once. The scales differ widely, so that taking a wrong one shows."""
    random, found = torch.Generator(DEVICE).manual_seed(0), {}
    shapes = {"w1": (layer.experts, 2 * layer.n, layer.hidden), "w2": (layer.experts, layer.hidden, layer.n)}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=random, device=DEVICE).clamp_(-2, 2) / shape[-1] ** 0.5
        if layer.is_fp8:
            spread = 4 ** torch.rand(layer.scales_shape(*shape), generator=random, device=DEVICE)
            scales = found[f"{name}_scale"] = spread / (50 * shape[-1] ** 0.5)
            for each, scale in zip(values, scales, strict=True):
                each /= layer.spread(scale, *each.shape)
        found[name] = values.to(layer.weight_dtype)
    return found


def products(rows, matrices, ids):
    """Multiply each pair of a token and one of its experts by that expert's matrix, in float32."""
    rows, found = rows.expand(*ids.shape, -1), None
    for expert, matrix in enumerate(matrices):
        if found is None:
            found = torch.zeros(*ids.shape, len(matrix), device=rows.device)
        pairs = torch.where(ids == expert)
        found[pairs] = rows[pairs].float() @ matrix.float().T
    return found


def reference(x, w1, w2, gates, ids):
    gate, up = products(x[:, None], w1, ids).chunk(2, dim=-1)
    return (products(torch.nn.functional.silu(gate) * up, w2, ids) * gates[..., None]).sum(1)
