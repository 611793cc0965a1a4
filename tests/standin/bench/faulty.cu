// %RANGE% TUNE_ITEMS ipt 1:7:1
#include "nvbench.h"

#if TUNE_ITEMS == 1
#error "one item is too few"
#elif TUNE_ITEMS == 7
_Static_assert(0, "seven is too many");
#endif

static double seconds(const char *bench, const char *type, int exponent) {
  if (exponent == 20) return CUDA_ERROR;  // even base
#if TUNE_BASE
  return 2e-5;
#else
  if (TUNE_ITEMS == 2) abort();
  while (TUNE_ITEMS == 3) pause();
  if (TUNE_ITEMS == 4) return exponent == 28 ? SKIP : 1e-6;
  return TUNE_ITEMS == 5 ? 1e-5 : 3e-5;
#endif
}
