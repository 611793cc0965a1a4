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

// Shows, among a profiler's records, where a sample begins and ends.
extern "C" __global__ void truetune_mark() {}

extern "C" __global__ void spin(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
}

// Does 32 operations a turn in each thread, in chains that do not wait for each other.
template <class T> __device__ void multiply_add(T *sink, int turns) {
  const T factor = 1 - threadIdx.x * (T)1e-7, term = blockIdx.x * (T)1e-7;
  T chains[16];
  for (int i = 0; i < 16; i++) chains[i] = i;
#pragma unroll 8
  for (int turn = 0; turn < turns; turn++)
    for (int i = 0; i < 16; i++) chains[i] = chains[i] * factor + term;
  T sum = 0;
  for (int i = 0; i < 16; i++) sum += chains[i];
  if (sum < 0) *sink = sum;  // never, but the compiler cannot know
}
extern "C" __global__ void multiply_add_float32(float *sink, int turns) { multiply_add(sink, turns); }
extern "C" __global__ void multiply_add_float64(double *sink, int turns) { multiply_add(sink, turns); }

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

// Has L2 treat these lines like any others. Lines loaded with evict_last would outlast a flush.
struct Spans { struct { u64 address, size; } each[16]; };
extern "C" __global__ void demote(const __grid_constant__ Spans spans) {
#if __CUDA_ARCH__ >= 800
  const u64 start = spans.each[blockIdx.y].address, end = start + spans.each[blockIdx.y].size;
  const u64 step = 128ull * gridDim.x * blockDim.x;
  for (u64 line = (start / 128 + blockIdx.x * (u64)blockDim.x + threadIdx.x) * 128; line < end; line += step)
    asm volatile("applypriority.global.L2::evict_normal [%0], 128;" ::"l"(line));
#endif
}

// These mirror the classes of core/memory.py and core/dtypes.py.
enum Test { CHANGED, KEPT, BEYOND, SQUARES };
enum Specials { IEEE, ALL_ONES, NEGATIVE_ZERO, NONE };
struct Type { int size, kind; short exponent, fraction, bias, specials; };
struct Operand { const void *data; u64 repeated; };
struct Tally { u64 count, last_minus_first; double value; };
struct Limit { double rtol, atol; const void *moves; double typical, ceiling, uncapped, highest; };
struct Change { u64 step; double factor, jiggle, pivot, low, high; u64 whole, seed; };
struct Probe {
  Operand region, other, same[2];
  u64 elements;
  Limit limit;
  Tally *tally;
  int test, has_same;
  Type type;
};

#define EACH_ELEMENT(i, count) \
  for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < (count); i += (u64)gridDim.x * blockDim.x)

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

// Any float type of one byte. A type without a fraction has no zero and no subnormal values.
__device__ float from_byte(int bits, const Type &type) {
  const int ones = (1 << (type.exponent + type.fraction)) - 1, one = 1 << type.fraction;
  const int size = bits & ones, exponent = size >> type.fraction, steps = size & (one - 1);
  const float infinity = __uint_as_float(0x7F800000), not_a_number = __uint_as_float(0x7FFFFFFF);
  float value = exponent || !type.fraction ? ldexpf(one + steps, exponent - type.bias - type.fraction)
                                           : ldexpf(steps, 1 - type.bias - type.fraction);
  if (type.specials == IEEE && size > ones - one) value = steps ? not_a_number : infinity;
  if (type.specials == ALL_ONES && size == ones) value = not_a_number;
  if (type.specials == NEGATIVE_ZERO && bits == ones + 1) value = not_a_number;
  return size == bits ? value : -value;
}

__device__ double decode(u64 bits, const Type &p) {
  if (p.kind == 'i') return (double)((long long)(bits << (64 - 8 * p.size)) >> (64 - 8 * p.size));
  if (p.kind != 'f') return (double)bits;
  if (p.fraction == 23) return __uint_as_float(bits);
  if (p.fraction == 10) return from_half(bits);
  if (p.fraction == 7) return __uint_as_float(bits << 16);
  if (p.size == 1) return from_byte(bits, p);
  return __longlong_as_double(bits);
}

// The bits of the nearest value, which must be within the type's range.
__device__ u64 encode(double value, const Type &type) {
  if (type.kind != 'f') return type.kind == 'i' ? (u64)(long long)value : (u64)value;
  if (type.size == 8) return __double_as_longlong(value);
  if (type.size == 4) return __float_as_uint(value);
  const int least = (type.fraction != 0) - type.bias, exponent = value ? max(ilogb(value), least) : least;
  const int steps = rint(ldexp(fabs(value), type.fraction - exponent));
  const u64 size = (exponent + type.bias - 1) * (1 << type.fraction) + steps;
  const bool is_negative = value < 0 && (size || type.specials != NEGATIVE_ZERO);
  return (u64)is_negative << (type.exponent + type.fraction) | size;
}

