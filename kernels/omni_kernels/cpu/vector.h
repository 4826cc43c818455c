// The vector types that every kernel is written over. A lane is one 32-bit word.
#pragma once

#ifdef OMNI_PORTABLE  // The tests build the variants that their CPU lacks with SIMDe's intrinsics.
#include OMNI_PORTABLE
#else
#pragma GCC diagnostic push  // GCC 12 warns about its own header.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include <cstdint>
#include <cstring>

// Arrays of vectors stay in registers only if their loops are unrolled and their functions are inlined.
#define UNROLLED _Pragma("GCC unroll 32") for
#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED

// Weights lie in memory maps at any alignment, so memory is read and written through these.
template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

#ifdef OMNI_AVX512
#include "vector_avx512.h"
#else
#include "vector_avx2.h"
#endif

constexpr int kLog2Lanes = __builtin_ctz(kLanes);

INLINE Floats broadcast(float x) { return x - Floats{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats absolute(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }

#ifndef OMNI_BF16
INLINE void store_bfloat16(void* to, Floats x) {
  const Words bits = (Words)x;
  const Words rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;  // Ties go to the even one.
  store_shorts(to, x == x ? rounded : Words{} + 0x7fc0u);
}
#endif

// Adds the halves of the vector, then the halves of that, and so on.
template <class T, int kCount = kLanes>
INLINE T sum_of_lanes(const void* lanes) {
  if constexpr (kCount == 1) {
    return read<T>(lanes);
  } else {
    typedef T Half __attribute__((vector_size(kCount / 2 * sizeof(T))));
    const Half sums = read<Half>(lanes) + read<Half>(static_cast<const T*>(lanes) + kCount / 2);
    return sum_of_lanes<T, kCount / 2>(&sums);
  }
}

INLINE float sum_of(Floats x) { return sum_of_lanes<float>(&x); }
INLINE int32_t sum_of(Ints x) { return sum_of_lanes<uint32_t>(&x); }

template <class Vector>
INLINE auto largest_of(Vector x) {
  auto largest = x[0];
  UNROLLED (int lane = 1; lane < kLanes; lane++) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
}

// A square of words. Interleaving its two halves log2(kLanes) times transposes it.
INLINE void transpose(Words (&square)[kLanes]) {
  UNROLLED (int round = 0; round < kLog2Lanes; round++) {
    Words next[kLanes];
    UNROLLED (int i = 0; i < kLanes / 2; i++) {
      interleave(square[i], square[i + kLanes / 2], next[2 * i], next[2 * i + 1]);
    }
    UNROLLED (int i = 0; i < kLanes; i++) square[i] = next[i];
  }
}

// Lane i gets the sum of vectors[i], which is overwritten. Each round halves the vectors and the terms in a sum.
INLINE Floats sums_of(Floats (&vectors)[kLanes]) {
  UNROLLED (int round = 1; round <= kLog2Lanes; round++) {
    const int half = kLanes >> round;
    UNROLLED (int i = 0; i < half; i++) {
      Words low, high;
      interleave((Words)vectors[i], (Words)vectors[i + half], low, high);
      vectors[i] = (Floats)low + (Floats)high;
    }
  }
  return vectors[0];
}

// 2 ** x for x up to 128. It is exactly 0 from -127 down, and a NaN stays one.
// The relative error is about 1e-7, or 1e-4 with `kCoarse`, which is for results that are rounded to bfloat16.
template <bool kCoarse = false>
INLINE Floats power_of_two(Floats x) {
  constexpr float kShift = 0x1.8p23f + 127;  // Adding it leaves round(x) + 127, a float's exponent, in the low bits.
  x = maximum(broadcast(-127), x);
  const Floats shifted = x + kShift;
  const Floats whole_power = (Floats)((Words)shifted << 23);
  const Floats f = x - (shifted - kShift);  // from -1/2 to 1/2

  // Minimax polynomials of 2 ** f.
  if constexpr (kCoarse)
    return whole_power * (((0.0551716688f * f + 0.242611133f) * f + 0.693260986f) * f + 0.999928073f);
  const Floats tail = ((0.0013276472f * f + 0.0096755415f) * f + 0.0555071328f) * f + 0.240221197f;
  return whole_power * ((tail * f + 0.693146967f) * f + 1.00000007f);
}

constexpr float kLog2E = 1.442695041f;

INLINE Floats silu(Floats x) { return x / (1 + power_of_two(minimum(broadcast(128), x * -kLog2E))); }
