// The kernels that check all others. They do what devices/host/memory.py does, and core/memory.py describes.
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double real;
#define FROM_FLOAT64(bits) as_double(bits)
#define TO_FLOAT64(value) as_ulong(value)
#else  // such a device cannot compute float64 outputs either, so any change to one is an error
typedef float real;
#define FROM_FLOAT64(bits) INFINITY
#define TO_FLOAT64(value) 0
#endif

enum { CHANGED, KEPT, BEYOND, SQUARES };
enum { IEEE, ALL_ONES, NEGATIVE_ZERO, NONE };  // as in core/dtypes.py
typedef struct { int size, kind; short exponent, fraction, bias, specials; } Type;
typedef struct { ulong offset, repeated, is_memory; } Operand;
typedef struct { Operand region, other, same[2], moves; ulong elements, has_same, test, tally; Type type; } Probe;
typedef struct { real rtol, atol, typical, ceiling, uncapped, highest; } Limit;
typedef struct { real factor, jiggle, pivot, low, high; } Change;
typedef __global const uchar *Bytes;

#define EACH_ELEMENT(i, count) for (ulong i = get_global_id(0); i < (count); i += get_global_size(0))

ulong load(Bytes data, ulong i, int size) {
  if (size == 4) return ((__global const uint *)data)[i];
  if (size == 2) return ((__global const ushort *)data)[i];
  return size == 1 ? data[i] : ((__global const ulong *)data)[i];
}

void store(__global uchar *data, ulong i, int size, ulong bits) {
  if (size == 4) ((__global uint *)data)[i] = bits;
  else if (size == 2) ((__global ushort *)data)[i] = bits;
  else if (size == 1) data[i] = bits;
  else ((__global ulong *)data)[i] = bits;
}

ulong bits_of(Bytes data, Operand operand, ulong i, int size) {
  return operand.is_memory ? load(data + operand.offset, i, size) : operand.repeated;
}

real decode(ulong bits, Type type) {
  const int width = 8 * type.size;
  if (type.kind == 'i') return (long)(bits << (64 - width)) >> (64 - width);
  if (type.kind != 'f') return bits;
  if (width == 64) return FROM_FLOAT64(bits);
  if (width == 32) return as_float((uint)bits);
  const int ones = (1 << (type.exponent + type.fraction)) - 1, one = 1 << type.fraction;
  const int size = bits & ones, exponent = size >> type.fraction, steps = size & (one - 1);
  // A type without a fraction has no zero and no subnormal values.
  real value = exponent || !type.fraction ? ldexp((real)(one + steps), exponent - type.bias - type.fraction)
                                          : ldexp((real)steps, 1 - type.bias - type.fraction);
  if (type.specials == IEEE && size > ones - one) value = steps ? NAN : INFINITY;
  if (type.specials == ALL_ONES && size == ones) value = NAN;
  if (type.specials == NEGATIVE_ZERO && bits == ones + 1) value = NAN;
  return size == bits ? value : -value;
}

// The bits of the nearest value, which must be within the type's range.
ulong encode(real value, Type type) {
  if (type.kind != 'f') return type.kind == 'i' ? (ulong)(long)value : (ulong)value;
  if (type.size == 8) return TO_FLOAT64(value);
  if (type.size == 4) return as_uint((float)value);
  const int least = (type.fraction != 0) - type.bias, exponent = value != 0 ? max(ilogb(value), least) : least;
  const int steps = rint(ldexp(fabs(value), type.fraction - exponent));
  const ulong size = (exponent + type.bias - 1) * (1 << type.fraction) + steps;
  const bool is_negative = value < 0 && (size || type.specials != NEGATIVE_ZERO);
  return (ulong)is_negative << (type.exponent + type.fraction) | size;
}

// The type in which an output's moves are kept.
Type wide(Type type) {
  const Type narrow = {4, 'f', 8, 23, 127, IEEE}, full = {8, 'f', 11, 52, 1023, IEEE};
  if (type.kind == 'f' && type.size <= 4) return narrow;
  return full;
}

// The error as a share of what verify/limits.py allows. NaN matches only NaN, and infinity only itself.
real error_share(real got, real want, real move, Limit limit) {
  if (got == want || (isnan(got) && isnan(want))) return 0;
  const real scale = fmax(2 * move, fmin(limit.typical, 64 * move));
  const real size = fabs(want) + fmax(fmin(scale, limit.ceiling), fmin(limit.uncapped * scale, limit.highest));
  const real share = fabs(got - want) / (limit.rtol * size + limit.atol);
  return isnan(share) ? INFINITY : share;
}

