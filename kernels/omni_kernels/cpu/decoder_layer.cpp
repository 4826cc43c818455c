// Decoder layers in one call: the other kernels, in the order of fused.py.
#include "projection.h"
#include "sequence.h"

namespace {

void require_ok(Status status) {
  if (status == Status::kOutOfMemory) throw std::bad_alloc();
  require(status == Status::kOk);
}

struct LayerPass {
  const Matrix& stream;
  const Matrix& update;
  const DecoderLayer& layer;
  const Rope& rope;
  const SequenceTable& table;
  const bool quantize_inputs;
  const int threads;
  Buffer normed_buffer = {}, quantized_buffer = {};

  void attention() {
    const int64_t head_dim = 2 * rope.cos.columns, kv_width = layer.stored.keys.columns;
    require(layer.q.weight.rows % kv_width == 0 && kv_width % head_dim == 0);
    Buffer buffers[4];
    const Matrix q = activations(buffers[0], layer.q.weight.rows), mixed = activations(buffers[1], q.columns);
    const Matrix k = activations(buffers[2], kv_width), v = activations(buffers[3], kv_width);

    const Input normed = add_and_normalize(layer.input_norm);
    project(normed, {{&layer.q}, Activation::kNone, q}, threads);
    project(normed, {{&layer.k}, Activation::kNone, k}, threads);
    project(normed, {{&layer.v}, Activation::kNone, v}, threads);
    require_ok(omni_norm_rope(q, layer.q_norm, false, rope, head_dim, layer.eps, q, threads));
    require_ok(omni_norm_rope(k, layer.k_norm, false, rope, head_dim, layer.eps, k, threads));
    if (table.page_size) store_in_pages({k, v});
    require_ok(omni_attention(q, {k, v}, layer.stored, table, head_dim, false, mixed, threads));
    project(input_of(mixed), {{&layer.o}, Activation::kNone, update}, threads);
  }

  void mlp() {
    Buffer buffer;
    const Matrix inner = activations(buffer, layer.up.weight.rows);
    const Activation activation = layer.gate.weight.data ? Activation::kGatedSilu : Activation::kReluSquared;
    project(add_and_normalize(layer.mlp_norm), {{&layer.up, &layer.gate}, activation, inner}, threads);
    project(input_of(inner), {{&layer.down}, Activation::kNone, update}, threads);
  }

  Matrix activations(Buffer& buffer, int64_t width) const { return buffer.matrix(stream.dtype, stream.rows, width); }

  Input input_of(const Matrix& x) { return quantize_inputs ? quantize(x, quantized_buffer, threads) : Input{x}; }

  Input add_and_normalize(const Matrix& weight) {
    const Matrix normed = activations(normed_buffer, stream.columns);
    require_ok(omni_rms_norm(update, stream, weight, false, layer.eps, normed, stream, threads));
    return input_of(normed);
  }

  void store_in_pages(const KeysAndValues& own) const {
    const auto& [keys, values] = layer.stored;
    for (const Sequence& sequence : paged_sequences(table, stream.rows, keys.rows)) {
      for (int64_t i = 0; i < sequence.length; i++) {
        const int64_t token = sequence.start + i, slot = sequence.slot(sequence.first + i, table.page_size);
        std::memcpy(row_of(keys, slot).data, row_of(own.keys, token).data, bytes_per_row(own.keys));
        std::memcpy(row_of(values, slot).data, row_of(own.values, token).data, bytes_per_row(own.values));
      }
    }
  }
};

}  // namespace

Status omni_decoder_layers(const Matrix& stream, const Matrix& update, const DecoderLayer* layers, int64_t count,
                           const Rope& rope, const SequenceTable& table, bool quantize_inputs, int threads) {
  const auto run_layers = [&] {
    for (int64_t index = 0; index < count; index++) {
      LayerPass pass = {stream, update, layers[index], rope, table, quantize_inputs, threads};
      pass.attention();
      pass.mlp();
    }
  };
  Status status = Status::kOk;
  Team::lead(threads, [&] { status = status_of(run_layers); });
  return status;
}
