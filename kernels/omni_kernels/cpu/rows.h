// Reads and writes a row of any dtype as vectors of floats.
#pragma once

#include <algorithm>

#include "interface.h"
#include "vector.h"

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

constexpr int64_t size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : dtype == Dtype::kInt8 ? 1 : 2; }

INLINE Floats load_floats(Dtype dtype, const void* from) {
  if (dtype == Dtype::kFloat32) return read<Floats>(from);
  if (dtype == Dtype::kBFloat16) return (Floats)(load_shorts(from) << 16);
  if (dtype == Dtype::kFloat16) return load_float16(from);
  return to_floats(load_bytes(from));
}

INLINE void store_floats(Dtype dtype, void* to, Floats x) {
  if (dtype == Dtype::kFloat32) return write(to, x);
  if (dtype == Dtype::kBFloat16) return store_bfloat16(to, x);
  if (dtype == Dtype::kFloat16) return store_float16(to, x);
  store_bytes(to, round_to_ints(x));
}

// Calls `kernel` with the float dtype as a constant, so that its loops are compiled without the branches above.
template <class Kernel>
INLINE void with_constant(Dtype dtype, const Kernel& kernel) {
  if (dtype == Dtype::kFloat32) return kernel(Dtype::kFloat32);
  if (dtype == Dtype::kBFloat16) return kernel(Dtype::kBFloat16);
  kernel(Dtype::kFloat16);
}

// Nothing past a row's end is touched: it reads as zeros, and is not written. So no kernel has code for remainders.
struct Row {
  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t size = 0;

  char* address(int64_t at) const { return data + at * size_of(dtype); }
  Row part(int64_t start, int64_t count) const { return {address(start), dtype, std::min(count, size - start)}; }

  INLINE Row as(Dtype constant) const { return {data, constant, size}; }

  // Starts to bring the row into the L2 cache.
  INLINE void prefetch() const {
    for (const char* line = data; line < address(size); line += 64) __builtin_prefetch(line, 0, 2);
  }

  // A vector's worth of bytes from `at`, for the last values of the row.
  INLINE Words padded(int64_t at) const {
    return read_some(address(at), std::max<int64_t>(0, size - at) * size_of(dtype));
  }

  INLINE Floats load(int64_t at) const {
    if (at + kLanes <= size) return load_floats(dtype, address(at));
    const Words bytes = padded(at);
    return load_floats(dtype, &bytes);
  }

  INLINE void store(int64_t at, Floats x) const {
    if (at + kLanes <= size) return store_floats(dtype, address(at), x);
    Words bytes = {};
    store_floats(dtype, &bytes, x);
    write_some(address(at), (size - at) * size_of(dtype), bytes);
  }
};

INLINE int64_t bytes_per_row(const Matrix& matrix) { return matrix.stride * size_of(matrix.dtype); }

INLINE Row row_of(const Matrix& matrix, int64_t index = 0) {
  return {static_cast<char*>(matrix.data) + index * bytes_per_row(matrix), matrix.dtype, matrix.columns};
}
