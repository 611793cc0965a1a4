// Iterates a map on each element. With REDUNDANT, each thread also works through 399 results that it discards.
extern "C" __global__ void iterate(float *y, const float *x, int n) {
  const int first = blockIdx.x * THREADS * ITEMS + threadIdx.x;
  for (int repeat = REDUNDANT ? 399 : 0; repeat >= 0; repeat--) {
    float values[ITEMS];
    for (int i = 0; i < ITEMS; i++) values[i] = x[(first + i * THREADS + repeat) % n];
#pragma unroll 1
    for (int step = 0; step < 4096; step += STEPS)
#pragma unroll
      for (int s = 0; s < STEPS; s++)
#pragma unroll
        for (int i = 0; i < ITEMS; i++) values[i] = fmaf(values[i], 0.9999f, 0.0001f);
    for (int i = 0; i < ITEMS; i++) ((volatile float *)y)[first + i * THREADS] = values[i];
  }
}
