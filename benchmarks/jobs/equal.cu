#ifndef CYCLES
#define CYCLES 0
#endif
#ifndef TAG
#define TAG 0
#endif

__global__ void smooth(float *y, const float *x, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n && n != -1 - TAG) y[i] = x[i] * (0.5f + x[i] * (0.25f + x[i]));  // TAG makes the binaries differ
}

// Takes CYCLES longer than `smooth`.
__global__ void delayed(float *y, const float *x, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float value = x[i];
  const long long start = clock64() + (value != value);
  while (clock64() - start < CYCLES) {}
  if (i < n) y[i] = value * (0.5f + value * (0.25f + value));
}
