// Linear layers, with float or int8 weights, and with the activations as they are or quantized for each token.
#include "matmul.h"
#include "matvec.h"

namespace {

template <class A>
struct MatrixSource {
  const Input& x;

  int64_t inputs() const { return x.values.columns; }
  int64_t block_inputs() const { return kBlockWords * A::kValuesPerWord; }

  void pack(Range tokens, Range inputs, Words* column) const {
    Row rows[kLanes];  // Spare lanes repeat the last token, and their sums are dropped.
    for (int64_t i = 0; i < kLanes; i++) {
      rows[i] = row_of(x.values, tokens.start + std::min(i, tokens.size - 1)).part(inputs.start, inputs.size);
    }
    pack_column<A>(rows, words_for<A>(inputs.size), column);
  }

  char* stored(const Matrix& weight, int64_t output, Range inputs) const {
    return row_of(weight, output).address(inputs.start);
  }

  Matrix weights(const Matrix& weight, Range outputs, Range inputs) const {
    return {stored(weight, outputs.start, inputs), weight.dtype, outputs.size, inputs.size, weight.stride};
  }
};

// The token's largest value becomes 127. If that is NaN or infinite, so is the scale, and with it every output.
INLINE void quantize_token(Row token, Row quantized, float& scale_out, int32_t& sum_out) {
  Ints largest = {};  // Without their signs, floats are ordered as their bits are, and NaN comes last.
  for (int64_t at = 0; at < token.size; at += kLanes) {
    const Ints bits = (Ints)absolute(token.load(at));
    largest = bits > largest ? bits : largest;
  }
  const int32_t largest_bits = largest_of(largest);
  const float scale = std::max(read<float>(&largest_bits), 1e-30f) / 127;

  Words sums = {};
  for (int64_t at = 0; at < token.size; at += kLanes) {
    const Floats scaled = token.load(at) / scale;
    quantized.store(at, scaled);
    sums += (Words)round_to_ints(scaled);
  }
  scale_out = scale;
  sum_out = sum_of((Ints)sums);
}

}  // namespace

Input quantize(const Matrix& x, Buffer& buffer, int threads) {
  const int64_t padded_rows = round_up(x.rows + kLanes, 16);
  float* scales = buffer.reserve<float>(2 * padded_rows + ceil_div(x.rows * x.columns, 4));
  int32_t* sums = reinterpret_cast<int32_t*>(scales + padded_rows);
  const Matrix values = {sums + padded_rows, Dtype::kInt8, x.rows, x.columns, x.columns};
  for_each_row(x, threads, [&](int64_t row) {
    with_constant(x.dtype, [&](Dtype dtype) INLINED {
      quantize_token(row_of(x, row).as(dtype), row_of(values, row).as(Dtype::kInt8), scales[row], sums[row]);
    });
  });
  return {values, scales, sums};
}

void project(const Input& x, const Projection& projection, int threads) {
  for (int64_t layer = 0; layer < projection.count(); layer++) {
    const Matrix& weight = projection.layers[layer]->weight;
    require(weight.columns == x.values.columns && weight.rows == projection.out.columns);
  }
  const auto multiply = [&](auto arithmetic) {
    using A = decltype(arithmetic);
    if (x.values.rows <= kFewTokens) return matvec<A>(x, projection, threads);
    matmul<A>(MatrixSource<A>{x}, projection, threads);
  };
  if (x.scales) return multiply(Int8Arithmetic{});
  with_arithmetic(x.values.dtype, multiply);
}

Status omni_linear(const Matrix& x, const Linear& up, const Linear* gate, bool quantize_input, const Matrix& out,
                   int threads) {
  return status_of([&] {
    Buffer buffer;
    const Input input = quantize_input ? quantize(x, buffer, threads) : Input{x};
    project(input, {{&up, gate}, gate ? Activation::kGatedSilu : Activation::kNone, out}, threads);
  });
}
