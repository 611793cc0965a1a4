// y = 2 x, with one fault for each value of MODE. Mode 0 is right.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#if MODE == 1
#error this config is not supported
#endif

void missing_function(void);

void twice(float *y, float *x, int n) {
  static int launches;
  launches++;
  if (MODE == 2) missing_function();
  if (MODE == 3) *(volatile int *)0 = 1;
  if (MODE == 4) fputs("giving up\n", stderr), abort();
  if (MODE == 5) for (;;) sleep(1);
#if MODE == 6
  volatile char huge[1 << 30];
  huge[n] = 1;
#endif
  for (int i = 0; i < (MODE == 7 ? n / 2 : n); i++) y[i] = MODE == 13 ? y[i] + 2 * x[i] : 2 * x[i];
  if (MODE == 8) y[5] *= 1.001f;
  if (MODE == 9) y[n] = 2 * x[n];
  if (MODE == 10) y[-1] = 0;
  if (MODE == 11) x[3] = 7;
  if (MODE == 12) y[0] += launches % 2;
  if (MODE == 14) y[0] += 0 * x[n];
  if (MODE == 15) puts("{\"chatter\": 1}"), fflush(stdout);
  if (MODE == 16) exit(0);
  if (MODE == 17) raise(SIGILL);
}
