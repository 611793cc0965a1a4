// %RANGE% TUNE_ITEMS ipt 1:2:1
#define TWO_SUBBENCHES
#include "nvbench.h"

static double seconds(const char *bench, const char *type, int exponent) {
  double base = IS(bench, "extra") && exponent == 28 ? 5.0 : 1e-6 * exponent;
#if TUNE_BASE
  return base;
#else
  return TUNE_ITEMS == 1 ? base / 2 : base * 20;
#endif
}
