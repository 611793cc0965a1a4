// y = 2 x, with one fault for each value of MODE, numbered as in faults.c. Mode 0 is right.
#if MODE == 1
#error this config is not supported
#endif

uint ticks(void) {
#ifdef __NV_CL_C_VERSION
  uint now;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(now));
  return now;
#else
  return __builtin_readcyclecounter();
#endif
}

#if MODE == 2
__attribute__((reqd_work_group_size(32, 1, 1)))
#endif
__kernel void twice(__global float *y, __global float *x, int n, __local float *tile) {
  const int i = get_global_id(0), item = get_local_id(0);
  if (MODE == 3) y[(long)n << 32] = 1;
  if (MODE == 5 && x[0] != 0)  // on a GPU it ends by itself, in seconds
    for (int k = 0; k < n * 200000; k++) ((volatile __local float *)tile)[item] += 1;
  tile[item] = x[i];
  if (MODE != 7 || i < n / 2) y[i] = 2 * tile[item] * (MODE == 8 && i == 5 ? 1.001f : 1);
  if (MODE == 9 && i == 0) y[n] = 0;
  if (MODE == 11 && i == 3) x[3] = 7;
  if (MODE == 12) y[i] += ticks() * (2 * i + 1) % 1000003;  // one element alone may be close in two launches
}
