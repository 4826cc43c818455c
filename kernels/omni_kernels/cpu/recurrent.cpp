// The two ops of a gated DeltaNet. Each continues its sequences from their slots, and leaves the new states there.
#include <cmath>
#include <vector>

#include "threads.h"

namespace {

struct Run {
  int64_t start, length, slot;
  bool is_new;  // It starts from zeros, and its slot is not read.
};

// The rows of the table, without the padding.
std::vector<Run> runs_of(const SequenceTable& table, int64_t tokens, int64_t slots) {
  std::vector<Run> runs;
  for (int64_t row = 0; row < table.rows; row++) {
    const int32_t* entry = table.entries + row * table.stride;
    const Run run = {entry[0], entry[1], entry[2], entry[3] != 0};
    require(run.start >= 0 && run.length >= 0 && run.start + run.length <= tokens);
    require(run.slot >= 0 && run.slot < slots);
    if (run.length) runs.push_back(run);
  }
  return runs;
}

// The convolution of some neighbouring channels.
class ConvChannels {
 public:
  static constexpr int64_t kVectors = 32, kChannels = kVectors * kLanes;

  ConvChannels(const Matrix& x, const Matrix& weight, const Matrix& states, const Matrix& out, int64_t first)
      : x_(x), states_(states), out_(out), first_(first), taps_(weight.columns / x.columns), inputs_(taps_) {
    static thread_local Buffer buffer;
    weights_ = buffer.reserve<float>(taps_ * kChannels);
    const Row own = row_of(weight).part(first * taps_, kChannels * taps_);
    for (int64_t at = 0, channel = 0, tap = 0; channel < kChannels; at += kLanes) {
      const Floats values = at < own.size ? own.load(at) : Floats{};
      for (int lane = 0; lane < kLanes; lane++) {
        weights_[tap * kChannels + channel] = values[lane];
        if (++tap == taps_) tap = 0, channel++;
      }
    }
  }

  void convolve(const Run& run) {
    for (int64_t token = 0; token < run.length; token++) {
      for (int64_t tap = 0; tap < taps_; tap++) inputs_[tap] = input(run, token + tap);
      write_output(own_part(row_of(out_, run.start + token)));
    }
    for (int64_t index = 0; index < taps_ - 1; index++) {
      const Row from = input(run, run.length + index), to = stored(run, index);
      for (int64_t at = 0; at < to.size; at += kLanes) to.store(at, from.load(at));
    }
  }

 private:
  Row own_part(Row row) const { return row.part(first_, kChannels); }

  Row stored(const Run& run, int64_t index) const {
    return own_part(row_of(states_, run.slot).part(index * x_.columns, x_.columns));
  }

  // Counted from the oldest stored input. An empty row reads as zeros.
  Row input(const Run& run, int64_t index) const {
    if (index >= taps_ - 1) return own_part(row_of(x_, run.start + index - (taps_ - 1)));
    return run.is_new ? stored(run, index).part(0, 0) : stored(run, index);
  }

  void write_output(Row out) const {
    with_constant(out.dtype, [&](Dtype dtype) INLINED {
      for (int64_t at = 0; at < out.size; at += kLanes) {
        Floats sum = {};
        for (int64_t tap = 0; tap < taps_; tap++) {
          sum += inputs_[tap].as(dtype).load(at) * read<Floats>(weights_ + tap * kChannels + at);
        }
        out.as(dtype).store(at, silu(sum));
      }
    });
  }

  const Matrix &x_, &states_, &out_;
  const int64_t first_, taps_;
  std::vector<Row> inputs_;   // of one token, for each tap
  float* weights_ = nullptr;  // [taps][kChannels]
};

// The delta rule for one head of one sequence, a token at a time. That takes no more arithmetic than matmuls would.
// The matrix's columns are independent, so a strip of them stays in the L1 cache while a block of tokens goes by.
class DeltaHead {
 public:
  DeltaHead(const DeltaRule& rule, const Matrix& out, const Run& run, int64_t head)
      : rule_(rule), out_(out), run_(run), head_(head), strips_(ceil_div(rule.value_dim, kStripColumns)) {}

  void run() {
    static thread_local Buffer matrix_buffer, token_buffer;
    matrix_ = matrix_buffer.reserve<Floats>(strips_ * rule_.key_dim * kStrip);
    queries_ = token_buffer.reserve<float>(2 * kBlock * padded_key_dim());
    keys_ = queries_ + kBlock * padded_key_dim();

    for_each_vector([&](Row row, int64_t at, Floats& own) INLINED { own = run_.is_new ? Floats{} : row.load(at); });
    for (int64_t first = run_.start, end = first + run_.length; first < end; first += kBlock) {
      const int64_t count = std::min(kBlock, end - first);
      for (int64_t i = 0; i < count; i++) prepare(i, first + i);
      for (int64_t strip = 0; strip < strips_; strip++) {
        for (int64_t i = 0; i < count; i++) step(strip, i, first + i);
      }
    }
    for_each_vector([&](Row row, int64_t at, Floats& own) INLINED {
      if (at < row.size) row.store(at, own);
    });
  }

 private:
  static constexpr int64_t kBlock = 32, kStrip = 4, kStripColumns = kStrip * kLanes;
  static constexpr float kNormEps = 1e-6f;

  struct Gates {
    float decay, beta;
    float overlap;  // of the query with its own key
  };

