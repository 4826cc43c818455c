// AVX-512 on any CPU: SIMDe's intrinsics, and plain loops for the few that its version 0.7 lacks.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cmath>
#include <cstdint>
#include <cstring>

namespace portable {

// Applies `convert` to each lane.
template <class Result, class From, class Vector, class Convert>
Result each(const Vector& vector, Convert convert) {
  constexpr int kCount = sizeof(Vector) / sizeof(From);
  From from[kCount];
  decltype(convert(from[0])) to[kCount];
  std::memcpy(from, &vector, sizeof from);
  for (int i = 0; i < kCount; i++) to[i] = convert(from[i]);
  static_assert(sizeof(Result) == sizeof to);
  Result result;
  std::memcpy(&result, to, sizeof to);
  return result;
}

// As the instruction does, this flushes denormals to zero.
inline uint16_t to_bfloat16(uint32_t bits) {
  if ((bits & 0x7fffffff) > 0x7f800000) return bits >> 16 | 0x40;
  if ((bits & 0x7f800000) == 0) return bits >> 16 & 0x8000;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline int32_t to_int(float x) { return std::fabs(x) < 0x1p31f ? static_cast<int32_t>(std::nearbyint(x)) : INT32_MIN; }
inline float from_float16(uint16_t x) { return simde_mm_cvtss_f32(simde_mm_cvtph_ps(simde_mm_set1_epi16(x))); }
inline uint16_t to_float16(float x) { return simde_mm_cvtsi128_si32(simde_mm_cvtps_ph(simde_mm_set1_ps(x), 0)); }

inline simde__m512i load_masked(uint64_t mask, const void* from) {
  char bytes[64];
  for (int i = 0; i < 64; i++) bytes[i] = mask >> i & 1 ? static_cast<const char*>(from)[i] : 0;
  return simde_mm512_loadu_si512(bytes);
}

inline void store_masked(void* to, uint64_t mask, simde__m512i x) {
  for (int i = 0; i < 64; i++) {
    if (mask >> i & 1) static_cast<char*>(to)[i] = reinterpret_cast<const char*>(&x)[i];
  }
}

struct Pair {
  simde__m512 low, high;
};

}  // namespace portable

#undef _mm512_madd_epi16  // SIMDe has it, but under an alias with the wrong arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtps_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtneps_pbh
#undef _mm512_cvtne2ps_pbh
#undef _mm512_maskz_loadu_epi8
#undef _mm512_mask_storeu_epi8
#define _mm512_cvtepi32_epi16(x) portable::each<simde__m256i, uint32_t>(x, [](uint32_t i) -> uint16_t { return i; })
#define _mm512_cvtepi8_epi32(x) portable::each<simde__m512i, int8_t>(x, [](int8_t i) -> int32_t { return i; })
#define _mm512_cvtepu16_epi32(x) portable::each<simde__m512i, uint16_t>(x, [](uint16_t i) -> int32_t { return i; })
#define _mm512_cvtps_epi32(x) portable::each<simde__m512i, float>(x, portable::to_int)
#define _mm512_cvtph_ps(x) portable::each<simde__m512, uint16_t>(x, portable::from_float16)
#define _mm512_cvtps_ph(x, rounding) portable::each<simde__m256i, float>(x, portable::to_float16)
#define _mm512_cvtneps_pbh(x) portable::each<simde__m256i, uint32_t>(x, portable::to_bfloat16)
#define _mm512_cvtne2ps_pbh(high, low) \
  portable::each<simde__m512i, uint32_t>(portable::Pair{low, high}, portable::to_bfloat16)
#define _mm512_maskz_loadu_epi8 portable::load_masked
#define _mm512_mask_storeu_epi8 portable::store_masked
