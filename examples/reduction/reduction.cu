// Adds n integers into *total. Each thread keeps ITEMS loads in flight.
template <int THREADS, int ITEMS>
__global__ void sum(unsigned long long *total, const unsigned *__restrict__ values, int n) {
  unsigned long long mine = 0;
  for (int start = blockIdx.x * THREADS * ITEMS + threadIdx.x; start < n; start += gridDim.x * THREADS * ITEMS) {
    unsigned loaded[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) loaded[i] = start + i * THREADS < n ? values[start + i * THREADS] : 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) mine += loaded[i];
  }
  for (int step = 16; step; step /= 2) mine += __shfl_down_sync(~0u, mine, step);

  __shared__ unsigned long long of_warp[THREADS / 32];
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = mine;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < THREADS / 32; warp++) mine += of_warp[warp];
    atomicAdd(total, mine);
  }
}
