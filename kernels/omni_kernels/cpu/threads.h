// Runs jobs on torch's threads, and gives each thread its scratch memory.
#pragma once

#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <stdexcept>

#include "rows.h"

// The library is not linked to OpenMP. The loader takes this from the runtime that torch loaded, so there is one pool.
extern "C" void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags);

// Calls job(0) to job(count - 1). A thread takes the next one when it is free, so a slow core holds up no other.
template <class Job>
void parallel_for(int64_t count, int threads, const Job& job) {
  std::atomic<int64_t> next = 0;
  std::atomic<bool> is_out_of_memory = false;
  auto work = [&] {
    try {
      for (int64_t index = next++; index < count; index = next++) job(index);
    } catch (const std::bad_alloc&) {
      is_out_of_memory = true;
    }
  };
  if (threads == 1 || count <= 1) {
    work();
  } else {  // Asking for fewer threads than torch does would make the runtime end the spare ones.
    GOMP_parallel([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work, threads, 0);
  }
  if (is_out_of_memory) throw std::bad_alloc();
}

// Calls job(row) for each row, in runs that are long enough to be worth another thread.
template <class Job>
void for_each_row(const Matrix& matrix, int threads, const Job& job) {
  constexpr int64_t kValuesPerJob = 1 << 15;
  const int64_t run = ceil_div(kValuesPerJob, matrix.columns);
  parallel_for(ceil_div(matrix.rows, run), threads, [&](int64_t index) {
    for (int64_t row = index * run; row < std::min(matrix.rows, (index + 1) * run); row++) job(row);
  });
}

inline void require(bool is_in_range) {
  if (!is_in_range) throw std::out_of_range("A kernel would reach past a tensor.");
}

// No exception may cross the C interface.
template <class Kernel>
Status status_of(const Kernel& kernel) {
  try {
    kernel();
    return Status::kOk;
  } catch (const std::bad_alloc&) {
    return Status::kOutOfMemory;
  } catch (const std::out_of_range&) {
    return Status::kOutOfRange;
  }
}

// Uninitialized, aligned memory. A thread_local one is reused by later calls, which spares them the page faults.
class Buffer {
 public:
  template <class T>
  T* reserve(int64_t count) {
    const int64_t bytes = round_up(count * sizeof(T), 64);
    if (bytes > bytes_) {
      bytes_ = 0;
      memory_.reset(std::aligned_alloc(64, bytes));
      if (!memory_) throw std::bad_alloc();
      bytes_ = bytes;
    }
    return static_cast<T*>(memory_.get());
  }

  Matrix matrix(Dtype dtype, int64_t rows, int64_t columns) {
    return {reserve<char>(rows * columns * size_of(dtype)), dtype, rows, columns, columns};
  }

 private:
  std::unique_ptr<void, void (*)(void*)> memory_{nullptr, std::free};
  int64_t bytes_ = 0;
};
