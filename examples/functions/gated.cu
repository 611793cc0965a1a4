// y = x * sigmoid(gate). The operator takes addresses, which spares each build most of torch's headers.
#include <torch/library.h>

__global__ void gate_all(float *y, const float *x, const float *gate, int64_t n) {
  for (int item = 0; item < ITEMS; item++) {
    const int64_t i = (int64_t(blockIdx.x) * ITEMS + item) * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] / (1 + expf(-gate[i]));
  }
}

void gated(int64_t y, int64_t x, int64_t gate, int64_t n, int64_t stream) {
  const int threads = 256, blocks = (n + threads * ITEMS - 1) / (threads * ITEMS);
  gate_all<<<blocks, threads, 0, cudaStream_t(stream)>>>((float *)y, (float *)x, (float *)gate, n);
}

#define REGISTER(name) TORCH_LIBRARY(name, library) { library.def("gated", gated); }
REGISTER(NAME)
