// Waits TUNE_TIMES times as long as base, except that 4 does not build and 5 stops with a CUDA error.
// %RANGE% TUNE_TIMES times 2:5:1
#include <nvbench/nvbench.cuh>

#if TUNE_BASE
#define TUNE_TIMES 1
using types = nvbench::type_list<nvbench::int8_t, nvbench::int32_t>;
#else
using types = nvbench::type_list<TUNE_T>;
#endif

static_assert(TUNE_TIMES != 4, "four is not allowed");

__device__ long long now() {
  long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

__global__ void spin(long long nanoseconds) {
  if (TUNE_TIMES == 5) __trap();
  for (const long long end = now() + nanoseconds; now() < end;) {
  }
}

template <typename T>
void waiting(nvbench::state &state, nvbench::type_list<T>) {
  const long long nanoseconds = TUNE_TIMES * state.get_int64("Nanoseconds{io}");
  state.exec([=](nvbench::launch &launch) { spin<<<1, 1, 0, launch.get_stream()>>>(nanoseconds); });
}

NVBENCH_BENCH_TYPES(waiting, NVBENCH_TYPE_AXES(types))
    .set_type_axes_names({"T{ct}"})
    .add_int64_power_of_two_axis("Nanoseconds{io}", {17, 18});