  int64_t padded_key_dim() const { return round_up(rule_.key_dim, kLanes); }
  int64_t heads() const { return rule_.a.columns; }
  float own_value(const Matrix& matrix, int64_t row) const { return row_of(matrix, row).part(head_, 1).load(0)[0]; }

  // Pairs each vector of the slot's matrix with its place in the strips.
  template <class Visit>
  INLINE void for_each_vector(const Visit& visit) const {
    const Row state = row_of(rule_.states, run_.slot).as(Dtype::kFloat32);
    for (int64_t i = 0; i < rule_.key_dim; i++) {
      const Row row = state.part((head_ * rule_.key_dim + i) * rule_.value_dim, rule_.value_dim);
      for (int64_t strip = 0; strip < strips_; strip++) {
        Floats* own = matrix_ + (strip * rule_.key_dim + i) * kStrip;
        UNROLLED (int64_t j = 0; j < kStrip; j++) visit(row, strip * kStripColumns + j * kLanes, own[j]);
      }
    }
  }

  void prepare(int64_t i, int64_t token) {
    const int64_t dim = rule_.key_dim, key_head = head_ / (heads() / rule_.key_heads);
    const Row qkv = row_of(rule_.qkv, token);
    const Row q = qkv.part(key_head * dim, dim), k = qkv.part((rule_.key_heads + key_head) * dim, dim);
    const float q_scale = inverse_length(q) / std::sqrt(float(dim)), k_scale = inverse_length(k);
    Floats products = {};
    for (int64_t at = 0; at < dim; at += kLanes) {
      const Floats query = q.load(at) * q_scale, key = k.load(at) * k_scale;
      write(queries_ + i * padded_key_dim() + at, query);
      write(keys_ + i * padded_key_dim() + at, key);
      products += query * key;
    }
    const float g = -rate_ * softplus(own_value(rule_.a, token) + dt_bias_);
    gates_[i] = {std::exp(g), 1 / (1 + std::exp(-own_value(rule_.b, token))), sum_of(products)};
  }

  static float inverse_length(Row x) {
    Floats squares = {};
    for (int64_t at = 0; at < x.size; at += kLanes) squares += x.load(at) * x.load(at);
    return 1 / std::sqrt(sum_of(squares) + kNormEps);
  }

  static float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

  // The query reads the matrix together with the key, before the update, whose share is then added to its result.
  void step(int64_t strip, int64_t i, int64_t token) const {
    const int64_t key_dim = rule_.key_dim, value_dim = rule_.value_dim;
    const float *q = queries_ + i * padded_key_dim(), *k = keys_ + i * padded_key_dim();
    Floats* matrix = matrix_ + strip * key_dim * kStrip;
    Floats recalled[kStrip] = {}, answer[kStrip] = {}, correction[kStrip];
    for (int64_t row = 0; row < key_dim; row++) {
      UNROLLED (int64_t j = 0; j < kStrip; j++) {
        recalled[j] += k[row] * matrix[row * kStrip + j];
        answer[j] += q[row] * matrix[row * kStrip + j];
      }
    }

    const auto [decay, beta, overlap] = gates_[i];
    const Row v = row_of(rule_.qkv, token).part(2 * rule_.key_heads * key_dim + head_ * value_dim, value_dim);
    const Row out = row_of(out_, token).part(head_ * value_dim, value_dim);
    UNROLLED (int64_t j = 0; j < kStrip; j++) {
      const int64_t at = strip * kStripColumns + j * kLanes;
      correction[j] = beta * (v.load(at) - decay * recalled[j]);
      if (at < value_dim) out.store(at, decay * answer[j] + overlap * correction[j]);
    }

    for (int64_t row = 0; row < key_dim; row++) {
      const float key = k[row];
      UNROLLED (int64_t j = 0; j < kStrip; j++) {
        matrix[row * kStrip + j] = decay * matrix[row * kStrip + j] + key * correction[j];
      }
    }
  }

  const DeltaRule& rule_;
  const Matrix& out_;
  const Run run_;
  const int64_t head_, strips_;
  const float rate_ = std::exp(own_value(rule_.a_log, 0)), dt_bias_ = own_value(rule_.dt_bias, 0);
  Floats* matrix_ = nullptr;  // [strips][key_dim][kStrip]
  float* queries_ = nullptr;  // [kBlock][padded_key_dim]
  float* keys_ = nullptr;
  Gates gates_[kBlock];
};

}  // namespace

Status omni_causal_conv(const Matrix& x, const Matrix& weight, const Matrix& states, const SequenceTable& table,
                        const Matrix& out, int threads) {
  return status_of([&] {
    const std::vector<Run> runs = runs_of(table, x.rows, states.rows);
    parallel_for(ceil_div(x.columns, ConvChannels::kChannels), threads, [&](int64_t index) {
      ConvChannels channels(x, weight, states, out, index * ConvChannels::kChannels);
      for (const Run& run : runs) channels.convolve(run);
    });
  });
}

Status omni_delta_rule(const DeltaRule& rule, const SequenceTable& table, const Matrix& out, int threads) {
  return status_of([&] {
    const std::vector<Run> runs = runs_of(table, rule.qkv.rows, rule.states.rows);
    const int64_t heads = rule.a.columns;
    parallel_for(runs.size() * heads, threads,
                 [&](int64_t index) { DeltaHead(rule, out, runs[index / heads], index % heads).run(); });
  });
}
