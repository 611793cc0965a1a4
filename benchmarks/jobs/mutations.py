"""Seeded edits of the examples and of the Triton kernels, as jobs in which the parameter MUTANT chooses one."""

import ast
import re
import runpy
from pathlib import Path
from random import Random

import numpy as np
from harness.commands import EXAMPLES, JOBS

import truetune as tt

NARROW = """#ifdef __CUDACC__
__device__
#endif
static inline float narrow(float x) { union { float f; unsigned u; } v = {x}; v.u &= ~0x1FFFu; return v.f; }
"""
C_EDITS = {
    "index": [
        (r"(?<=[\w)])\](?![ =;]*[=\[{])", " + 1]"),
        (r"(?<=[\w)])\](?![ =;]*[=\[{])", " - 1]"),
        (r"(?<=int [a-z] = )0;", "1;"),
        (r"(?<=\w)\] =(?! \{)", " + 1] ="),
    ],
    "sign": [
        (r"(?<=\]) \+= ", " -= "),
        (r"(?<=\]) \* ", " * -"),
        (r" \+ (?=[a-z]\])", " - "),
        (r"mine \+=", "mine -="),
    ],
    "constant": [(r"(?<== )0(?=;)", "1"), (r"(?<=\]) \* ", " * 1.001f * "), (r"= 16;", "= 8;"), (r": 0;", ": 1;")],
    "tail": [(r"(?<=[a-z]) < (\w+)", r" < \1 - 1")],
    "barrier": [(r"__syncthreads\(\);", "")],
    "type": [
        (r"(?<=\] \+= )([^;]*);", r"narrow(\1);"),
        (r"(?<=\] = )(\w+[\[.][^;?]*);", r"narrow(\1);"),
        (r"long long (mine|of_warp)", r"\1"),
    ],
}
TRITON_EDITS = {
    "index": [
        (r"(?<=tl\.load\()(\w+)", r"\1 + 1"),
        (r"tl\.arange\(0, (\w+)\)", r"(tl.arange(0, \1) + 1) % \1"),
        (r"% 8", "% 7"),
        (r"(?<=tl\.store\()(\w+)", r"\1 + 1"),
        (r"(?<=tl\.load\()(\w+)", r"\1 - 1"),
        (r"range\(0, (\w+), (\w+)\)", r"range(\2, \1, \2)"),
    ],
    "sign": [
        (r"(?<=[\w)]) - ", " + "),
        (r"= tl\.load", "= -tl.load"),
        (r"(?<=[s]) \+= ", " -= "),
        (r"tl\.(dot|sigmoid)\(", r"tl.\1(-"),
    ],
    "constant": [
        (r"(tl\.load\([^()]*\))", r"(\1 * 1.03).to(\1.dtype)"),
        (r"1\.44\d*", "1.4"),
        (r"- 8", "- 7"),
        (r"tl\.zeros\((\([^)]*\)),", r"tl.full(\1, 1,"),
    ],
    "tail": [(r"range\(0, (\w+), (\w+)\)", r"range(0, \1 - \2, \2)"), (r"< (\w+)", r"< \1 - 1")],
    "type": [
        (r"(tl\.load\([^()]*\))", r"\1.to(tl.float8e5).to(tl.float16)"),
        (r"(\w+)\.to\(tl\.float16\)", r"\1.to(tl.float8e5).to(tl.float16)"),
    ],
}


def edited(source, edits, count=50):
    """Return the source, then up to `count` mutants of it. The kinds take turns, so that rare ones are among them."""
    random, kinds = Random(0), []
    for patterns in edits.values():
        found = [
            source[: each.start()] + each.expand(new) + source[each.end() :]
            for pattern, new in patterns
            for each in re.finditer(pattern, source)
        ]
        kinds.append(random.sample(found, len(found)))
    return [source, *[kind[turn] for turn in range(count) for kind in kinds if turn < len(kind)][:count]]


def widened(argument):
    value = getattr(argument, "array", argument)
    return value.astype(float) if isinstance(value, np.ndarray) and value.dtype.kind == "f" else value


def example(folder, name, config, size, oracle):
    job = runpy.run_path(EXAMPLES / name / "job.py")["job"]
    kernel, (axis,) = job.kernel, job.workloads[0].values
    sources = edited(re.sub(r"//.*", "", kernel.path.read_text()), C_EDITS)
    kernel.path = folder / kernel.path.name
    kernel.path.write_text(NARROW + "".join(f"#if MUTANT == {i}\n{each}#endif\n" for i, each in enumerate(sources)))
    return kernel, config, len(sources), job.arguments(**{axis: size}), {axis: [size]}, oracle


