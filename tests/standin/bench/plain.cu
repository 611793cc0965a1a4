// %//RANGE//% TUNE_ITEMS ipt 1:2:1
#include "nvbench.h"

static double seconds(const char *bench, const char *type, int exponent) { return 1e-5; }
