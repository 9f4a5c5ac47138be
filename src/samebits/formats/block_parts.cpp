#include "samebits/formats/block_parts.h"

#include <cstring>

#include "samebits/base/half.h"

namespace samebits {

namespace {

// Calls move(Word(), element, the mask of the run's bits in each byte) for all of a run's elements.
// Opening a model reads every code, so they go eight at a time.
template <typename Move>
void for_each_word(const BitRun& run, Move move) {
  const uint64_t mask = 0x0101010101010101U * ((1U << run.bits) - 1);
  int at = 0;
  for (; at + 8 <= run.count; at += 8) {
    move(uint64_t(), at, mask);
  }
  for (; at < run.count; ++at) {
    move(uint8_t(), at, mask);
  }
}

// Adds the bits of `from` that `mask` selects after a shift to the right, shifted left, to `to`.
template <typename Word>
void move_bits(const uint8_t* from, int right, uint64_t mask, int left, uint8_t* to) {
  Word source;
  Word target;
  std::memcpy(&source, from, sizeof(Word));
  std::memcpy(&target, to, sizeof(Word));
  target |= static_cast<Word>((source >> right & mask) << left);
  std::memcpy(to, &target, sizeof(Word));
}

void read_field(const Blocks& blocks, const BlockField& field, const Tensor& storage, int sign,
                Tensor& values) {
  auto* all = values.data<uint8_t>();
  std::fill_n(all, values.count(), 0);
  for (const BitRun run : field.runs()) {
    const uint8_t* from = storage.data<uint8_t>() + run.byte;
    const int64_t bytes = blocks.bytes;
    for (int64_t at = run.first, end = values.count(), step = field.count; at < end;
         at += step, from += bytes) {
      for_each_word(run, [&]<typename Word>(Word, int i, uint64_t mask) {
        move_bits<Word>(from + i, run.shift, mask, run.position, all + at + i);
      });
    }
  }
  if (field.flip != 0 || field.offset != 0 || sign < 0) {
    std::for_each_n(all, values.count(), [=, flip = field.flip, offset = field.offset](uint8_t& x) {
      x = static_cast<uint8_t>(sign * ((x ^ flip) - offset));
    });
  }
}

void write_field(const Blocks& blocks, const BlockField& field, const Tensor& values, int sign,
                 Tensor& storage) {
  std::vector<uint8_t> bits(field.count);
  for (int64_t block = 0; block * field.count < values.count(); ++block) {
    std::transform(values.data<uint8_t>() + block * field.count,
                   values.data<uint8_t>() + (block + 1) * field.count, bits.begin(),
                   [&](uint8_t x) { return (sign * x + field.offset) ^ field.flip; });
    for (const BitRun& run : field.runs()) {
      uint8_t* to = storage.data<uint8_t>() + block * blocks.bytes + run.byte;
      for_each_word(run, [&]<typename Word>(Word, int i, uint64_t mask) {
        move_bits<Word>(&bits[run.first + i], run.position, mask, run.shift, to + i);
      });
    }
  }
}

void copy_halves(const std::byte* from, int64_t from_step, int64_t count, std::byte* to,
                 int64_t to_step) {
  for (int64_t block = 0; block < count; ++block) {
    std::memcpy(to + block * to_step, from + block * from_step, sizeof(uint16_t));
  }
}

float multiplied(const Tensor& halves, const Tensor& multipliers, int64_t per_block,
                 int64_t group) {
  return multipliers ? float_from_half(halves.data<uint16_t>()[group / per_block]) *
                           static_cast<float>(multipliers.data<int8_t>()[group])
                     : float_from_half(halves.data<uint16_t>()[group]);
}

}  // namespace

BlockParts::BlockParts(const Format& format, const Shape& shape)
    : format(format), codes(DType::kUInt8, shape) {
  const Blocks& blocks = *format.blocks;
  const auto for_each = [&](bool exists, DType dtype, int64_t size) {
    return exists ? Tensor::zeros(dtype, {shape[0], shape[1] / size}) : Tensor();
  };
  scales = for_each(true, DType::kFloat16, blocks.size());
  minimums = for_each(blocks.has_minimum(), DType::kFloat16, blocks.size());
  multipliers = for_each(blocks.has_multipliers(), DType::kInt8, format.group_size);
  minimum_multipliers = for_each(minimums && multipliers, DType::kInt8, format.group_size);
}

BlockParts::BlockParts(const QTensor& matrix) : BlockParts(matrix.format(), matrix.shape()) {
  const Blocks& blocks = *format.blocks;
  const Tensor& storage = matrix.storage();
  read_field(blocks, blocks.codes, storage, 1, codes);
  copy_halves(storage.data() + blocks.scale_at, blocks.bytes, scales.count(), scales.data(), 2);
  if (blocks.minimum_at) {
    copy_halves(storage.data() + *blocks.minimum_at, blocks.bytes, scales.count(), minimums.data(),
                2);
  }
  if (multipliers) {
    read_field(blocks, blocks.multipliers, storage, 1, multipliers);
  }
  if (minimum_multipliers) {
    read_field(blocks, blocks.minimum_multipliers, storage, -1, minimum_multipliers);
  }
}

QTensor BlockParts::joined() const {
  const Blocks& blocks = *format.blocks;
  Tensor storage = Tensor::zeros(DType::kUInt8, {format.bytes_for(codes.count())});
  write_field(blocks, blocks.codes, codes, 1, storage);
  copy_halves(scales.data(), 2, scales.count(), storage.data() + blocks.scale_at, blocks.bytes);
  if (blocks.minimum_at) {
    copy_halves(minimums.data(), 2, scales.count(), storage.data() + *blocks.minimum_at,
                blocks.bytes);
  }
  if (multipliers) {
    write_field(blocks, blocks.multipliers, multipliers, 1, storage);
  }
  if (minimum_multipliers) {
    write_field(blocks, blocks.minimum_multipliers, minimum_multipliers, -1, storage);
  }
  return matrix_of_blocks(format, codes.shape(), storage);
}

float BlockParts::scale_of(int64_t group) const {
  return multiplied(scales, multipliers, format.blocks->multipliers.count, group);
}

float BlockParts::minimum_of(int64_t group) const {
  return multiplied(minimums, minimum_multipliers, format.blocks->multipliers.count, group);
}

Tensor BlockParts::values() const {
  const std::vector<float> meanings = format.blocks->meanings();
  Tensor all(DType::kFloat32, codes.shape());
  const int64_t size = format.group_size;
  for (int64_t group = 0; group < all.count() / size; ++group) {
    // Adding -0 changes nothing, not even a zero's sign.
    const float minimum = minimums ? minimum_of(group) : -0.0F;
    const uint8_t* own = codes.data<uint8_t>() + group * size;
    std::transform(
        own, own + size, all.data<float>() + group * size,
        [&, scale = scale_of(group)](uint8_t code) { return meanings[code] * scale + minimum; });
  }
  return all;
}

QTensor matrix_of_blocks(const Format& format, const Shape& shape, const Tensor& storage) {
  const Grouping grouping(shape, {0, format.group_size});
  check_grouping(format, grouping);
  return {Quantization::as_stored(format, grouping, {}), storage};
}

void check_block_scales(const QTensor& matrix) {
  const Blocks& blocks = *matrix.format().blocks;
  const auto* bytes = matrix.storage().data<uint8_t>();
  constexpr uint8_t kExponent = 0x7C;  // in a float16's second byte
  for (int64_t at = 0; at < matrix.storage().count(); at += blocks.bytes) {
    for (const int place : {blocks.scale_at, blocks.minimum_at.value_or(blocks.scale_at)}) {
      if ((bytes[at + place + 1] & kExponent) == kExponent) {
        throw ValueError("a block of ", std::string(matrix.format().name),
                         " has a scale of infinity or NaN; it must be finite");
      }
    }
  }
}

}  // namespace samebits
