// Convolution as a matmul whose tokens are output pixels. Their patches are gathered straight into the panels, in the
// weight's own order of [channels][time][height][width]. So neither the weight nor the video is laid out again.
#include "matmul.h"

namespace {

constexpr int64_t kMostTaps = 27;

template <class A>
class PatchSource {
 public:
  const Input& x;

  PatchSource(const Input& input, const Convolution& shape)
      : x(input),
        shape_(shape),
        taps_(shape.time_taps * shape.side * shape.side),
        stored_taps_(shape.stored_time_taps * shape.side * shape.side) {}

  int64_t inputs() const { return x.values.columns * taps_; }
  int64_t block_inputs() const { return kBlockWords * A::kValuesPerWord / (kLanes * taps_) * kLanes * taps_; }

  void pack(Range tokens, Range inputs, Words* column) const {
    char* pixels[kMostTaps][kLanes];
    for (int64_t i = 0; i < kLanes; i++) find_patch(tokens.start + std::min(i, tokens.size - 1), pixels, i);

    for (int64_t channel = inputs.start / taps_; channel * taps_ < inputs.start + inputs.size; channel += kLanes) {
      Floats values[kLanes * kMostTaps];  // [channels][taps]
      with_constant(x.values.dtype, [&](Dtype dtype) INLINED { gather(pixels, dtype, channel, values); });
      for (int64_t at = 0; at < kLanes * taps_; at += A::kValuesPerWord) {
        *column = A::join(values + at);
        column += kPanelVectors;
      }
    }
  }

  char* stored(const Matrix& weight, int64_t output, Range inputs) const {
    return row_of(weight, output).address(inputs.start / taps_ * stored_taps_);
  }

  // An image, or a video's first frames, meet only the last taps of each channel. Those are then copied together.
  Matrix weights(const Matrix& weight, Range outputs, Range inputs) const {
    if (taps_ == stored_taps_) {
      return {stored(weight, outputs.start, inputs), weight.dtype, outputs.size, inputs.size, weight.stride};
    }
    static thread_local Buffer buffer;
    const Matrix used = buffer.matrix(weight.dtype, outputs.size, inputs.size);
    const int64_t used_bytes = taps_ * size_of(weight.dtype), stored_bytes = stored_taps_ * size_of(weight.dtype);
    for (int64_t i = 0; i < outputs.size; i++) {
      const char* from = stored(weight, outputs.start + i, inputs) + stored_bytes - used_bytes;
      const Row row = row_of(used, i);
      for (char* to = row.data; to < row.address(row.size); to += used_bytes, from += stored_bytes) {
        std::memcpy(to, from, used_bytes);
      }
    }
    return used;
  }

 private:
  // Sets pixels[tap][lane] to the input pixel that each tap of this output pixel meets, or to null in the padding.
  void find_patch(int64_t token, char* (&pixels)[kMostTaps][kLanes], int64_t lane) const {
    const auto& [frames, height, width, time_taps, side, padding, stored_time_taps] = shape_;
    const int64_t out_frames = frames - time_taps + 1;
    const int64_t out_height = height + 2 * padding - side + 1, out_width = width + 2 * padding - side + 1;
    const int64_t out_frame = token / (out_height * out_width);  // counted over all videos
    const int64_t first_frame = out_frame / out_frames * frames + out_frame % out_frames;
    const int64_t top = token / out_width % out_height - padding, left = token % out_width - padding;

    int64_t tap = 0;
    for (int64_t frame = first_frame; frame < first_frame + time_taps; frame++) {
      for (int64_t row = top; row < top + side; row++) {
        for (int64_t column = left; column < left + side; column++) {
          const bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
          pixels[tap++][lane] = is_inside ? row_of(x.values, (frame * height + row) * width + column).data : nullptr;
        }
      }
    }
  }

  // Transposes kLanes channels of each tap's pixels.
  INLINE void gather(char* const (&pixels)[kMostTaps][kLanes], Dtype dtype, int64_t channel, Floats* values) const {
    const int64_t channels = x.values.columns, taps = taps_;
    for (int64_t tap = 0; tap < taps; tap++) {
      Words square[kLanes];
      UNROLLED (int i = 0; i < kLanes; i++) {
        square[i] = pixels[tap][i] ? (Words)Row{pixels[tap][i], dtype, channels}.load(channel) : Words{};
      }
      transpose(square);
      UNROLLED (int i = 0; i < kLanes; i++) values[i * taps + tap] = (Floats)square[i];
    }
  }

  const Convolution& shape_;
  const int64_t taps_, stored_taps_;
};

}  // namespace

Status omni_convolution(const Matrix& x, const Linear& filter, const Convolution& shape, const Matrix& out,
                        int threads) {
  if (shape.time_taps * shape.side * shape.side > kMostTaps) return Status::kOutOfRange;
  return status_of([&] {
    with_arithmetic(x.dtype, [&](auto arithmetic) {
      using A = decltype(arithmetic);
      matmul<A>(PatchSource<A>({x}, shape), {{&filter}, Activation::kNone, out}, threads);
    });
  });
}