def triton_kernel(folder, name, config, grid, arguments, oracle):
    text = (JOBS / "triton_cases.py").read_text()
    (function,) = [each for each in ast.parse(text).body if getattr(each, "name", "") == name]
    sources = edited(ast.get_source_segment(text, function), TRITON_EDITS, 30)
    names = ", ".join(each.arg for each in function.args.args)
    lines = ["import triton\nimport triton.language as tl\n"]
    lines += ["@triton.jit\n" + each.replace(f"def {name}(", f"def mutant_{i}(") for i, each in enumerate(sources)]
    lines += [f"@triton.jit\ndef {name}({ast.unparse(function.args)}, MUTANT: tl.constexpr):"]
    lines += [f"    if MUTANT == {i}:\n        mutant_{i}({names})" for i in range(len(sources))]
    (path := folder / f"{name}.py").write_text("\n".join(lines) + "\n")
    return tt.TritonKernel(path, name, grid=grid), config, len(sources), arguments, None, oracle


def halves(**shapes):
    random = np.random.default_rng(0)
    arrays = {name: random.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}
    return arrays | {(first := next(iter(arrays))): tt.Out(arrays[first])}


def matmul(folder, m, n, k, rows):
    arguments = halves(c=(m, n), a=(m, k), b=(k, n)) | {"M": m, "N": n, "K": k}
    return triton_kernel(
        folder, "matmul", {"BM": rows, "BN": 64, "BK": 32}, (m // rows, n // 64), arguments, lambda a, b, **_: a @ b
    )


def int4_gemm(folder, m=16, n=512, k=1024):
    def oracle(a, packed, scales, **_):
        nibbles = packed.repeat(8, 0) >> (np.arange(k) % 8 * 4)[:, None] & 15
        return a @ ((nibbles - 8) * scales.repeat(128, 0))

    packed = np.random.default_rng(0).integers(-(2**31), 2**31, (k // 8, n), np.int32)
    arguments = halves(c=(m, n), a=(m, k), scales=(k // 128, n)) | {"packed": packed, "M": m, "N": n, "K": k}
    return triton_kernel(folder, "int4_gemm", {"BM": 16, "BN": 64, "BK": 64}, (1, n // 64), arguments, oracle)


def layer_norm(x, weight, bias, **_):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight + bias


def attention(q, k, v, **_):
    shares = np.exp(q @ k.transpose(0, 2, 1) / 8)
    return shares / shares.sum(2, keepdims=True) @ v


def convolution(image, weights, size, **_):
    return sum(weights[i, j] * image[i : i + size, j : j + size] for i, j in np.ndindex(9, 9))


KERNELS = {
    "matmul_c": lambda folder: example(
        folder, "matmul_c", {"ROWS": 4, "COLUMNS": 32, "DEPTH": 48}, 192, lambda a, b, **_: a @ b
    ),
    "gemm": lambda folder: example(
        folder, "gemm", {"BX": 16, "BY": 16, "TM": 4, "TN": 4, "BK": 16}, 1024, lambda a, b, **_: a @ b
    ),
    "convolution": lambda folder: example(
        folder, "convolution", {"BX": 32, "BY": 8, "TX": 2, "TY": 2, "STAGED": True}, 1024, convolution
    ),
    "reduction": lambda folder: example(
        folder,
        "reduction",
        {"THREADS": 256, "ITEMS": 4, "BLOCKS": 256},
        2**20,
        lambda values, **_: values.sum(dtype=np.uint64),
    ),
    "matmul": lambda folder: matmul(folder, 256, 256, 2048, 64),
    "thin_matmul": lambda folder: matmul(folder, 16, 512, 2048, 16),
    "int4_gemm": int4_gemm,
    "silu": lambda folder: triton_kernel(
        folder,
        "silu",
        {"BLOCK": 1024},
        64,
        halves(y=2**16, x=2**16) | {"n": 2**16},
        lambda x, **_: x / (1 + np.exp(-x)),
    ),
    "layer_norm": lambda folder: triton_kernel(
        folder,
        "layer_norm",
        {"BLOCK": 1024},
        64,
        halves(y=(64, 4096), x=(64, 4096), weight=4096, bias=4096) | {"N": 4096},
        layer_norm,
    ),
    "attention": lambda folder: triton_kernel(
        folder,
        "attention",
        {"D": 64, "BM": 64, "BN": 64},
        (16, 2),
        halves(**dict.fromkeys(["out", *"qkv"], (2, 1024, 64))) | {"T": 1024},
        attention,
    ),
}


def mutant_job(name, folder):
    """Return a kernel's job, whose default is the right kernel, and its output by the float64 oracle."""
    kernel, config, count, arguments, workloads, oracle = KERNELS[name](Path(folder))
    right = oracle(**{name: widened(each) for name, each in arguments.items()})
    parameters = {name: [value] for name, value in config.items()} | {"MUTANT": range(count)}
    space = tt.Space(parameters, default=config | {"MUTANT": 0})
    return tt.Job(kernel, space, workloads=workloads, arguments=arguments, reference=lambda: right), right
