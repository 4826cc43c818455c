// Attention for a few queries, as in decoding. They would leave the tile's lanes empty, so here a head's channels fill
// the lanes, and K and V are read once, where they lie.
#pragma once

#include <limits>

#include "sequence.h"
#include "threads.h"

constexpr int64_t kFewQueries = 8;

class DecodeAttention {
 public:
  DecodeAttention(const Head& head, Range queries)
      : head_(head), queries_(queries), vectors_(ceil_div(head.dim(), kLanes)) {}

  void run() {
    static thread_local Buffer buffer;
    scaled_queries_ = buffer.reserve<Floats>((2 * queries_.size + 2 * kLanes) * vectors_);
    mixed_ = scaled_queries_ + queries_.size * vectors_;
    keys_ = mixed_ + queries_.size * vectors_;
    values_ = keys_ + kLanes * vectors_;

    for (int64_t query = 0; query < queries_.size; query++) begin(query);
    const int64_t keys = visible_[queries_.size - 1];
    for (int64_t start = 0; start < keys; start += kLanes) {
      widen({start, std::min<int64_t>(kLanes, keys - start)});
      for (int64_t query = 0; query < queries_.size; query++) absorb(query, start);
    }
    for (int64_t query = 0; query < queries_.size; query++) write_output(query);
  }

 private:
  void begin(int64_t query) {
    const Row row = head_.query(queries_.start + query);
    for (int64_t i = 0; i < vectors_; i++) {
      scaled_queries_[query * vectors_ + i] = row.load(i * kLanes) * head_.scale();
      mixed_[query * vectors_ + i] = Floats{};
    }
    visible_[query] = head_.visible(queries_.start + query);
    peaks_[query] = std::numeric_limits<float>::lowest();
    totals_[query] = Floats{};
  }

  // Past the block's end, its last key is repeated, and gets no weight.
  void widen(Range block) {
    for (int64_t key = 0; key < kLanes; key++) {
      const int64_t position = block.start + std::min(key, block.size - 1);
      const Row k = head_.key(position), v = head_.value(position);
      for (int64_t i = 0; i < vectors_; i++) {
        keys_[i * kLanes + key] = k.load(i * kLanes);
        values_[i * kLanes + key] = v.load(i * kLanes);
      }
    }
  }

  // A lane for each of the block's keys.
  Floats scores_of(int64_t query, int64_t start) const {
    Floats products[kLanes] = {};
    for (int64_t i = 0; i < vectors_; i++) {
      const Floats channels = scaled_queries_[query * vectors_ + i];
      UNROLLED (int key = 0; key < kLanes; key++) products[key] += channels * keys_[i * kLanes + key];
    }
    Ints keys = {};
    UNROLLED (int key = 0; key < kLanes; key++) keys[key] = key;
    const int32_t count = visible_[query] - start;
    return keys < count ? sums_of(products) : broadcast(-std::numeric_limits<float>::infinity());
  }

  void absorb(int64_t query, int64_t start) {
    const Floats scores = scores_of(query, start);
    const float peak = std::max(peaks_[query], largest_of(scores));
    const Floats decay = power_of_two(broadcast(peaks_[query] - peak));
    const Floats weights = power_of_two(scores - peak);
    peaks_[query] = peak;
    totals_[query] = totals_[query] * decay + weights;

    for (int64_t i = 0; i < vectors_; i++) {
      Floats sum = {};
      UNROLLED (int key = 0; key < kLanes; key++) sum += weights[key] * values_[i * kLanes + key];
      mixed_[query * vectors_ + i] = mixed_[query * vectors_ + i] * decay + sum;
    }
  }

  void write_output(int64_t query) const {
    const Row row = head_.output(queries_.start + query);
    const float total = sum_of(totals_[query]);
    for (int64_t i = 0; i < vectors_; i++) row.store(i * kLanes, mixed_[query * vectors_ + i] / total);
  }

  const Head& head_;
  const Range queries_;
  const int64_t vectors_;  // in a head
  int64_t visible_[kFewQueries];
  float peaks_[kFewQueries];
  Floats totals_[kFewQueries];
  Floats* scaled_queries_ = nullptr;  // [queries][vectors]
  Floats* mixed_ = nullptr;           // [queries][vectors]
  Floats* keys_ = nullptr;            // [vectors][kLanes keys]
  Floats* values_ = nullptr;          // [vectors][kLanes keys]
};
