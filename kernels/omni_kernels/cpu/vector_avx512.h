// What vector.h needs from AVX-512. OMNI_VNNI and OMNI_BF16 add those extensions.
#pragma once

constexpr int kLanes = 16;
constexpr int kRegisters = 32;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

inline Floats fused_multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Ints round_to_ints(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }

// If either is NaN, these give b.
inline Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }

inline Words load_shorts(const void* from) { return (Words)_mm512_cvtepu16_epi32(read<__m256i>(from)); }
inline Ints load_bytes(const void* from) { return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from)); }
inline Words load_bytes_as_shorts(const void* from) { return (Words)_mm512_cvtepi8_epi16(read<__m256i>(from)); }
inline Floats load_float16(const void* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }

inline void store_shorts(void* to, Words x) { write(to, _mm512_cvtepi32_epi16((__m512i)x)); }
inline void store_bytes(void* to, Ints x) { write(to, _mm512_cvtsepi32_epi8((__m512i)x)); }
inline void store_float16(void* to, Floats x) { write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

// These touch only the first `count` bytes, which are fewer than a vector's.
inline Words read_some(const void* from, int64_t count) {
  return (Words)_mm512_maskz_loadu_epi8((uint64_t{1} << count) - 1, from);
}

inline void write_some(void* to, int64_t count, Words x) {
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << count) - 1, (__m512i)x);
}

// low = a0 b0 a1 b1 ..., and high goes on from the middle of a and b.
inline void interleave(Words a, Words b, Words& low, Words& high) {
  const Words first = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  low = (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)first, (__m512i)b);
  high = (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(first + 8), (__m512i)b);
}

// Each lane gains the dot product of the two or four values in its words.
inline Ints dot_shorts(Ints sum, Words a, Words b) { return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

#ifdef OMNI_VNNI
inline Ints dot_bytes(Ints sum, Words unsigned_bytes, Words signed_bytes) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
#endif

#ifdef OMNI_BF16
inline void store_bfloat16(void* to, Floats x) { write(to, _mm512_cvtneps_pbh(x)); }

// Rounds both, and joins each lane's two values in one word.
inline Words pair_as_bfloat16(Floats low, Floats high) {
  using Shorts = uint16_t __attribute__((vector_size(64)));
  const Shorts order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                        8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return (Words)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(high, low));
}

inline Floats dot_bfloat16(Floats sum, Words a, Words b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#endif
