// Ways to double an array from the host, right and wrong.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>

enum { PLAIN, SIDE_STREAM, IGNORES, CLEARS, EXITS, DRIVER, RETURNS, THROWS, FAULTS, HALF, QUITS,
       KEEPS_POINTER, KEEPS_ANSWER };

__global__ void scale(float *y, const float *x, int n, long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = 2 * x[i];
}

cudaError_t twice(int way, float *y, const float *x, int n, int cycles, cudaStream_t stream, int block = 256) {
  static const float *first = x;
  static float *answer;
  static cudaStream_t side;
  const int grid = (n + block - 1) / block;
  if (way == SIDE_STREAM && !side) cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
  if (way == THROWS) throw std::runtime_error("no such way");
  if (way == QUITS) exit(3);
  if (way == KEEPS_ANSWER) {
    if (!answer) cudaMalloc(&answer, 4 * n), scale<<<grid, block>>>(answer, x, n, 0);
    return cudaMemcpyAsync(y, answer, 4 * n, cudaMemcpyDeviceToDevice, stream);
  }

  scale<<<grid, block, 0, way == SIDE_STREAM ? side : stream>>>(
      way == FAULTS ? nullptr : y, way == KEEPS_POINTER ? first : x, way == HALF ? n / 2 : n, cycles);

  if (way == IGNORES || way == CLEARS || way == EXITS) scale<<<1, 4096>>>(y, x, 0, 0);
  if (way == CLEARS) cudaGetLastError();
  if (way == EXITS && cudaGetLastError()) exit(1);
  if (way == DRIVER) cuLaunchKernel(nullptr, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr);
  return way == RETURNS ? cudaErrorNotSupported : cudaSuccess;
}

void only_main_needs_this();
int main() { only_main_needs_this(); }
