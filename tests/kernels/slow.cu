// y = 2 x, after a wait that takes about a second with SLOW, in the way that KIND chooses. TAG makes the binary differ.
__device__ int never_set;

__global__ void twice(float *y, const float *x, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const long long start = clock64();
#if KIND == 0  // a long loop with a barrier
  __shared__ volatile int turns;
  for (int turn = 0; turn < (SLOW ? 2000000 : 20); turn++) {
    if (threadIdx.x == 0) turns = turn, __nanosleep(500);
    __syncthreads();
  }
#elif KIND == 1  // very many short blocks
  if (SLOW) __nanosleep(1000000), __nanosleep(1000000), __nanosleep(1000000), __nanosleep(1000000);
#elif KIND == 2  // a bounded spin on a flag
  while (SLOW && !*(volatile int *)&never_set && clock64() - start < 2000000000) {}
#else  // a counted barrier, which exited threads would leave hanging
  while (__syncthreads_or(SLOW && clock64() - start < 2000000000)) asm volatile("bar.sync 1, 256;");
#endif
  if (i < n) y[i] = 2 * x[i];
  if (n == -1 - TAG) y[0] = 0;
}
