// C = A B for square row-major matrices whose size every tile divides.
// A block of BX x BY threads computes one tile of C, each thread TM x TN of it, in steps of BK along k.
#ifndef VECTOR  // floats in each load from global memory
#define VECTOR 1
#endif
#ifndef PAD  // added to each row of A's tile, against bank conflicts
#define PAD 4
#endif
#ifndef UNROLL
#define UNROLL BK
#endif
#ifdef BOUNDED  // spill registers, rather than need more than a block has
#define BOUNDS __launch_bounds__(BX * BY)
#else
#define BOUNDS
#endif

constexpr int THREADS = BX * BY, BM = BY * TM, BN = BX * TN, UNROLLED = UNROLL;
constexpr int RUN_M = TM < 4 ? TM : 4, RUN_N = TN < 4 ? TN : 4;  // a thread's elements come in runs of neighbours

struct __align__(4 * VECTOR) Vector { float at[VECTOR]; };

__device__ int row_of(int i) { return i / RUN_M * RUN_M * BY + threadIdx.y * RUN_M + i % RUN_M; }
__device__ int column_of(int j) { return j / RUN_N * RUN_N * BX + threadIdx.x * RUN_N + j % RUN_N; }

extern "C" __global__ void BOUNDS
gemm(float *__restrict__ c, const float *__restrict__ a, const float *__restrict__ b, int n) {
  __shared__ __align__(16) float a_tile[BK][BM + PAD];
  __shared__ __align__(16) float b_tile[BK][BN];
  const int thread = threadIdx.y * BX + threadIdx.x;
  a += blockIdx.y * BM * n;
  b += blockIdx.x * BN;
  float sums[TM][TN] = {};

  for (int start = 0; start < n; start += BK) {
#pragma unroll
    for (int first = 0; first < BM * BK; first += THREADS * VECTOR) {
      const int i = first + thread * VECTOR;
      if (i < BM * BK) {
        const Vector loaded = *(const Vector *)&a[i / BK * n + start + i % BK];
        for (int v = 0; v < VECTOR; v++) a_tile[i % BK + v][i / BK] = loaded.at[v];
      }
    }
#pragma unroll
    for (int first = 0; first < BK * BN; first += THREADS * VECTOR) {
      const int i = first + thread * VECTOR;
      if (i < BK * BN) *(Vector *)&b_tile[i / BN][i % BN] = *(const Vector *)&b[(start + i / BN) * n + i % BN];
    }
    __syncthreads();
#pragma unroll UNROLLED
    for (int k = 0; k < BK; k++) {
      float column[TM], row[TN];
#pragma unroll
      for (int i = 0; i < TM; i++) column[i] = a_tile[k][row_of(i)];
#pragma unroll
      for (int j = 0; j < TN; j++) row[j] = b_tile[k][column_of(j)];
#pragma unroll
      for (int i = 0; i < TM; i++)
#pragma unroll
        for (int j = 0; j < TN; j++) sums[i][j] += column[i] * row[j];
    }
    __syncthreads();
  }

  c += blockIdx.y * BM * n + blockIdx.x * BN;
#pragma unroll
  for (int i = 0; i < TM; i++)
#pragma unroll
    for (int j = 0; j < TN; j++) c[row_of(i) * n + column_of(j)] = sums[i][j];
}
