// The loops around the tile, for any source of activations: the rows of a matrix, or the patches of a video.
#pragma once

#include "projection.h"
#include "tile.h"

// A block of packed tokens stays in the L2 cache, and the weights stream past it, one tile's rows at a time.
constexpr int64_t kBlockTokens = 8 * kLanes;
constexpr int64_t kBlockWords = 512;
constexpr int64_t kChunkOutputs = 96;  // are finished together. It is a multiple of kTileRows and of kLanes.
constexpr int64_t kJobOutputs = 1152;  // share one packing of the tokens, which then costs a few percent at most.

// One job: some tokens times some outputs, over all inputs.
//
// A `Source` reads its `x`. It has `inputs()` values for each token, which it packs in blocks of `block_inputs()`, and
// it finds the matching part of a weight: `stored` is where that begins, and `weights` is a tile's rows of it.
template <class A, class Source>
class MatmulJob {
 public:
  MatmulJob(const Source& source, const Projection& projection, Range tokens, Range outputs)
      : source_(source), projection_(projection), tokens_(tokens), outputs_(outputs) {}

  void run() {
    static thread_local Buffer panel_buffer, sum_buffer;
    const int64_t panels = ceil_div(tokens_.size, kPanelTokens);
    const int64_t chunks = ceil_div(outputs_.size, kChunkOutputs);
    const int64_t chunk_size = panels * projection_.count() * kSumsSize;
    const bool is_one_block = source_.inputs() <= source_.block_inputs();  // Then the chunks reuse one place.
    panels_ = panel_buffer.reserve<Words>(panels * kPanelSize);
    Words* all_sums = sum_buffer.reserve<Words>(chunks * chunk_size);

    for (int64_t start = 0; start < source_.inputs(); start += source_.block_inputs()) {
      const Range inputs = {start, std::min(source_.block_inputs(), source_.inputs() - start)};
      pack(inputs);
      for (int64_t chunk = 0; chunk < chunks; chunk++) {
        const int64_t done = chunk * kChunkOutputs;
        const Range outputs = {outputs_.start + done, std::min(kChunkOutputs, outputs_.size - done)};
        Words* sums = all_sums + (is_one_block ? 0 : chunk * chunk_size);
        multiply(outputs, inputs, sums);
        if (inputs.start + inputs.size == source_.inputs()) finish(outputs, sums);
      }
    }
  }

 private:
  static constexpr int64_t kPanelSize = kBlockWords * kPanelVectors;
  static constexpr int64_t kSumsSize = kChunkOutputs * kPanelVectors;  // A chunk's sums are [panels][layers] of these.

  void pack(Range inputs) {
    for (int64_t token = 0; token < tokens_.size; token += kLanes) {
      Words* column = panels_ + token / kPanelTokens * kPanelSize + token % kPanelTokens / kLanes;
      source_.pack({tokens_.start + token, std::min<int64_t>(kLanes, tokens_.size - token)}, inputs, column);
    }
  }

  void multiply(Range outputs, Range inputs, Words* sums) {
    const int64_t depth = words_for<A>(inputs.size);
    const bool is_last_block = inputs.start + inputs.size == source_.inputs();
    int64_t prefetched = 0;
    for (int64_t row = 0; row < outputs.size; row += kTileRows) {
      const Range rows = {outputs.start + row, std::min<int64_t>(kTileRows, outputs.size - row)};
      for (int64_t layer = 0; layer < projection_.count(); layer++) {
        const Matrix& weight = projection_.layers[layer]->weight;
        const WordRows weights = as_words(source_.weights(weight, rows, inputs));
        WordRows upcoming = {source_.stored(weight, rows.start + kTileRows, inputs), bytes_per_row(weight)};
        for (int64_t panel = 0; panel * kPanelTokens < tokens_.size; panel++) {
          const int64_t vectors = ceil_div(tokens_.size - panel * kPanelTokens, kLanes);
          Words* own_sums = sums + (panel * projection_.count() + layer) * kSumsSize + row * kPanelVectors;
          tile_of<A>(rows.size, vectors, weights, panels_ + panel * kPanelSize, depth, own_sums, inputs.start > 0,
                     upcoming);
          upcoming.data = nullptr;
          if (is_last_block) prefetch_outputs(outputs, prefetched);
        }
      }
    }
  }

