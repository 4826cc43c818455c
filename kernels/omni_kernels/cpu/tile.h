// The register tile behind matmul, convolution and both halves of attention.
//
// Tokens fill the lanes, and the weight is broadcast a word at a time. So the weight is read in its own row-major
// layout, and only the activations are rearranged, into panels: [words][kPanelVectors], where a vector holds one word
// of kLanes tokens. The sums come out in the same form: [outputs][kPanelVectors].
#pragma once

#include "arithmetic.h"

constexpr int kTileRows = 6;
constexpr int kPanelVectors = kRegisters / 8;  // The sums take three quarters of the registers.
constexpr int kPanelTokens = kPanelVectors * kLanes;

// Rows of words, at any alignment.
struct WordRows {
  const char* data;
  int64_t stride;  // in bytes

  WordRows from(int64_t row) const { return {data + row * stride, stride}; }
};

// sums (+)= weights[kRows, depth] @ panel[depth, kVectors]. Meanwhile the rows `upcoming` are fetched from memory.
template <class A, int kRows, int kVectors>
void tile(WordRows weights, const Words* panel, int64_t depth, Words* sums, bool accumulate, WordRows upcoming) {
  using Sum = typename A::Sum;
  constexpr int64_t kWordsPerLine = 16;
  Sum registers[kRows][kVectors];
  UNROLLED (int i = 0; i < kRows; i++) {
    UNROLLED (int j = 0; j < kVectors; j++) registers[i][j] = accumulate ? (Sum)sums[i * kPanelVectors + j] : Sum{};
  }

  const auto add = [&](int64_t word) INLINED {
    UNROLLED (int i = 0; i < kRows; i++) {
      const Words weight = Words{} + read<uint32_t>(weights.from(i).data + 4 * word);
      UNROLLED (int j = 0; j < kVectors; j++) {
        registers[i][j] = A::multiply_add(registers[i][j], weight, panel[word * kPanelVectors + j]);
      }
    }
  };
  int64_t word = 0;
  for (; word + kWordsPerLine <= depth; word += kWordsPerLine) {
    if (upcoming.data) {
      UNROLLED (int i = 0; i < kTileRows; i++) __builtin_prefetch(upcoming.from(i).data + 4 * word, 0, 2);
    }
#pragma GCC unroll 2
    for (int i = 0; i < kWordsPerLine; i++) add(word + i);
  }
  for (; word < depth; word++) add(word);

  UNROLLED (int i = 0; i < kRows; i++) {
    UNROLLED (int j = 0; j < kVectors; j++) sums[i * kPanelVectors + j] = (Words)registers[i][j];
  }
}

// Runs the tile of exactly `rows` by `vectors`.
template <class A, int kRows = kTileRows, int kVectors = kPanelVectors, class... Arguments>
INLINE void tile_of(int64_t rows, int64_t vectors, Arguments... arguments) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_of<A, kRows - 1, kVectors>(rows, vectors, arguments...);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return tile_of<A, kRows, kVectors - 1>(rows, vectors, arguments...);
  }
  tile<A, kRows, kVectors>(arguments...);
}

// Transposes kLanes rows of `depth` words into one column of a panel, which has room for whole vectors of words.
template <class A>
void pack_column(const Row (&rows)[kLanes], int64_t depth, Words* column) {
  const Dtype dtype = rows[0].dtype;
  for (int64_t word = 0; word < depth; word += kLanes) {
    const int64_t at = word * A::kValuesPerWord;
    Words square[kLanes];
    if (at + kValuesPerVector<A> <= rows[0].size) {
      UNROLLED (int i = 0; i < kLanes; i++) square[i] = A::load(dtype, rows[i].as(dtype).address(at));
    } else {
      UNROLLED (int i = 0; i < kLanes; i++) square[i] = load_words<A>(rows[i], at);
    }
    transpose(square);
    UNROLLED (int i = 0; i < kLanes; i++) column[(word + i) * kPanelVectors] = square[i];
  }
}

// The `index`th of `parts` nearly equal runs that cover `count` items, and start at multiples of `step`.
struct Range {
  int64_t start, size;

  static Range share(int64_t index, int64_t parts, int64_t count, int64_t step) {
    const int64_t steps = ceil_div(count, step);
    const int64_t start = steps * index / parts * step;
    const int64_t end = steps * (index + 1) / parts * step;
    return {start, std::min(end, count) - start};
  }
};
