// C = A B for square row-major matrices whose size every tile divides.
// A work-group of BX x BY items computes one tile of C, each item TM x TN of it, in steps of BK along k.
#define ITEMS (BX * BY)
#define BM (BY * TM)
#define BN (BX * TN)

__kernel void gemm(__global float *restrict c, __global const float *restrict a, __global const float *restrict b,
                   int n, __local float *a_tile, __local float *b_tile) {
  const int x = get_local_id(0), y = get_local_id(1), item = y * BX + x;
  a += get_group_id(1) * BM * n;
  b += get_group_id(0) * BN;
  float sums[TM][TN] = {{0}};

  for (int start = 0; start < n; start += BK) {
    for (int i = item; i < BM * BK; i += ITEMS) a_tile[i] = a[i / BK * n + start + i % BK];
    for (int i = item; i < BK * BN; i += ITEMS) b_tile[i] = b[(start + i / BN) * n + i % BN];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int k = 0; k < BK; k++)
      for (int i = 0; i < TM; i++)
        for (int j = 0; j < TN; j++) sums[i][j] += a_tile[(i * BY + y) * BK + k] * b_tile[k * BN + j * BX + x];
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  c += get_group_id(1) * BM * n + get_group_id(0) * BN;
  for (int i = 0; i < TM; i++)
    for (int j = 0; j < TN; j++) c[(i * BY + y) * n + j * BX + x] = sums[i][j];
}
