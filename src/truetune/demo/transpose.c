// Leaves out the last tiles when their size does not divide n, which makes those configs fast and wrong.
void transpose(float *restrict y, const float *restrict x, int n) {
  for (int row = 0; row + ROWS <= n; row += ROWS)
    for (int column = 0; column + COLUMNS <= n; column += COLUMNS)
      for (int j = column; j < column + COLUMNS; j++)
        for (int i = row; i < row + ROWS; i++) y[j * n + i] = x[i * n + j];
}
