"""Attention, forward and backward: Triton kernels against torch's."""

import torch
import triton
import triton.language as tl

import truetune as tt


@triton.jit
def tile(start, T, ROWS: tl.constexpr, D: tl.constexpr):
    """Return the positions of some rows of this block's head, and the offsets of their elements."""
    rows = tl.program_id(1) * T + start + tl.arange(0, ROWS)
    return rows, rows[:, None] * D + tl.arange(0, D)[None, :]


@triton.jit
def forward(out, log_mass, q, k, v, T, scale, D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr):
    rows, mine = tile(tl.program_id(0) * OWN, T, OWN, D)
    query, total = tl.load(q + mine), tl.zeros((OWN, D), tl.float32)
    top, mass = tl.full((OWN,), -1e30, tl.float32), tl.zeros((OWN,), tl.float32)
    for start in range(0, T, STEP):
        _, theirs = tile(start, T, STEP, D)
        scores = tl.dot(query, tl.trans(tl.load(k + theirs))) * scale
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = tl.dot(shares.to(query.dtype), tl.load(v + theirs), total * decay[:, None])
        top, mass = higher, mass * decay + tl.sum(shares, 1)
    tl.store(out + mine, total / mass[:, None])
    tl.store(log_mass + rows, top + tl.log(mass))


@triton.jit
def backward(
    dq, dk, dv, q, k, v, grad, log_mass, pull, T, scale, D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr
):
    """Each block sums over all queries for its own keys, and then over all keys for its own queries."""
    rows, mine = tile(tl.program_id(0) * OWN, T, OWN, D)
    key, value = tl.load(k + mine), tl.load(v + mine)
    for_key, for_value = tl.zeros((OWN, D), tl.float32), tl.zeros((OWN, D), tl.float32)
    for start in range(0, T, STEP):
        others, theirs = tile(start, T, STEP, D)
        queries, grads = tl.load(q + theirs), tl.load(grad + theirs)
        shares = tl.exp(tl.dot(key, tl.trans(queries)) * scale - tl.load(log_mass + others)[None, :])
        for_value = tl.dot(shares.to(key.dtype), grads, for_value)
        slopes = shares * (tl.dot(value, tl.trans(grads)) - tl.load(pull + others)[None, :])
        for_key = tl.dot(slopes.to(key.dtype), queries, for_key)
    tl.store(dk + mine, for_key * scale)
    tl.store(dv + mine, for_value)
    query, own_grad, for_query = tl.load(q + mine), tl.load(grad + mine), tl.zeros((OWN, D), tl.float32)
    for start in range(0, T, STEP):
        _, places = tile(start, T, STEP, D)
        keys = tl.load(k + places)
        weights = tl.exp(tl.dot(query, tl.trans(keys)) * scale - tl.load(log_mass + rows)[:, None])
        moves = weights * (tl.dot(own_grad, tl.trans(tl.load(v + places))) - tl.load(pull + rows)[:, None])
        for_query = tl.dot(moves.to(key.dtype), keys, for_query)
    tl.store(dq + mine, for_query * scale)


def with_triton(q, k, v, grad, OWN, STEP, WARPS):
    batch, heads, length, width = q.shape
    out, dq, dk, dv = (torch.empty_like(grad) for _ in range(4))
    log_mass = grad.new_empty(q.shape[:3], dtype=torch.float32)
    grid, sizes = (length // OWN, batch * heads), (length, width**-0.5, width, OWN, STEP)
    forward[grid](out, log_mass, q, k, v, *sizes, num_warps=WARPS)
    pull = (out.float() * grad).sum(-1)
    backward[grid](dq, dk, dv, q, k, v, grad, log_mass, pull, *sizes, num_warps=WARPS)
    return {"out": out, "dq": dq, "dk": dk, "dv": dv}


def with_torch(q, k, v, grad):
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), grad)
    return {"out": out, "dq": dq, "dk": dk, "dv": dv}


def arguments(length, seed):
    random = torch.Generator().manual_seed(seed)
    q, k, v, grad = (torch.randn(2, 8, length, 64, generator=random).half().cuda() for _ in range(4))
    return {"q": q.requires_grad_(), "k": k.requires_grad_(), "v": v.requires_grad_(), "grad": grad}


job = tt.Job(
    tt.Function({"torch": with_torch, "triton": with_triton}),
    tt.Space({"OWN": [64, 128], "STEP": [32, 64], "WARPS": [4, 8]}),
    workloads={"length": [1024]},
    arguments=arguments,
    name="attention",
)
