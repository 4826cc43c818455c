// Runs jobs on torch's threads, and gives each thread its scratch memory.
#pragma once

#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>
#include <new>
#include <stdexcept>
#include <thread>

#include "rows.h"

// The library is not linked to OpenMP. The loader takes this from the runtime that torch loaded, so there is one pool.
extern "C" void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags);

template <class Work>
void on_each_thread(int threads, Work& work) {
  // Asking for fewer threads than torch does would make the runtime end the spare ones.
  GOMP_parallel([](void* data) { (*static_cast<Work*>(data))(); }, &work, threads, 0);
}

// Keeps the threads awake through a series of short loops. Once a second Python thread has used OpenMP, its workers
// sleep between loops, and waking them takes as long as a small model's matmul.
class Team {
 public:
  inline static thread_local Team* led_here = nullptr;

  // Runs `kernels`, which may not throw, on this thread. The other threads join in each `parallel_for` of it.
  template <class Kernels>
  static void lead(int threads, const Kernels& kernels) {
    Team team;
    auto work = [&] {
      if (led_here != &team) return team.help();
      kernels();
      team.round_ = kDismissed;
    };
    led_here = &team;
    on_each_thread(threads, work);
    led_here = nullptr;
  }

  // It waits only for threads that have entered the loop, so one that has lost its core holds nothing up.
  void share(const std::function<void()>& loop) {
    loop_ = &loop;
    round_++;
    loop();
    loop_ = nullptr;
    spin_until([&] { return helping_ == 0; });
  }

 private:
  void help() {
    for (int64_t seen = 0; seen != kDismissed;) {
      spin_until([&] { return round_ != seen; });
      seen = round_;
      helping_++;
      if (const auto* loop = loop_.load()) (*loop)();
      helping_--;
    }
  }

  template <class Condition>
  static void spin_until(const Condition& is_met) {
    for (int64_t turns = 0; !is_met(); turns++) {
      if (turns < kTurnsBeforeYielding) {
        __builtin_ia32_pause();
      } else {
        std::this_thread::yield();
      }
    }
  }

  static constexpr int64_t kDismissed = -1, kTurnsBeforeYielding = 1000;
  std::atomic<const std::function<void()>*> loop_ = nullptr;
  std::atomic<int64_t> round_ = 0, helping_ = 0;
};

// Calls job(0) to job(count - 1). A thread takes the next one when it is free, so a slow core holds up no other.
template <class Job>
void parallel_for(int64_t count, int threads, const Job& job) {
  std::atomic<int64_t> next = 0;
  std::atomic<bool> is_out_of_memory = false;
  auto loop = [&] {
    try {
      for (int64_t index = next++; index < count; index = next++) job(index);
    } catch (const std::bad_alloc&) {
      is_out_of_memory = true;
    }
  };
  if (threads == 1 || count <= 1) {
    loop();
  } else if (Team::led_here) {
    Team::led_here->share(std::ref(loop));
  } else {
    on_each_thread(threads, loop);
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