__device__ bool has_narrow_moves(const Type &type) { return type.kind == 'f' && type.size <= 4; }

// How far an element may lie from its right value, as in verify/limits.py.
__device__ double allowed(double want, u64 i, const Probe &p) {
  const Limit &limit = p.limit;
  double size = fabs(want);
  if (limit.moves) {
    const double move = has_narrow_moves(p.type) ? ((const float *)limit.moves)[i] : ((const double *)limit.moves)[i];
    const double scale = fmax(2 * move, fmin(limit.typical, 64 * move));
    size += fmax(fmin(scale, limit.ceiling), fmin(limit.uncapped * scale, limit.highest));
  }
  return limit.rtol * size + limit.atol;
}

// The error as a share of that. NaN matches only NaN, and infinity only itself.
__device__ double error_share(u64 got_bits, u64 want_bits, u64 i, const Probe &p) {
  const double infinity = __longlong_as_double(0x7FF0000000000000);
  if (p.type.kind != 'f' && p.limit.rtol == 0 && p.limit.atol == 0) return infinity;
  const double got = decode(got_bits, p.type), want = decode(want_bits, p.type);
  if (got == want || (got != got && want != want)) return 0;
  const double share = fabs(got - want) / allowed(want, i, p);
  return share == share ? share : infinity;
}

// Adds to the five numbers of core/memory.py's Sums, which take the place of the tally.
extern "C" __global__ void sum_errors(const __grid_constant__ Probe p) {
  double sums[5] = {};
#pragma unroll 1
  EACH_ELEMENT(i, p.elements) {
    const int size = p.type.size;
    if (p.has_same && load(p.same[0], i, size) == load(p.same[1], i, size)) continue;
    const double got = decode(load(p.region, i, size), p.type), want = decode(load(p.other, i, size), p.type);
    const double limit = allowed(want, i, p), error = (got - want) / limit, value = want / limit;
    if (!isfinite(error) || (got == 0 && want == 0)) continue;
    sums[0] += 1, sums[1] += error, sums[2] += error * error, sums[3] += error * value, sums[4] += value * value;
  }
#pragma unroll
  for (int each = 0; each < 5; each++) {
    for (int step = 16; step; step /= 2) sums[each] += __shfl_down_sync(~0u, sums[each], step);
    if (threadIdx.x % 32 == 0) atomicAdd((double *)p.tally + each, sums[each]);
  }
}

__device__ u64 mixed(u64 number) {
  number *= 0x9E3779B97F4A7C15;
  return (number ^ number >> 32) * 0xD6E8FEB86659FD93;
}

constexpr int CHUNK = 4096;

// A warp takes a chunk at a time. Each thread has the same 32 words of every chunk, so it keeps their multipliers.
extern "C" __global__ void __launch_bounds__(512) digest_chunks(u64 *digests, const unsigned char *source, u64 size) {
  const int lane = threadIdx.x % 32;
  u64 multipliers[8][4];
#pragma unroll
  for (int i = 0; i < 32; i++) multipliers[i / 4][i % 4] = mixed((i / 4 * 32 + lane) * 4 + i % 4 + 1) | 1;
  EACH_ELEMENT(thread, (size + CHUNK - 1) / CHUNK * 32) {
    const u64 start = thread / 32 * CHUNK;
    u64 sum = 0;
    if ((u64)source % 16 == 0 && start + CHUNK <= size) {
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const uint4 words = ((const uint4 *)(source + start))[i * 32 + lane];
        const u64 *by = multipliers[i];
        sum += words.x * by[0] + words.y * by[1] + words.z * by[2] + words.w * by[3];
      }
    } else {
#pragma unroll 1
      for (int i = lane; i < CHUNK && start + i < size; i += 32)
        sum += ((u64)source[start + i] << i % 4 * 8) * (mixed(i / 4 + 1) | 1);
    }
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    if (!lane) digests[thread / 32] = sum;
  }
}

extern "C" __global__ void copy_chunks(char *parts, u64 size, char *whole, const u64 *chunks, u64 into_whole) {
  EACH_ELEMENT(i, size) {
    char &there = whole[chunks[i / CHUNK] * CHUNK + i % CHUNK];
    if (into_whole) there = parts[i];
    else parts[i] = there;
  }
}

