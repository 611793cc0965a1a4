// The kernels that time and check all others.
typedef unsigned long long u64;

__device__ u64 now() {
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

// Holds the stream until the host raises flags[0] to the ticket. Sets flags[1] if it gave up waiting.
extern "C" __global__ void gate(volatile u64 *flags, u64 ticket, u64 patience) {
  const u64 start = now();
  while (flags[0] < ticket && !flags[1])
    if (now() - start > patience) flags[1] = 1;
}

extern "C" __global__ void spin(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
}

// Adds up the time for which the device was taken away from this kernel.
extern "C" __global__ void watch(volatile u64 *lost, u64 duration) {
  u64 start = now(), last = start, total = 0;
  while (last - start < duration) {
    const u64 time = now();
    if (time - last > 200000) total += time - last;
    last = time;
  }
  *lost = total;
}

// These mirror Probe, Test and Tally in model/memory.py.
enum Test { CHANGED, KEPT, BEYOND, SQUARES };
struct Operand { const void *data; u64 repeated; };
struct Tally { u64 count, last_minus_first; double value; };
struct Probe {
  Operand region, other, same[2];
  u64 elements;
  double rtol, atol;
  Tally *tally;
  int test, has_same, size, kind, fraction;
};

__device__ u64 load(const Operand &operand, u64 i, int size) {
  if (!operand.data) return operand.repeated;
  if (size == 4) return ((const unsigned *)operand.data)[i];
  if (size == 2) return ((const unsigned short *)operand.data)[i];
  if (size == 1) return ((const unsigned char *)operand.data)[i];
  return ((const u64 *)operand.data)[i];
}

__device__ float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ double decode(u64 bits, const Probe &p) {
  if (p.kind == 'i') return (double)((long long)(bits << (64 - 8 * p.size)) >> (64 - 8 * p.size));
  if (p.kind != 'f') return (double)bits;
  if (p.fraction == 23) return __uint_as_float(bits);
  if (p.fraction == 10) return from_half(bits);
  if (p.fraction == 7) return __uint_as_float(bits << 16);
  if (p.fraction == 2) return from_half(bits << 8);
  if (p.fraction == 3) return 256 * from_half((bits & 0x7F) == 0x7F ? 0x7FFF : (bits & 0x80) << 8 | (bits & 0x7F) << 7);
  return __longlong_as_double(bits);
}

// The error as a share of the tolerance. NaN matches only NaN, and infinity only itself.
__device__ double error_share(u64 got_bits, u64 want_bits, const Probe &p) {
  const double infinity = __longlong_as_double(0x7FF0000000000000);
  if (p.kind != 'f' && p.rtol == 0 && p.atol == 0) return infinity;
  const double got = decode(got_bits, p), want = decode(want_bits, p);
  if (got == want || (got != got && want != want)) return 0;
  const double share = fabs(got - want) / (p.rtol * fabs(want) + p.atol);
  return share == share ? share : infinity;
}

// Row y of the grid serves probe y.
struct Probes { Probe each[24]; };
extern "C" __global__ void scan(const __grid_constant__ Probes probes) {
  const Probe &p = probes.each[blockIdx.y];
  u64 count = 0, first = ~0ull;
  double value = 0;
#pragma unroll 1
  for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < p.elements; i += (u64)gridDim.x * blockDim.x) {
    const u64 bits = load(p.region, i, p.size), other = load(p.other, i, p.size);
    const bool same = p.has_same && load(p.same[0], i, p.size) == load(p.same[1], i, p.size);
    bool hit = false;
    if (p.test == CHANGED) {
      hit = bits != other;
    } else if (p.test == KEPT) {
      hit = bits == other && same;
    } else if (p.test == SQUARES && !same) {
      const double x = decode(bits, p);
      hit = isfinite(x);
      if (hit) value += x * x;
    } else if (p.test == BEYOND && !same && bits != other) {
      const double share = error_share(bits, other, p);
      hit = share > 1;
      value = fmax(value, share);
    }
    if (hit && !count++) first = i;
  }
  if (!__any_sync(~0u, count || value)) return;
  for (int step = 16; step; step /= 2) {
    const double theirs = __shfl_down_sync(~0u, value, step);
    value = p.test == SQUARES ? value + theirs : fmax(value, theirs);
    count += __shfl_down_sync(~0u, count, step);
    first = min(first, __shfl_down_sync(~0u, first, step));
  }
  if (threadIdx.x % 32) return;
  if (count) {
    atomicAdd(&p.tally->count, count);
    atomicMax(&p.tally->last_minus_first, ~first);
  }
  if (p.test == SQUARES) atomicAdd(&p.tally->value, value);
  else atomicMax((u64 *)&p.tally->value, (u64)__double_as_longlong(value));
}
