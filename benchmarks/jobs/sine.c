#include <math.h>

const int tag = TAG;  // makes the binaries differ, and not the machine code

void sine(float *y, const float *x, int n) {
  for (int i = 0; i < n; i++) y[i] = sinf(x[i]);
}
