// y = 2 x in tiles. It waits as long as a launch might take: less with large tiles on a large n, and the reverse.
// With SLOPPY it waits less, but skips what is left over after the last whole tile. It crashes where n is DIES.
// It also states its time for the timer of scripted.py.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#ifndef SLOPPY
#define SLOPPY 0
#endif
#ifndef DIES
#define DIES 0
#endif

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

void twice(float *y, const float *x, int n) {
  const double start = now(), micros = (SLOPPY ? 3.0 : 6.0) * (TILE + (double)n / TILE);
  if (n == DIES) *(volatile int *)0 = 1;
  for (int i = 0; i < (SLOPPY ? n / TILE * TILE : n); i++) y[i] = 2 * x[i];
  char stated[32];
  snprintf(stated, sizeof stated, "%f", micros);
  setenv("SCRIPTED_MICROS", stated, 1);
  while (now() - start < micros) {}
}
