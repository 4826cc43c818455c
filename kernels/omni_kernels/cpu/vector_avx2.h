// What vector.h needs from AVX2, FMA and F16C.
#pragma once

constexpr int kLanes = 8;
constexpr int kRegisters = 16;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

inline Floats fused_multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Ints round_to_ints(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }

// If either is NaN, these give b.
inline Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }

inline Words load_shorts(const void* from) { return (Words)_mm256_cvtepu16_epi32(read<__m128i>(from)); }
inline Ints load_bytes(const void* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))); }
inline Words load_bytes_as_shorts(const void* from) { return (Words)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
inline Floats load_float16(const void* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }

inline void store_shorts(void* to, Words x) {
  write(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1)));
}

inline void store_bytes(void* to, Ints x) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  write<int64_t>(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

inline void store_float16(void* to, Floats x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

// These touch only the first `count` bytes, which are fewer than a vector's.
inline Words read_some(const void* from, int64_t count) {
  Words x = {};
  if (count) std::memcpy(&x, from, count);
  return x;
}

inline void write_some(void* to, int64_t count, Words x) { std::memcpy(to, &x, count); }

// low = a0 b0 a1 b1 ..., and high goes on from the middle of a and b.
inline void interleave(Words a, Words b, Words& low, Words& high) {
  const __m256i firsts = _mm256_unpacklo_epi32((__m256i)a, (__m256i)b);  // These work within each half.
  const __m256i seconds = _mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
  low = (Words)_mm256_permute2x128_si256(firsts, seconds, 0x20);
  high = (Words)_mm256_permute2x128_si256(firsts, seconds, 0x31);
}

// Each lane gains the dot product of the two values in its words.
inline Ints dot_shorts(Ints sum, Words a, Words b) { return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
