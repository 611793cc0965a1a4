"""A softmax in Pallas, against JAX's own. Without a GPU, Pallas interprets it."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pallas_triton

import truetune as tt


def kernel(x, y):
    shares = jnp.exp(x[...] - x[...].max(1, keepdims=True))
    y[...] = shares / shares.sum(1, keepdims=True)


@functools.partial(jax.jit, static_argnames=["ROWS", "WARPS"])
def softmax(x, ROWS, WARPS):
    block = pl.BlockSpec((ROWS, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x) // ROWS,),
        in_specs=[block],
        out_specs=block,
        compiler_params=pallas_triton.CompilerParams(num_warps=WARPS),
        interpret=jax.default_backend() == "cpu",
    )(x)


job = tt.Job(
    tt.Function({"jax": jax.jit(lambda x: jax.nn.softmax(x)), "pallas": softmax}),
    tt.Space({"ROWS": [1, 4], "WARPS": [4, 8]}),
    workloads={"rows": [4096 if jax.default_backend() == "gpu" else 16]},
    arguments=lambda rows, seed: {"x": jax.random.normal(jax.random.key(seed), (rows, 1024))},
    name="softmax",
)
