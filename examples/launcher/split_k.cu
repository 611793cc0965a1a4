// A whole program: C = A B for a long K, which is split among blocks. A second kernel adds their partial products.
#include <cstdio>
#include <cstdlib>
#include <vector>

// Each thread computes TM by 4 elements of a BM by BN tile.
template <int BM, int BN, int BK, int TM>
__global__ void __launch_bounds__(BM / TM * BN / 4) multiply(float *partial, const float *a, const float *b, int m, int n, int k) {
  constexpr int threads = BM / TM * BN / 4;
  __shared__ float as[BK][BM + 1], bs[BK][BN];
  const int top = blockIdx.y * BM, left = blockIdx.x * BN, share = (k + gridDim.z - 1) / gridDim.z;
  const int row = threadIdx.x / (BN / 4) * TM, column = threadIdx.x % (BN / 4) * 4;
  const int end = min(k, int(blockIdx.z + 1) * share);
  float sums[TM][4] = {};
  for (int start = blockIdx.z * share; start < end; start += BK) {
    for (int i = threadIdx.x; i < BM * BK; i += threads)
      as[i % BK][i / BK] = top + i / BK < m && start + i % BK < end ? a[(top + i / BK) * k + start + i % BK] : 0;
    for (int i = threadIdx.x; i < BK * BN; i += threads)
      bs[i / BN][i % BN] = start + i / BN < end && left + i % BN < n ? b[(start + i / BN) * n + left + i % BN] : 0;
    __syncthreads();
    for (int step = 0; step < BK; step++)
      for (int i = 0; i < TM; i++)
        for (int j = 0; j < 4; j++) sums[i][j] += as[step][row + i] * bs[step][column + j];
    __syncthreads();
  }
  for (int i = 0; i < TM; i++)
    for (int j = 0; j < 4; j++)
      if (top + row + i < m && left + column + j < n)
        partial[(blockIdx.z * m + top + row + i) * n + left + column + j] = sums[i][j];
}

__global__ void add(float *c, const float *partial, int size, int splits) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= size) return;
  float sum = 0;
  for (int split = 0; split < splits; split++) sum += partial[split * size + i];
  c[i] = sum;
}

template <int BM, int BN, int BK, int TM>
void gemm(float *c, const float *a, const float *b, float *partial, int m, int n, int k, int splits, cudaStream_t stream) {
  const dim3 grid((n + BN - 1) / BN, (m + BM - 1) / BM, splits);
  multiply<BM, BN, BK, TM><<<grid, BM / TM * BN / 4, 0, stream>>>(partial, a, b, m, n, k);
  add<<<(m * n + 255) / 256, 256, 0, stream>>>(c, partial, m * n, splits);
}

// Times and checks one config: nvcc -DTILE=64\\,64\\,16\\,4 split_k.cu && ./a.out SPLITS
#ifndef TILE
#define TILE 64, 64, 16, 4
#endif

int main(int count, char **words) {
  const int m = 256, n = 256, k = 8192, splits = count > 1 ? atoi(words[1]) : 8, repeats = 100;
  std::vector<float> ones(m * k, 1), result(m * n);
  float *a, *c, *partial, milliseconds;
  cudaMalloc(&a, 4 * m * k), cudaMalloc(&c, 4 * m * n), cudaMalloc(&partial, 4 * m * n * splits);
  cudaMemcpy(a, ones.data(), 4 * m * k, cudaMemcpyHostToDevice);
  cudaEvent_t start, end;
  cudaEventCreate(&start), cudaEventCreate(&end);
  for (int i = -1; i < repeats; i++) {
    if (i == 0) cudaEventRecord(start);
    gemm<TILE>(c, a, a, partial, m, n, k, splits, 0);
  }
  cudaEventRecord(end);
  cudaMemcpy(result.data(), c, 4 * m * n, cudaMemcpyDeviceToHost);
  cudaEventElapsedTime(&milliseconds, start, end);
  printf("%g us\n", 1000 * milliseconds / repeats);
  return result != std::vector<float>(m * n, k);
}
