// What the cores can do at best: the tile's own multiply-add with no memory, and reading memory with no arithmetic.
#include "threads.h"
#include "tile.h"

namespace {

// Returns the operations that it did.
template <class A>
int64_t multiply_add_loop(int64_t rounds, const void* operands) {
  constexpr int kSums = kTileRows * kPanelVectors;
  typename A::Sum sums[kSums] = {};
  Words w = read<Words>(operands), x = read<Words>(static_cast<const Words*>(operands) + 1);
  for (int64_t round = 0; round < rounds; round++) {
    UNROLLED (int i = 0; i < kSums; i++) {
      asm volatile("" : "+v"(w), "+v"(sums[i]));  // The compiler must not see that all the products are the same.
      sums[i] = A::multiply_add(sums[i], w, x);
    }
  }
  return 2 * rounds * kSums * kValuesPerVector<A>;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int64_t multiply_add(Dtype dtype, int64_t rounds, const void* operands, int threads) {
  std::atomic<int64_t> operations = 0;
  parallel_for(threads, threads, [&](int64_t) {
    const auto loop = [&](auto arithmetic) { operations += multiply_add_loop<decltype(arithmetic)>(rounds, operands); };
    if (dtype == Dtype::kInt8) return loop(Int8Arithmetic{});
    with_arithmetic(dtype, loop);
  });
  return operations;
}

// Each thread reads its share as four streams, which is faster than one.
int32_t read_memory(const char* data, int64_t bytes, int threads) {
  constexpr int kStreams = 4;
  const int64_t run = bytes / (threads * kStreams * sizeof(Words));
  std::atomic<int32_t> total = 0;
  parallel_for(threads, threads, [&](int64_t thread) {
    Words sum = {};
    for (int64_t at = 0; at < run; at++) {
      UNROLLED (int stream = 0; stream < kStreams; stream++) {
        const char* from = data + ((thread * kStreams + stream) * run + at) * sizeof(Words);
        __builtin_prefetch(from + 1024);
        sum += read<Words>(from);
      }
    }
    total += sum_of((Ints)sum);
  });
  return total;
}
}
#pragma GCC visibility pop
