// Times one call, and empties the caches, with no interpreter in between.
#include <signal.h>
#include <stddef.h>
#include <string.h>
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

#ifdef __linux__
// Keeps the thread busy, so that every kind of clock moves on by more than its coarsest step.
static void spin(int number) {
  struct timespec start, now;
  (void)number;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
  do clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  while ((now.tv_sec - start.tv_sec) * 1000000000LL + (now.tv_nsec - start.tv_nsec) < 25000000);
}
#endif

// As truetune_time, but the call is held up once, so many seconds after it starts.
double truetune_time_held_up(void (*entry)(void **), void **arguments, double after) {
#ifdef __linux__
  struct sigaction action, before;
  struct sigevent event;
  struct itimerspec when;
  timer_t timer;
  memset(&action, 0, sizeof action), memset(&event, 0, sizeof event), memset(&when, 0, sizeof when);
  action.sa_handler = spin, action.sa_flags = SA_RESTART;
  event.sigev_notify = SIGEV_SIGNAL, event.sigev_signo = SIGURG;
  when.it_value.tv_sec = (time_t)after, when.it_value.tv_nsec = (long)((after - (time_t)after) * 1e9);
  if (!timer_create(CLOCK_MONOTONIC, &event, &timer)) {
    double seconds;
    sigaction(SIGURG, &action, &before);
    timer_settime(timer, 0, &when, NULL);
    seconds = truetune_time(entry, arguments);
    timer_delete(timer);
    sigaction(SIGURG, &before, NULL);
    return seconds;
  }
#endif
  (void)after;
  return truetune_time(entry, arguments);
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
