// Matmul for a few tokens, as in decoding. They would leave the tile's lanes empty, so here a weight's row fills the
// lanes, and each output is a dot product. The time goes to reading the weights.
#pragma once

#include "projection.h"
#include "tile.h"

constexpr int64_t kFewTokens = 12;
constexpr int kStreams = 4;  // Memory delivers a few distant runs of a weight faster than one.
constexpr int kDotTokens = kRegisters / 8;

// sums[token][output] = x[token] . weight[output], for an output of each stream. x is [kTokens][vectors].
template <class A, Dtype kDtype, int kTokens>
void dot_products(const Matrix& weight, const int64_t* outputs, const Words* x, uint32_t* sums, int64_t sums_stride) {
  constexpr int64_t kBytesAhead = 1024;
  const int64_t vectors = ceil_div(weight.columns, kValuesPerVector<A>);
  Row rows[kStreams];
  UNROLLED (int i = 0; i < kStreams; i++) rows[i] = row_of(weight, outputs[i]).as(kDtype);

  typename A::Sum registers[kStreams][kTokens] = {};
  const auto add = [&](int i, int64_t vector, Words weights) INLINED {
    UNROLLED (int j = 0; j < kTokens; j++) {
      registers[i][j] = A::multiply_add(registers[i][j], with_weight_offset<A>(weights), x[j * vectors + vector]);
    }
  };
  const int64_t whole = weight.columns / kValuesPerVector<A>;
  for (int64_t vector = 0; vector < whole; vector++) {
    UNROLLED (int i = 0; i < kStreams; i++) {
      const char* from = rows[i].address(vector * kValuesPerVector<A>);
      __builtin_prefetch(from + kBytesAhead);
      add(i, vector, A::load(kDtype, from));
    }
  }
  if (whole < vectors) {
    UNROLLED (int i = 0; i < kStreams; i++) add(i, whole, load_words<A>(rows[i], whole * kValuesPerVector<A>));
  }

  UNROLLED (int j = 0; j < kTokens; j++) {
    UNROLLED (int i = 0; i < kStreams; i++) write(sums + j * sums_stride + outputs[i], sum_of(registers[i][j]));
  }
}

// Runs the `dot_products` for this weight's dtype and for exactly `tokens`.
template <class A, int kTokens = kDotTokens, class... Arguments>
INLINE void dot_products_of(int64_t tokens, const Matrix& weight, Arguments... arguments) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return dot_products_of<A, kTokens - 1>(tokens, weight, arguments...);
  }
  if constexpr (std::is_same_v<A, Float32Arithmetic>) {
    if (weight.dtype == Dtype::kFloat32) return dot_products<A, Dtype::kFloat32, kTokens>(weight, arguments...);
    if (weight.dtype == Dtype::kFloat16) return dot_products<A, Dtype::kFloat16, kTokens>(weight, arguments...);
  }
  if constexpr (std::is_same_v<typename A::Sum, Floats>) {
    if (weight.dtype == Dtype::kBFloat16) return dot_products<A, Dtype::kBFloat16, kTokens>(weight, arguments...);
  }
  dot_products<A, Dtype::kInt8, kTokens>(weight, arguments...);
}

// sums: [layers][tokens][stride]
template <class A>
void finish_token(const Input& x, const Projection& projection, int64_t token, Range outputs, const uint32_t* sums,
                  int64_t stride) {
  const TokenFactors factors = TokenFactors::of(x, token).lane(0);
  for (int64_t output = outputs.start; output < outputs.start + outputs.size; output += kLanes) {
    const auto values = [&](int layer) {
      const Words own = read<Words>(sums + (layer * x.values.rows + token) * stride + output);
      return real_values<A>(own, factors, OutputFactors::of(*projection.layers[layer], output));
    };
    Floats result = values(0);
    if (projection.activation == Activation::kGatedSilu) result *= silu(values(1));
    if (projection.activation == Activation::kReluSquared) result = relu_squared(result);
    row_of(projection.out, token).store(output, result);
  }
}

template <class A>
void matvec(const Input& x, const Projection& projection, int threads) {
  constexpr int64_t kSmallestShare = 1 << 15;  // weights
  static thread_local Buffer token_buffer, sum_buffer;
  const int64_t tokens = x.values.rows, vectors = ceil_div(x.values.columns, kValuesPerVector<A>);
  const int64_t outputs = projection.out.columns, stride = round_up(outputs, kLanes);
  Words* words = token_buffer.reserve<Words>(tokens * vectors);
  uint32_t* sums = sum_buffer.reserve<uint32_t>(projection.count() * tokens * stride);
  for (int64_t token = 0; token < tokens; token++) copy_as_words<A>(row_of(x.values, token), words + token * vectors);

  const int64_t parts = std::min<int64_t>(threads, ceil_div(outputs * x.values.columns, kSmallestShare));
  parallel_for(parts, threads, [&](int64_t part) {
    const Range own = Range::share(part, parts, outputs, kLanes);
    const int64_t run = ceil_div(own.size, kStreams);
    for (int64_t layer = 0; layer < projection.count(); layer++) {
      for (int64_t step = 0; step < run; step++) {
        int64_t rows[kStreams];  // A stream that has ended repeats the last output.
        for (int i = 0; i < kStreams; i++) rows[i] = own.start + std::min(i * run + step, own.size - 1);
        for (int64_t token = 0; token < tokens; token += kDotTokens) {
          uint32_t* own_sums = sums + (layer * tokens + token) * stride;
          dot_products_of<A>(tokens - token, projection.layers[layer]->weight, rows, words + token * vectors, own_sums,
                             stride);
        }
      }
    }
    for (int64_t token = 0; token < tokens; token++) finish_token<A>(x, projection, token, own, sums, stride);
  });
}