  // Weights in another form are converted, a tile's rows at a time. They stay in the L1 cache for all the panels.
  WordRows as_words(const Matrix& weights) {
    if (A::is_stored_as_words(weights.dtype) && weights.columns % A::kValuesPerWord == 0) {
      return {row_of(weights).data, bytes_per_row(weights)};
    }
    for (int64_t i = 0; i < weights.rows; i++) copy_as_words<A, true>(row_of(weights, i), converted_[i]);
    return {reinterpret_cast<const char*>(converted_), sizeof converted_[0]};
  }

  // The chunk's place in the output is fetched a few tokens after each tile, so that `finish` need not wait for it.
  void prefetch_outputs(Range outputs, int64_t& token) const {
    constexpr int64_t kTokensPerTile = kPanelTokens * kTileRows / kChunkOutputs;
    for (const int64_t end = std::min(tokens_.size, token + kTokensPerTile); token < end; token++) {
      row_of(projection_.out, tokens_.start + token).part(outputs.start, outputs.size).prefetch();
    }
  }

  void finish(Range outputs, const Words* sums) const {
    OutputFactors factors[kChunkOutputs / kLanes][2];
    for (int64_t output = 0; output < outputs.size; output += kLanes) {
      for (int64_t layer = 0; layer < projection_.count(); layer++) {
        factors[output / kLanes][layer] = OutputFactors::of(*projection_.layers[layer], outputs.start + output);
      }
    }
    for (int64_t token = 0; token < tokens_.size; token += kLanes) {
      const Range tokens = {tokens_.start + token, std::min<int64_t>(kLanes, tokens_.size - token)};
      const Words* panel = sums + token / kPanelTokens * projection_.count() * kSumsSize;
      for (int64_t output = 0; output < outputs.size; output += kLanes) {
        const Words* column = panel + output * kPanelVectors + token % kPanelTokens / kLanes;
        finish_square(column, factors[output / kLanes], tokens, outputs.start + output);
      }
    }
  }

  void finish_square(const Words* column, const OutputFactors* factors, Range tokens, int64_t output) const {
    const TokenFactors token_factors = TokenFactors::of(source_.x, tokens.start);
    const auto values = [&](int layer, int i) INLINED {
      return real_values<A>(column[layer * kSumsSize + i * kPanelVectors], token_factors, factors[layer].lane(i));
    };
    Words square[kLanes];
    if (projection_.activation == Activation::kGatedSilu) {
      UNROLLED (int i = 0; i < kLanes; i++) square[i] = (Words)(values(0, i) * silu(values(1, i)));
    } else if (projection_.activation == Activation::kReluSquared) {
      UNROLLED (int i = 0; i < kLanes; i++) square[i] = (Words)relu_squared(values(0, i));
    } else {
      UNROLLED (int i = 0; i < kLanes; i++) square[i] = (Words)values(0, i);
    }
    transpose(square);

    const Matrix out = projection_.out;
    with_constant(out.dtype, [&](Dtype dtype) INLINED {
      for (int64_t i = 0; i < tokens.size; i++) {
        row_of(out, tokens.start + i).as(dtype).store(output, (Floats)square[i]);
      }
    });
  }

  const Source& source_;
  const Projection& projection_;
  const Range tokens_, outputs_;
  Words* panels_ = nullptr;
  Words converted_[kTileRows][kBlockWords / kLanes + 1];  // The spare vector spreads the rows over the cache's sets.
};

template <class A, class Source>
void matmul(const Source& source, const Projection& projection, int threads) {
  constexpr int64_t kSmallestShared = 1 << 21;  // multiply-adds
  const int64_t tokens = projection.out.rows, outputs = projection.out.columns;
  if (tokens * outputs * source.inputs() < kSmallestShared) threads = 1;

  // With few jobs, the outputs are cut further until each thread gets as many as the others.
  const int64_t blocks = ceil_div(tokens, kBlockTokens);
  int64_t parts = ceil_div(outputs * projection.count(), kJobOutputs);
  while (blocks * parts % threads && blocks * parts < 16 * threads && parts < outputs / (2 * kLanes)) parts++;

  parallel_for(blocks * parts, threads, [&](int64_t job) {
    const Range own_tokens = Range::share(job / parts, blocks, tokens, kLanes);
    const Range own_outputs = Range::share(job % parts, parts, outputs, kLanes);
    MatmulJob<A, Source>(source, projection, own_tokens, own_outputs).run();
  });
}
