// Its grid leaves out the last tiles when TILE does not divide n, which makes those configs fast and wrong.
__global__ void transpose(float *y, const float *x, int n) {
  __shared__ float tile[TILE][TILE + PAD];
  const int row = blockIdx.y * TILE, column = blockIdx.x * TILE;
  for (int i = 0; i < TILE; i += ROWS)
    tile[threadIdx.y + i][threadIdx.x] = x[(row + threadIdx.y + i) * n + column + threadIdx.x];
  __syncthreads();
  for (int i = 0; i < TILE; i += ROWS)
    y[(column + threadIdx.y + i) * n + row + threadIdx.x] = tile[threadIdx.x][threadIdx.y + i];
}
