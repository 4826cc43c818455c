// The ways to multiply. In each, a word holds one, two or four consecutive values of a row, and one multiply-add
// gives every lane the dot product of two words. So one tile, which sees only words, serves them all.
#pragma once

#include "rows.h"

struct Float32Arithmetic {
  using Sum = Floats;
  static constexpr int kValuesPerWord = 1;
  static constexpr uint32_t kWeightOffset = 0;

  static constexpr bool is_stored_as_words(Dtype dtype) { return dtype == Dtype::kFloat32; }
  static INLINE Words load(Dtype dtype, const void* from) { return (Words)load_floats(dtype, from); }
  static INLINE Words join(const Floats* values) { return (Words)values[0]; }
  static INLINE Sum multiply_add(Sum sum, Words w, Words x) { return fused_multiply_add((Floats)w, (Floats)x, sum); }
};

#ifdef OMNI_BF16
struct BFloat16Arithmetic {
  using Sum = Floats;
  static constexpr int kValuesPerWord = 2;
  static constexpr uint32_t kWeightOffset = 0;

  static constexpr bool is_stored_as_words(Dtype dtype) { return dtype == Dtype::kBFloat16; }
  static INLINE Words load(Dtype dtype, const void* from) {
    if (dtype == Dtype::kBFloat16) return read<Words>(from);
    const Words shorts = load_bytes_as_shorts(from);  // Every int8 is exact in bfloat16.
    const Words low = (Words)to_floats((Ints)(shorts << 16) >> 16);
    const Words high = (Words)to_floats((Ints)shorts >> 16);
    return low >> 16 | high;
  }
  static INLINE Words join(const Floats* values) { return pair_as_bfloat16(values[0], values[1]); }
  static INLINE Sum multiply_add(Sum sum, Words w, Words x) { return dot_bfloat16(sum, w, x); }
};
#else
using BFloat16Arithmetic = Float32Arithmetic;
#endif

#ifdef OMNI_VNNI
// The instruction wants one side unsigned. So 128 is added to each weight, and 128 * sum(x) is taken from the result.
struct Int8Arithmetic {
  using Sum = Ints;
  static constexpr int kValuesPerWord = 4;
  static constexpr uint32_t kWeightOffset = 128;

  static constexpr bool is_stored_as_words(Dtype) { return false; }
  static INLINE Words load(Dtype, const void* from) { return read<Words>(from); }
  static INLINE Sum multiply_add(Sum sum, Words w, Words x) { return dot_bytes(sum, w, x); }
};
#else
// Without VNNI, the instruction for bytes saturates. The one for 16-bit integers is exact.
struct Int8Arithmetic {
  using Sum = Ints;
  static constexpr int kValuesPerWord = 2;
  static constexpr uint32_t kWeightOffset = 0;

  static constexpr bool is_stored_as_words(Dtype) { return false; }
  static INLINE Words load(Dtype, const void* from) { return load_bytes_as_shorts(from); }
  static INLINE Sum multiply_add(Sum sum, Words w, Words x) { return dot_shorts(sum, w, x); }
};
#endif

// Calls `kernel` with the arithmetic for activations of this dtype.
template <class Kernel>
void with_arithmetic(Dtype dtype, const Kernel& kernel) {
  if (dtype == Dtype::kBFloat16) return kernel(BFloat16Arithmetic{});
  kernel(Float32Arithmetic{});
}

template <class A>
constexpr int64_t kValuesPerVector = kLanes * A::kValuesPerWord;

template <class A>
constexpr int64_t words_for(int64_t values) {
  return ceil_div(values, A::kValuesPerWord);
}

// The vector of words that starts at value `at`.
template <class A>
INLINE Words load_words(const Row& row, int64_t at) {
  if (at + kValuesPerVector<A> <= row.size) return A::load(row.dtype, row.address(at));
  const Words bytes = row.padded(at);
  return A::load(row.dtype, &bytes);
}

template <class A>
INLINE Words with_weight_offset(Words weights) {
  return weights ^ A::kWeightOffset * 0x01010101u;
}

// Writes whole vectors.
template <class A, bool kIsWeight = false>
INLINE void copy_as_words(Row row, Words* to) {
  const auto copy = [&](Dtype dtype) INLINED {
    const auto store = [&](Words words) INLINED { *to++ = kIsWeight ? with_weight_offset<A>(words) : words; };
    int64_t at = 0;
    for (; at + kValuesPerVector<A> <= row.size; at += kValuesPerVector<A>) {
      store(A::load(dtype, row.as(dtype).address(at)));
    }
    if (at < row.size) store(load_words<A>(row.as(dtype), at));
  };
  if (row.dtype == Dtype::kInt8) return copy(Dtype::kInt8);
  with_constant(row.dtype, copy);
}
