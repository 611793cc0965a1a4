"""Row sums by a CuPy kernel, against CuPy's own."""

import cupy as cp

import truetune as tt

SOURCE = """
extern "C" __global__ void row_sums(float *sums, const float *x, int width) {
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += THREADS) sum += x[(size_t)blockIdx.x * width + i];
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) atomicAdd(sums + blockIdx.x, sum);
}
"""


def row_sums(x, THREADS):
    kernel, sums = cp.RawKernel(SOURCE, "row_sums", (f"-DTHREADS={THREADS}",)), cp.zeros(len(x), cp.float32)
    kernel((len(x),), (THREADS,), (sums, x, cp.int32(x.shape[1])))
    return sums


job = tt.Job(
    tt.Function({"cupy": lambda x: x.sum(1), "kernel": row_sums}),
    tt.Space({"THREADS": [32, 128, 256, 1024]}),
    arguments=lambda seed: {"x": cp.random.default_rng(seed).standard_normal((4096, 2048), cp.float32)},
    name="row_sums",
)
