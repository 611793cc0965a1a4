// y = 2 x, in MICROS microseconds. TAG makes the binary differ. EXTRA is more code, which may change `micros`.
// It waits for real, and also states its time for the timer of scripted.py.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#ifndef TAG
#define TAG 0
#endif
const int tag = TAG;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

void twice(float *y, const float *x, int n) {
  const double start = now();
  int micros = MICROS;
  for (int i = 0; i < n; i++) y[i] = 2 * x[i];
#ifdef EXTRA
  EXTRA;
#endif
  char stated[16];
  snprintf(stated, sizeof stated, "%d", micros);
  setenv("SCRIPTED_MICROS", stated, 1);
  while (now() - start < micros) {}
}
