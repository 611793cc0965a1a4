// Times one call, and empties the caches, with no interpreter in between.
#include <stddef.h>
#include <time.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#ifndef CLOCK_MONOTONIC_RAW
#define CLOCK_MONOTONIC_RAW CLOCK_MONOTONIC
#endif

static void nothing(void **arguments) { (void)arguments; }

double truetune_time(void (*entry)(void **), void **arguments) {
  struct timespec start, end;
  if (!entry) entry = nothing;
  clock_gettime(CLOCK_MONOTONIC_RAW, &start);  // brings the clock's own code and data into cache
  clock_gettime(CLOCK_MONOTONIC_RAW, &start);
  entry(arguments);
  clock_gettime(CLOCK_MONOTONIC_RAW, &end);
  return ((end.tv_sec - start.tv_sec) * 1000000000LL + (end.tv_nsec - start.tv_nsec)) / 1e9;
}

void truetune_flush(const char *data, size_t size) {
#if defined(__x86_64__)
  static int pipelined = -1;
  unsigned a, b, c, d;
  if (pipelined < 0) pipelined = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b >> 23 & 1);
  for (size_t i = 0; i < size; i += 64) {
    if (pipelined) __asm__ volatile("clflushopt %0" ::"m"(data[i]));
    else __asm__ volatile("clflush %0" ::"m"(data[i]));
  }
  __asm__ volatile("mfence" ::: "memory");
#elif defined(__aarch64__)
  for (size_t i = 0; i < size; i += 64) __asm__ volatile("dc civac, %0" ::"r"(data + i) : "memory");
  __asm__ volatile("dsb sy" ::: "memory");
#else
  (void)data, (void)size;
#endif
}
