"""A mixture-of-experts layer: its inputs, its right output, and the space that servers search."""

import functools
from dataclasses import dataclass

import torch

import truetune as tt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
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

    def arguments(self, M, seed):
        random = torch.Generator(DEVICE).manual_seed(seed)
        x = torch.randn(M, self.hidden, generator=random, device=DEVICE).to(self.dtype)
        chosen = torch.randn(M, self.experts, generator=random, device=DEVICE).topk(self.top_k)
        return {"x": x, **weights(self), "gates": chosen.values.softmax(-1), "ids": chosen.indices.int()}

    def needs(self, BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, num_stages):
        """The least shared memory that a config takes, so that one over the limit is never compiled."""
        tiles = (BLOCK_SIZE_M + BLOCK_SIZE_N) * BLOCK_SIZE_K * self.weight_dtype.itemsize
        return {"shared_bytes": (num_stages - 1) * tiles}


@functools.cache
def weights(layer):
    """All sizes share these, so they exist only once."""
    random = torch.Generator(DEVICE).manual_seed(0)
    shapes = {"w1": (layer.experts, 2 * layer.n, layer.hidden), "w2": (layer.experts, layer.hidden, layer.n)}
    return {
        name: (torch.randn(shape, generator=random, device=DEVICE) / shape[-1] ** 0.5).to(layer.weight_dtype)
        for name, shape in shapes.items()
    }


def reference(x, w1, w2, gates, ids):
    total = torch.zeros(x.shape, device=x.device)
    for expert in range(len(w1)):
        tokens, places = torch.where(ids == expert)
        gate, up = (x[tokens].float() @ w1[expert].float().T).chunk(2, dim=-1)
        outputs = (torch.nn.functional.silu(gate) * up) @ w2[expert].float().T
        total.index_add_(0, tokens, outputs * gates[tokens, places, None])
    return total
