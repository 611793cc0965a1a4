// A 9 x 9 filter over a padded image. A block of BX x BY threads computes one tile, each thread TX x TY pixels.
constexpr int SIDE = 9, TILE_X = BX * TX, TILE_Y = BY * TY, SPAN = TILE_X + SIDE - 1;

__constant__ float weights[SIDE * SIDE];

__global__ void convolve(float *__restrict__ output, const float *__restrict__ image, int size) {
  const int pitch = size + SIDE - 1, left = blockIdx.x * TILE_X, top = blockIdx.y * TILE_Y;
  image += top * pitch + left;
#if STAGED
  extern __shared__ float tile[];
  for (int y = threadIdx.y; y < TILE_Y + SIDE - 1; y += BY)
    for (int x = threadIdx.x; x < SPAN; x += BX) tile[y * SPAN + x] = image[y * pitch + x];
  __syncthreads();
  const float *source = tile;
  const int stride = SPAN;
#else
  const float *source = image;
  const int stride = pitch;
#endif
  source += threadIdx.y * TY * stride + threadIdx.x;

  float sums[TY][TX] = {};
#pragma unroll
  for (int i = 0; i < SIDE; i++)
#pragma unroll
    for (int j = 0; j < SIDE; j++)
#pragma unroll
      for (int y = 0; y < TY; y++)
#pragma unroll
        for (int x = 0; x < TX; x++) sums[y][x] += weights[i * SIDE + j] * source[(y + i) * stride + x * BX + j];

  for (int y = 0; y < TY; y++)
    for (int x = 0; x < TX; x++) output[(top + threadIdx.y * TY + y) * size + left + threadIdx.x + x * BX] = sums[y][x];
}
