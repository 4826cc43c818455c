// What becomes of a matmul's sums: the scales of int8, the bias, and an MLP's activation.
#pragma once

#include "arithmetic.h"
#include "threads.h"

// A matmul's input. Quantized, it has int8 values, and for each token a scale and the sum of those values.
struct Input {
  Matrix values;
  float* scales = nullptr;  // Both arrays have room for reading a whole vector from any token.
  int32_t* sums = nullptr;
};

enum class Activation { kNone, kGatedSilu, kReluSquared };

struct Projection {
  const Linear* layers[2];  // The second is the gate of `kGatedSilu`.
  Activation activation;
  Matrix out;

  int64_t count() const { return activation == Activation::kGatedSilu ? 2 : 1; }
};

// The lanes of these are either outputs or tokens, and the other is then broadcast.
struct OutputFactors {
  Floats scale, bias;

  static INLINE OutputFactors of(const Linear& layer, int64_t output) {
    const Floats scale = layer.scale.data ? row_of(layer.scale).load(output) : broadcast(1);
    const Floats bias = layer.bias.data ? row_of(layer.bias).load(output) : Floats{};
    return {scale, bias};
  }

  INLINE OutputFactors lane(int i) const { return {broadcast(scale[i]), broadcast(bias[i])}; }
};

struct TokenFactors {
  Floats scale;
  Words sum;

  static INLINE TokenFactors of(const Input& x, int64_t token) {
    if (!x.sums) return {Floats{}, Words{}};
    return {read<Floats>(x.scales + token), read<Words>(x.sums + token)};
  }

  INLINE TokenFactors lane(int i) const { return {broadcast(scale[i]), Words{} + sum[i]}; }
};

template <class A>
INLINE Floats real_values(Words sums, const TokenFactors& token, const OutputFactors& output) {
  if constexpr (std::is_same_v<typename A::Sum, Ints>) {
    return to_floats((Ints)(sums - A::kWeightOffset * token.sum)) * token.scale * output.scale + output.bias;
  }
  return (Floats)sums * output.scale + output.bias;
}

INLINE Floats relu_squared(Floats x) {
  const Floats positive = maximum(Floats{}, x);
  return positive * positive;
}

// Rounds each token to int8. The result lies in the buffer.
Input quantize(const Matrix& x, Buffer& buffer, int threads);

void project(const Input& x, const Projection& projection, int threads);
