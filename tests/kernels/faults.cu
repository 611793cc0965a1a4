// y = 2 x, with one fault for each value of MODE. Mode 0 is right.
#include <assert.h>
#include <stdio.h>

#if MODE == 1
#error this config is not supported
#endif

__device__ int launches;

__global__ void
#if MODE == 2
__launch_bounds__(32)
#endif
twice(float *y, float *x, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (MODE == 3) *(volatile int *)16 = 1;
  assert(MODE != 4 || i);
  if (MODE == 5) for (const long long start = clock64(); clock64() - start < 6000000000;) {}  // a few seconds
  if (i < (MODE == 7 ? n / 2 : n)) y[i] = MODE == 13 ? y[i] + 2 * x[i] : 2 * x[i];
  if (MODE == 8 && i == 5) y[5] *= 1.001f;
  if (MODE == 11 && i == 3) x[3] = 7;
  if (i) return;
  if (MODE == 9) y[n] = 2 * x[n];
  if (MODE == 10) y[-1] = 0;
  if (MODE == 12) y[0] += ++launches % 2;
  if (MODE == 14) y[0] += 0 * x[n];
  if (MODE == 15) printf("{\"chatter\": 1}\n");
  if (MODE == 16) __trap();
  if (MODE == 17) *(volatile float *)((char *)y + n / 1024) = 0;
}
