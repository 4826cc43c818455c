// Flash attention on the tile. Queries fill the lanes, so the softmax runs down the columns and never crosses lanes.
//
// For each block of keys: scores[keys, queries] = K @ Q, and then mixed[dim, queries] += V.T @ softmax(scores).
#pragma once

#include <limits>

#include "sequence.h"
#include "threads.h"

constexpr int64_t kBlockKeys = 192;    // a multiple of kTileRows, and of the values in a vector of words
constexpr int64_t kJobQueries = 1024;  // share one transposition of V.

template <class A>
class FlashAttention {
 public:
  FlashAttention(const Head& head, Range queries)
      : head_(head), queries_(queries), depth_(words_for<A>(head.dim())), padded_dim_(round_up(head.dim(), kLanes)) {}

  void run() {
    const Dtype dtype = head_.query(0).dtype;
    reserve();
    pack_queries();
    const int64_t keys = visible(queries_.size - 1);
    for (int64_t start = 0; start < keys; start += kBlockKeys) {
      const Range block = {start, std::min(kBlockKeys, keys - start)};
      copy_keys(block);
      with_constant(dtype, [&](Dtype constant) INLINED { transpose_values(block, constant); });
      upcoming_ = {start + block.size, std::min(kBlockKeys, keys - start - block.size)};
      for (int64_t query = 0; query < queries_.size; query += kPanelTokens) absorb(query, block);
    }
    with_constant(dtype, [&](Dtype constant) INLINED { write_outputs(constant); });
  }

 private:
  static constexpr int64_t kValueVectors = kBlockKeys / kValuesPerVector<A>;  // in a row of V.T
  static constexpr float kHidden = -std::numeric_limits<float>::infinity();

  // The running softmax of a panel of queries. A peak is subtracted from the scores, and may lag behind their maximum.
  struct Softmax {
    Floats peaks[kPanelVectors];
    Floats totals[kPanelVectors];
  };

  int64_t last_or(int64_t query) const { return std::min(query, queries_.size - 1); }
  int64_t visible(int64_t query) const { return head_.visible(queries_.start + last_or(query)); }
  int64_t key_vectors() const { return ceil_div(depth_, kLanes); }

  // The column of panels that holds a query. The queries and the mixed values both have `padded_dim_` rows.
  Words* column(Words* panels, int64_t query) const {
    return panels + query / kPanelTokens * padded_dim_ * kPanelVectors + query % kPanelTokens / kLanes;
  }

  void reserve() {
    static thread_local Buffer buffers[5];
    const int64_t panels_size = ceil_div(queries_.size, kPanelTokens) * padded_dim_ * kPanelVectors;
    packed_queries_ = buffers[0].reserve<Words>(panels_size);
    mixed_ = buffers[1].reserve<Words>(panels_size);
    keys_ = buffers[2].reserve<Words>(kBlockKeys * key_vectors());
    values_ = buffers[3].reserve<Words>(padded_dim_ * kValueVectors);
    scores_ = buffers[4].reserve<Words>(kBlockKeys * kPanelVectors);
  }

  void pack_queries() {
    for (int64_t query = 0; query < queries_.size; query += kLanes) {
      Row rows[kLanes];  // Spare lanes repeat the last query.
      for (int64_t i = 0; i < kLanes; i++) rows[i] = head_.query(queries_.start + last_or(query + i));
      pack_column<A>(rows, depth_, column(packed_queries_, query));
    }
  }

  void copy_keys(Range block) {
    for (int64_t key = 0; key < block.size; key++) {
      copy_as_words<A>(head_.key(block.start + key), keys_ + key * key_vectors());
    }
  }

  // A word of V.T holds one channel of consecutive keys.
  INLINE void transpose_values(Range block, Dtype dtype) {
    const int64_t dim = head_.dim();
    Words* const transposed = values_;
    for (int64_t first = 0; first < block.size; first += kValuesPerVector<A>) {
      char* rows[kLanes][A::kValuesPerWord];  // Past the block they repeat its last row, and get no weight.
      for (int64_t i = 0; i < kValuesPerVector<A>; i++) {
        rows[i / A::kValuesPerWord][i % A::kValuesPerWord] =
            head_.value(block.start + std::min(first + i, block.size - 1)).data;
      }
      for (int64_t at = 0; at < padded_dim_; at += kLanes) {
        Words square[kLanes];
        UNROLLED (int i = 0; i < kLanes; i++) {
          Floats values[A::kValuesPerWord];
          UNROLLED (int j = 0; j < A::kValuesPerWord; j++) values[j] = Row{rows[i][j], dtype, dim}.load(at);
          square[i] = A::join(values);
        }
        transpose(square);
        Words* to = transposed + at * kValueVectors + first / kValuesPerVector<A>;
        UNROLLED (int i = 0; i < kLanes; i++) to[i * kValueVectors] = square[i];
      }
    }
  }

  // Folds a block of keys into the panel of queries that starts at `query`.
  void absorb(int64_t query, Range block) {
    const int64_t keys = std::min(block.size, visible(query + kPanelTokens - 1) - block.start);
    if (keys <= 0) return;
    const int64_t vectors = std::min<int64_t>(kPanelVectors, ceil_div(queries_.size - query, kLanes));
    multiply(keys_, key_vectors(), keys, column(packed_queries_, query), vectors, depth_, scores_, false);
    for (int64_t j = 0; j < vectors; j++) hide(query + j * kLanes, {block.start, keys}, scores_ + j);
    Softmax& softmax = softmaxes_[query / kPanelTokens];
    raise_peaks(softmax, {block.start, keys}, vectors, column(mixed_, query));
    to_weights(softmax, keys);
    multiply(values_, kValueVectors, head_.dim(), scores_, vectors, words_for<A>(keys), column(mixed_, query),
             block.start > 0);
  }

