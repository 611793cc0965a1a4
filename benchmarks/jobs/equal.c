const int tag = TAG;  // makes the binaries differ

void smooth(float *restrict y, const float *restrict x, int n) {
  for (int i = 0; i < n; i++) y[i] = x[i] * (0.5f + x[i] * (0.25f + x[i]));
}
