#include "samebits/ops/conv/patches.h"

#include <cstring>

#include "samebits/base/checked.h"

namespace samebits {

namespace {

// Up to this size, whole 16-byte moves beat a call of memcpy.
constexpr int64_t kShortPiece = 192;

// Pieces go in ascending order, so what one writes past its end the next one overwrites.
void copy_pieces(const std::byte* from, int64_t from_step, const std::byte* source_end,
                 int64_t bytes, int64_t count, std::byte* to, int64_t to_step) {
  const int64_t whole = round_up(bytes, kPatchSlack);
  if (bytes > kShortPiece || source_end - from < (count - 1) * from_step + whole) {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_step, from + i * from_step, bytes);
    }
    return;
  }
  for (int64_t at = 0; at < whole; at += kPatchSlack) {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_step + at, from + i * from_step + at, kPatchSlack);
    }
  }
}

}  // namespace

void gather_patches(const Window& window, int64_t begin, int64_t end, const PixelSource& source,
                    FunctionRef<int(int64_t)> padding_of, std::byte* rows, int64_t row_stride) {
  const int64_t taps = window.taps();
  const int64_t sample_pixels = window.output_pixels();
  window.for_each_run(begin, end, [&](const WindowRun& run) {
    for (int64_t tap = 0, next = 1; tap < taps; tap = next++) {
      const int64_t pixel = run.taps[tap];
      const auto joins = [&](int64_t other) {
        return pixel < 0 ? run.taps[other] < 0
                         : source.bytes == source.stride && run.taps[other] == pixel + other - tap;
      };
      while (next < taps && joins(next)) {
        ++next;
      }
      std::byte* to = rows + (run.first - begin) * row_stride + tap * source.bytes;
      const int64_t bytes = (next - tap) * source.bytes;
      if (pixel >= 0) {
        copy_pieces(source.first + pixel * source.stride, run.step * source.stride, source.end,
                    bytes, run.count, to, row_stride);
        continue;
      }
      const int padding = padding_of(run.first / sample_pixels);
      for (int64_t i = 0; i < run.count; ++i) {
        std::memset(to + i * row_stride, padding, bytes);
      }
    }
  });
}

}  // namespace samebits
