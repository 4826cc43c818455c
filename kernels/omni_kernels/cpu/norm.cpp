// RMSNorm, fused with the residual add or with RoPE. Both compute in float32 and round once.
// The activations and the weight have one dtype.
#include <cmath>
#include <utility>

#include "threads.h"

namespace {

INLINE float inverse_rms(Row x, float eps) {
  Floats squares = {}, other_squares = {};  // With one sum, each addition would wait for the one before it.
  for (int64_t at = 0; at < x.size; at += kLanes) {
    const Floats values = x.load(at);
    squares = std::exchange(other_squares, squares + values * values);
  }
  squares += other_squares;
  return 1 / std::sqrt(sum_of(squares) / x.size + eps);
}

INLINE void add(Row x, Row residual, Row total) {
  for (int64_t at = 0; at < x.size; at += kLanes) total.store(at, x.load(at) + residual.load(at));
}

// `center` is added to the weight: 1 for a zero-centered norm, and otherwise 0.
INLINE void normalize(Row x, Row weight, float center, float eps, Row out) {
  const float scale = inverse_rms(x, eps);
  for (int64_t at = 0; at < x.size; at += kLanes) out.store(at, x.load(at) * scale * (center + weight.load(at)));
}

// Rotates two halves against each other. In partial RoPE they are only the start of the head.
INLINE void norm_rope(Row head, Row weight, float center, Row cos, Row sin, float eps, Row out) {
  const int64_t half = cos.size;
  const float scale = weight.data ? inverse_rms(head, eps) : 1;
  for (int64_t at = 0; at < half; at += kLanes) {
    // All the halves have one size, so the compiler tests for their end only once.
    const auto half_of = [&](Row row, int64_t start) INLINED { return Row{row.address(start), row.dtype, half}; };
    Floats low = half_of(head, 0).load(at), high = half_of(head, half).load(at);
    if (weight.data) {
      low = low * scale * (center + half_of(weight, 0).load(at));
      high = high * scale * (center + half_of(weight, half).load(at));
    }
    const Floats c = cos.load(at), s = half_of(sin, 0).load(at);
    half_of(out, 0).store(at, low * c - high * s);
    half_of(out, half).store(at, high * c + low * s);
  }
  for (int64_t at = 2 * half; at < head.size; at += kLanes) {
    out.store(at, weight.data ? head.load(at) * scale * (center + weight.load(at)) : head.load(at));
  }
}

}  // namespace

Status omni_rms_norm(const Matrix& x, const Matrix& residual, const Matrix& weight, bool zero_centered, double eps,
                     const Matrix& out, const Matrix& total, int threads) {
  return status_of([&] {
    for_each_row(x, threads, [&](int64_t token) {
      with_constant(out.dtype, [&](Dtype dtype) INLINED {
        const Row input = row_of(residual.data ? total : x, token).as(dtype);
        if (residual.data) add(row_of(x, token).as(dtype), row_of(residual, token).as(dtype), input);
        normalize(input, row_of(weight).as(dtype), zero_centered, eps, row_of(out, token).as(dtype));
      });
    });
  });
}

Status omni_norm_rope(const Matrix& x, const Matrix& weight, bool zero_centered, const Rope& rope, int64_t head_dim,
                      double eps, const Matrix& out, int threads) {
  return status_of([&] {
    for_each_row(x, threads, [&](int64_t token) {
      with_constant(out.dtype, [&](Dtype dtype) INLINED {
        const Row heads = row_of(x, token).as(dtype), rotated = row_of(out, token).as(dtype);
        const Row gains = row_of(weight).as(dtype);
        const Row cos = row_of(rope.cos, token).as(Dtype::kFloat32), sin = row_of(rope.sin, token).as(Dtype::kFloat32);
        for (int64_t at = 0; at < heads.size; at += head_dim) {
          norm_rope(heads.part(at, head_dim), gains, zero_centered, cos, sin, eps, rotated.part(at, head_dim));
        }
      });
    });
  });
}