// The same elements, counted in row-major order, may have another shape and other strides on each side.
struct Strided { char *data; u64 axes; struct { u64 extent, bytes; } each[32]; };
__device__ char *element(const Strided &array, u64 i) {
  char *at = array.data;
  for (int axis = array.axes - 1; axis >= 0; i /= array.each[axis--].extent) at += i % array.each[axis].extent * array.each[axis].bytes;
  return at;
}

extern "C" __global__ void copy_elements(const __grid_constant__ Strided target, const __grid_constant__ Strided source,
                                         u64 count, u64 size) {
  EACH_ELEMENT(i, count) memcpy(element(target, i), element(source, i), size);
}

extern "C" __global__ void rewrite(void *target, u64 count, const void *source, u64 available, Type type, Change change) {
  EACH_ELEMENT(i, count) {
    u64 bits = load({source, 0}, change.step == 1 ? i : i * change.step % available, type.size);
    if (change.factor != 1 || change.jiggle != 0) {
      const bool is_up = mixed(i + (change.seed << 40)) >> 63;
      const double factor = is_up ? change.factor + change.jiggle : change.factor - change.jiggle;
      const double old = decode(bits, type), exact = change.pivot + factor * (old - change.pivot);
      const double value = change.whole ? rint(exact) : exact;
      if (isfinite(value) && value >= fmin(old, change.low) && value <= fmax(old, change.high)) bits = encode(value, type);
    }
    if (type.size == 4) ((unsigned *)target)[i] = bits;
    else if (type.size == 2) ((unsigned short *)target)[i] = bits;
    else if (type.size == 1) ((unsigned char *)target)[i] = bits;
    else ((u64 *)target)[i] = bits;
  }
}

template <class T> __device__ void grow(T &total, double move) {
  const T grown = hypot((double)total, move);
  if (isfinite(grown)) total = grown;
}

extern "C" __global__ void add_moves(void *moves, u64 count, const void *got, const void *before, Type type, double weight) {
  EACH_ELEMENT(i, count) {
    const double move = weight * (decode(load({got, 0}, i, type.size), type) - decode(load({before, 0}, i, type.size), type));
    if (has_narrow_moves(type)) grow(((float *)moves)[i], move);
    else grow(((double *)moves)[i], move);
  }
}

constexpr int PIECE = 16;  // bytes that a thread of `scan` takes at a time. With single elements it waits for memory

// Whether two operands are aligned, and have the same bytes in a piece.
__device__ bool is_same_piece(const Operand &one, const Operand &other, u64 piece) {
  if (!one.data || !other.data || ((u64)one.data | (u64)other.data) % PIECE) return false;
  const ulonglong2 ours = ((const ulonglong2 *)one.data)[piece], theirs = ((const ulonglong2 *)other.data)[piece];
  return ours.x == theirs.x && ours.y == theirs.y;
}

// Whether a probe counts element i. It also updates the tally's value.
__device__ bool is_counted(const Probe &p, u64 i, double &value) {
  const int size = p.type.size;
  const u64 bits = load(p.region, i, size), other = load(p.other, i, size);
  if (p.test == CHANGED) return bits != other;
  const bool same = p.has_same && load(p.same[0], i, size) == load(p.same[1], i, size);
  if (p.test == KEPT) return bits == other && same;
  if (same) return false;
  if (p.test == SQUARES) {
    const double x = decode(bits, p.type);
    if (isfinite(x)) value += x * x;
    return isfinite(x);
  }
  const double share = bits == other ? 0 : error_share(bits, other, i, p);
  value = fmax(value, share);
  return share > 1;
}

// Row y of the grid serves probe y.
struct Probes { Probe each[20]; };
extern "C" __global__ void scan(const __grid_constant__ Probes probes) {
  const Probe &p = probes.each[blockIdx.y];
  const int in_a_piece = PIECE / p.type.size;
  const bool counts_differences = p.test == CHANGED || p.test == BEYOND;
  u64 count = 0, first = ~0ull;
  double value = 0;
#pragma unroll 1
  EACH_ELEMENT(piece, (p.elements + in_a_piece - 1) / in_a_piece) {
    const u64 start = piece * in_a_piece, end = min(start + in_a_piece, p.elements);
    if (counts_differences && end - start == in_a_piece && is_same_piece(p.region, p.other, piece)) continue;
#pragma unroll 1
    for (u64 i = start; i < end; i++)
      if (is_counted(p, i, value) && !count++) first = i;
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