  void multiply(const Words* left, int64_t row_vectors, int64_t rows, const Words* panel, int64_t vectors,
                int64_t depth, Words* sums, bool accumulate) {
    const WordRows weights = {reinterpret_cast<const char*>(left), row_vectors * kLanes * 4};
    for (int64_t row = 0; row < rows; row += kTileRows) {
      tile_of<A>(rows - row, vectors, weights.from(row), panel, depth, sums + row * kPanelVectors, accumulate,
                 WordRows{});
      prefetch_a_key();
    }
  }

  // The next block arrives from memory while this one is multiplied.
  void prefetch_a_key() {
    if (upcoming_.size == 0) return;
    head_.key(upcoming_.start).prefetch();
    head_.value(upcoming_.start).prefetch();
    upcoming_ = {upcoming_.start + 1, upcoming_.size - 1};
  }

  // Masks a column of scores. Only the keys that the first query does not see need it, and those that fill a word.
  void hide(int64_t query, Range keys, Words* scores) const {
    const int64_t end = round_up(keys.size, A::kValuesPerWord);
    const int64_t first_hidden = std::clamp<int64_t>(visible(query) - keys.start, 0, keys.size);
    if (first_hidden == end) return;
    Ints counts = {};
    for (int i = 0; i < kLanes; i++) counts[i] = std::min(keys.size, visible(query + i) - keys.start);
    for (int32_t key = first_hidden; key < end; key++) {
      Words& score = scores[key * kPanelVectors];
      score = key < counts ? score : (Words)broadcast(kHidden);
    }
  }

  // Rescaling what was mixed before is costly, so the peaks stay until a weight would be more than 2 ** kMostLag.
  void raise_peaks(Softmax& softmax, Range keys, int64_t vectors, Words* mixed) const {
    constexpr float kMostLag = 8;
    Floats peaks[kPanelVectors];  // They start finite, so that hidden keys give 0 and not NaN.
    UNROLLED (int j = 0; j < kPanelVectors; j++) {
      peaks[j] = keys.start ? softmax.peaks[j] : broadcast(std::numeric_limits<float>::lowest());
    }
    for (const Words* row = scores_; row < scores_ + keys.size * kPanelVectors; row += kPanelVectors) {
      UNROLLED (int j = 0; j < kPanelVectors; j++) peaks[j] = maximum((Floats)row[j], peaks[j]);
    }

    UNROLLED (int j = 0; j < kPanelVectors; j++) {
      if (keys.start == 0) {
        softmax.peaks[j] = peaks[j];
        softmax.totals[j] = Floats{};
      } else if (j < vectors && largest_of(peaks[j] - softmax.peaks[j]) * scale_ > kMostLag) {
        const Floats decay = power_of_two((softmax.peaks[j] - peaks[j]) * scale_);
        softmax.peaks[j] = peaks[j];
        softmax.totals[j] *= decay;
        for (int64_t i = 0; i < head_.dim(); i++) {
          mixed[i * kPanelVectors + j] = (Words)((Floats)mixed[i * kPanelVectors + j] * decay);
        }
      }
    }
  }

  // Turns the scores into words of softmax weights, in place. The panel's spare columns are never read again.
  void to_weights(Softmax& softmax, int64_t keys) const {
    const float scale = scale_;
    Words* const panel = scores_;
    Softmax running = softmax;  // Locals stay in registers, whatever is stored.
    for (int64_t word = 0; word < words_for<A>(keys); word++) {
      UNROLLED (int j = 0; j < kPanelVectors; j++) {
        Floats weights[A::kValuesPerWord];
        UNROLLED (int i = 0; i < A::kValuesPerWord; i++) {
          const Floats score = (Floats)panel[(word * A::kValuesPerWord + i) * kPanelVectors + j];
          weights[i] = power_of_two<A::kValuesPerWord == 2>((score - running.peaks[j]) * scale);
          running.totals[j] += weights[i];
        }
        panel[word * kPanelVectors + j] = A::join(weights);
      }
    }
    softmax = running;
  }

  INLINE void write_outputs(Dtype dtype) {
    for (int64_t query = 0; query < queries_.size; query += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, queries_.size - query);
      const Floats inverse_totals = 1 / softmaxes_[query / kPanelTokens].totals[query % kPanelTokens / kLanes];
      Row rows[kLanes];
      for (int64_t i = 0; i < count; i++) rows[i] = head_.output(queries_.start + query + i);
      for (int64_t at = 0; at < padded_dim_; at += kLanes) {
        Words square[kLanes];
        const Words* mixed = column(mixed_, query) + at * kPanelVectors;
        UNROLLED (int i = 0; i < kLanes; i++) square[i] = (Words)((Floats)mixed[i * kPanelVectors] * inverse_totals);
        transpose(square);
        for (int64_t i = 0; i < count; i++) rows[i].as(dtype).store(at, (Floats)square[i]);
      }
    }
  }

  const Head& head_;
  const Range queries_;
  const int64_t depth_, padded_dim_;
  Range upcoming_ = {};  // keys that are not yet prefetched
  const float scale_ = head_.scale();
  Softmax softmaxes_[kJobQueries / kPanelTokens];
  Words* packed_queries_ = nullptr;  // panels of [words of a query]
  Words* mixed_ = nullptr;           // panels of [dim]
  Words* keys_ = nullptr;            // [keys][words of a key]
  Words* values_ = nullptr;          // [dim][words of keys]
  Words* scores_ = nullptr;          // one panel of [keys], and then of [words of keys]
};
