// C = A B for square row-major matrices: tiles of ROWS x COLUMNS in registers, and DEPTH steps along k at a time.
void matmul(float *restrict c, const float *restrict a, const float *restrict b, int n) {
  for (int start = 0; start < n; start += DEPTH)
    for (int left = 0; left < n; left += COLUMNS)
      for (int top = 0; top < n; top += ROWS) {
        float sums[ROWS][COLUMNS];
        for (int i = 0; i < ROWS; i++)
          for (int j = 0; j < COLUMNS; j++) sums[i][j] = start ? c[(top + i) * n + left + j] : 0;
        for (int k = start; k < start + DEPTH; k++)
          for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < COLUMNS; j++) sums[i][j] += a[(top + i) * n + k] * b[k * n + left + j];
        for (int i = 0; i < ROWS; i++)
          for (int j = 0; j < COLUMNS; j++) c[(top + i) * n + left + j] = sums[i][j];
      }
}
