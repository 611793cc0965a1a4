// %RANGE% TUNE_ITEMS ipt 1:3:1
// %RANGE% TUNE_BIAS bif -1:0:1
#include "nvbench.h"

// ITEMS=2 wins on I8 and ITEMS=3 on I32, with the speedups 0.9, 1.0, 1.1 and 1.2.
static double seconds(const char *bench, const char *type, int exponent) {
  double base = 1e-6 * exponent;
#if TUNE_BASE
  return base;
#else
  int wins = TUNE_BIAS == -1 && TUNE_ITEMS == (IS(type, "I8") ? 2 : 3);
  return base / (wins ? 0.9 + 0.025 * (exponent - 16) : 0.7 + 0.05 * TUNE_ITEMS + 0.01 * TUNE_BIAS);
#endif
}
