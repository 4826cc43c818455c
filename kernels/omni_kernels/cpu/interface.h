// The library's interface: C functions of plain structs, with references passed as pointers.
// interface.py mirrors these structs, and native.py checks the shapes before each call.
#pragma once

#include <cstdint>

enum class Dtype : int64_t { kFloat32, kBFloat16, kFloat16, kInt8 };
enum class Status : int32_t { kOk, kOutOfMemory, kOutOfRange };

// The values of a row are contiguous. A vector is a matrix of one row, and an absent tensor has no data.
struct Matrix {
  void* data;
  Dtype dtype;
  int64_t rows;
  int64_t columns;
  int64_t stride;  // from one row to the next, in values
};

struct Linear {
  Matrix weight;  // [outputs, inputs]
  Matrix scale;   // [outputs], for int8 weights
  Matrix bias;    // [outputs]
};

// A convolution over channels-last frames, with a stride of one. It is padded in space but not in time.
struct Convolution {
  int64_t frames, height, width;  // of each video in the input
  int64_t time_taps, side, padding;
  int64_t stored_time_taps;  // The weight may have more, and then its last ones are used.
};

// K or V, as [tokens, kv_heads * head_dim]. With pages, the tokens are the slots of the whole pool.
struct KeysAndValues {
  Matrix keys;
  Matrix values;
};

// The sequences of a pass, a row each.
// With a prefix, the page size is 0, and a row is: start, length, prefix start, prefix length.
// With recurrent states, it is 0 too, and a row is: start, length, slot, and whether it starts from zeros.
// With pages, a row is: start, length, first position, context, block, and then the numbers of its pages.
struct SequenceTable {
  const int32_t* entries;
  int64_t rows;
  int64_t stride;
  int64_t page_size;
};

struct Rope {
  Matrix cos;  // [tokens, pairs]
  Matrix sin;
};

struct DeltaRule {
  Matrix qkv;             // [tokens, 2 * key_heads * key_dim + heads * value_dim]
  Matrix a, b;            // [tokens, heads]
  Matrix a_log, dt_bias;  // [heads]
  Matrix states;          // float32 [slots, heads * key_dim * value_dim]
  int64_t key_heads, key_dim, value_dim;
};

struct DecoderLayer {
  Matrix input_norm, q_norm, k_norm, mlp_norm;
  Linear q, k, v, o, gate, up, down;  // Without a gate, the activation is relu squared.
  KeysAndValues stored;               // the prefix, or the pages
  double eps;
};

#pragma GCC visibility push(default)
extern "C" {

// out = up(x), or silu(gate(x)) * up(x) if there is a gate. `quantize_input` rounds each token to int8 first.
Status omni_linear(const Matrix& x, const Linear& up, const Linear* gate, bool quantize_input, const Matrix& out,
                   int threads);

// x: [pixels, inputs]; out: [pixels, outputs]; the weight's rows are [inputs, stored_time_taps, side, side].
Status omni_convolution(const Matrix& x, const Linear& filter, const Convolution& shape, const Matrix& out,
                        int threads);

// `stored` is the prefix or the pages. With pages, `own` and `causal` are not read.
Status omni_attention(const Matrix& q, const KeysAndValues& own, const KeysAndValues& stored,
                      const SequenceTable& table, int64_t head_dim, bool causal, const Matrix& out, int threads);

// out = norm(x) * weight, or norm(x) * (1 + weight) if it is zero-centered.
// With a residual, total = x + residual, and that is what is normalized.
Status omni_rms_norm(const Matrix& x, const Matrix& residual, const Matrix& weight, bool zero_centered, double eps,
                     const Matrix& out, const Matrix& total, int threads);

// x: [tokens, heads * head_dim]. Each head is normalized if there is a weight, and then rotated. `out` may be x.
Status omni_norm_rope(const Matrix& x, const Matrix& weight, bool zero_centered, const Rope& rope, int64_t head_dim,
                      double eps, const Matrix& out, int threads);

// x: [tokens, channels]; weight: [channels * taps]; states: [slots, (taps - 1) * channels], which are updated.
Status omni_causal_conv(const Matrix& x, const Matrix& weight, const Matrix& states, const SequenceTable& table,
                        const Matrix& out, int threads);

// out: [tokens, heads * value_dim]. The states are updated.
Status omni_delta_rule(const DeltaRule& rule, const SequenceTable& table, const Matrix& out, int threads);

// Whole layers. The hidden states are stream + update, before and after. With pages, each stores its K/V in them, and
// with a prefix it is not causal.
Status omni_decoder_layers(const Matrix& stream, const Matrix& update, const DecoderLayer* layers, int64_t count,
                           const Rope& rope, const SequenceTable& table, bool quantize_inputs, int threads);
}
#pragma GCC visibility pop