// Each work-group writes one tally of three words: its count, its first element, and its value.
__kernel void scan(Probe p, Limit limit, Bytes region, Bytes other, Bytes left, Bytes right, Bytes moves,
                   __global ulong *tallies) {
  const int size = p.type.size, item = get_local_id(0);
  const bool is_exact = p.type.kind != 'f' ? limit.rtol == 0 && limit.atol == 0 : size > sizeof(real);
  ulong count = 0, first = ULONG_MAX;
  real value = 0;
  EACH_ELEMENT(i, p.elements) {
    const ulong bits = bits_of(region, p.region, i, size), theirs = bits_of(other, p.other, i, size);
    const bool same = p.has_same && bits_of(left, p.same[0], i, size) == bits_of(right, p.same[1], i, size);
    bool hit = p.test == CHANGED ? bits != theirs && !same : p.test == KEPT && bits == theirs && same;
    if (p.test == SQUARES && !same) {
      const real x = decode(bits, p.type);
      hit = isfinite(x);
      value += hit ? x * x : 0;
    } else if (p.test == BEYOND && !same && bits != theirs) {
      const real move = decode(bits_of(moves, p.moves, i, wide(p.type).size), wide(p.type));
      const real share =
          is_exact ? INFINITY : error_share(decode(bits, p.type), decode(theirs, p.type), p.moves.is_memory ? move : 0, limit);
      hit = share > 1;
      value = fmax(value, share);
    }
    if (hit && !count++) first = i;
  }

  __local ulong counts[ITEMS], firsts[ITEMS];
  __local real values[ITEMS];
  counts[item] = count, firsts[item] = first, values[item] = value;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item) return;
  for (int i = 1; i < ITEMS; i++) {
    count += counts[i];
    first = min(first, firsts[i]);
    value = p.test == SQUARES ? value + values[i] : fmax(value, values[i]);
  }
  __global ulong *tally = tallies + 3 * (p.tally + get_group_id(0));
  tally[0] = count, tally[1] = first, *(__global real *)(tally + 2) = value;
}

ulong mixed(ulong number) {
  number *= 0x9E3779B97F4A7C15UL;
  return (number ^ number >> 32) * 0xD6E8FEB86659FD93UL;
}

#define CHUNK 4096

__kernel void digest_chunks(__global uchar *digests, ulong digests_offset, Bytes source, ulong source_offset, ulong size) {
  EACH_ELEMENT(chunk, (size + CHUNK - 1) / CHUNK) {
    ulong sum = 0;
    for (ulong i = 0; i < CHUNK && chunk * CHUNK + i < size; i++)
      sum += ((ulong)source[source_offset + chunk * CHUNK + i] << i % 4 * 8) * (mixed(i / 4 + 1) | 1);
    store(digests + digests_offset, chunk, 8, sum);
  }
}

__kernel void copy_chunks(__global uchar *parts, ulong parts_offset, ulong size, __global uchar *whole, ulong whole_offset,
                          Bytes chunks, ulong chunks_offset, ulong into_whole) {
  EACH_ELEMENT(i, size) {
    const ulong there = whole_offset + load(chunks + chunks_offset, i / CHUNK, 8) * CHUNK + i % CHUNK;
    if (into_whole) whole[there] = parts[parts_offset + i];
    else parts[parts_offset + i] = whole[there];
  }
}

__kernel void rewrite(__global uchar *target, ulong target_offset, ulong count, Bytes source, ulong source_offset,
                      ulong available, Type type, Change change, ulong step, ulong whole, ulong seed) {
  EACH_ELEMENT(i, count) {
    ulong bits = load(source + source_offset, step == 1 ? i : i * step % available, type.size);
    if (change.factor != 1 || change.jiggle != 0) {
      const bool is_up = mixed(i + (seed << 40)) >> 63;
      const real factor = is_up ? change.factor + change.jiggle : change.factor - change.jiggle;
      const real old = decode(bits, type), exact = change.pivot + factor * (old - change.pivot);
      const real value = whole ? rint(exact) : exact;
      if (isfinite(value) && value >= fmin(old, change.low) && value <= fmax(old, change.high)) bits = encode(value, type);
    }
    store(target + target_offset, i, type.size, bits);
  }
}

__kernel void add_moves(__global uchar *moves, ulong moves_offset, ulong count, Bytes got, ulong got_offset,
                        Bytes before, ulong before_offset, Type type, real weight) {
  const Type kept = wide(type);
  EACH_ELEMENT(i, count) {
    const real now = decode(load(got + got_offset, i, type.size), type);
    const real then = decode(load(before + before_offset, i, type.size), type);
    const ulong grown = encode(hypot(decode(load(moves + moves_offset, i, kept.size), kept), weight * (now - then)), kept);
    if (isfinite(decode(grown, kept))) store(moves + moves_offset, i, kept.size, grown);
  }
}
