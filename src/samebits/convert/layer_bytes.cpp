// A StoredLayer's bytes: a mark with the version, a length, a digest, and a safetensors file.
#include <cstring>

#include "samebits/convert/stored_layer.h"
#include "samebits/files/safetensors.h"
#include "samebits/ops/fingerprint.h"

namespace samebits {

namespace {

constexpr std::string_view kMark = "SBLAYER1";
constexpr int64_t kLengthAt = 8;
constexpr int64_t kDigestAt = 16;
constexpr int64_t kHeadBytes = 32;

constexpr std::array<std::pair<const char*, Tensor StoredLayer::*>, 5> kVectors{{
    {"act_range", &StoredLayer::act_range},
    {"shift", &StoredLayer::shift},
    {"gain", &StoredLayer::gain},
    {"signs", &StoredLayer::signs},
    {"offsets", &StoredLayer::offsets},
}};

std::string digest_of(std::string_view body) {
  Digest digest;
  digest.add(Tensor(DType::kUInt8, {std::ssize(body)}, body.data()));
  return digest.hex();
}

void require(bool holds, const char* part) {
  if (!holds) {
    throw ValueError("a converted layer's ", part, " is missing or does not fit the rest");
  }
}

QTensor weight_in(Safetensors& file, const Shape& matrix) {
  const Format& format = format_named(file.metadata["format"], "a converted layer's format",
                                      [](const Format& own) { return own.blocks == nullptr; });
  const Tensor& tile_size = file.tensors["tile_size"];
  const Tensor& scale = file.tensors["scale"];
  const Tensor& zero_point = file.tensors["zero_point"];
  const Tensor& tensor_scale = file.tensors["tensor_scale"];
  require(static_cast<bool>(file.tensors["codes"]), "codes");
  if (format.unpacked == DType::kFloat32) {
    return {Quantization::as_stored(format, {matrix, {}}, {}), file.tensors["codes"]};
  }
  require(format.bits <= 8, "format");
  require(tile_size.count() == 1 && tile_size.dtype() == DType::kInt64, "tile_size");
  require(scale && (scale.dtype() == format.scale_dtype ||
                    (scale.dtype() == DType::kFloat32 && format.scale_table == nullptr)),
          "scale");
  require(!zero_point || (format.is_integer() && zero_point.dtype() == format.unpacked),
          "zero_point");
  require(tensor_scale.count() == 1 && tensor_scale.dtype() == DType::kFloat32, "tensor_scale");
  const Grouping grouping(matrix, {0, tile_size.integer_at(0)});
  check_grouping(format, grouping);
  return {Quantization::as_stored(format, grouping, scale, zero_point, *tensor_scale.data<float>()),
          file.tensors["codes"]};
}

}  // namespace

Tensor layer_to_bytes(const StoredLayer& layer) {
  const QTensor& weight = *layer.weight;
  Safetensors file;
  file.metadata = {{"origin", layer.origin},
                   {"rule", rule_to_text(layer.rule)},
                   {"format", std::string(weight.format().name)}};
  file.tensors = {
      {"shape", Tensor::of(std::vector(layer.shape.begin(), layer.shape.end()))},
      {"codes", weight.storage()},
      {"tile_size", Tensor::of(std::vector{weight.granularity().tile_size.value_or(0)})},
      {"scale", weight.scale()},
      {"zero_point", weight.zero_point()},
      {"tensor_scale", Tensor::of(weight.tensor_scale())},
  };
  for (const auto& [name, member] : kVectors) {
    file.tensors[name] = layer.*member;
  }
  std::erase_if(file.tensors, [](const auto& entry) { return !entry.second; });
  int64_t length = 0;
  write_safetensors(file, [&](std::string_view piece) { length += std::ssize(piece); });
  Tensor bytes(DType::kUInt8, {kHeadBytes + length});
  char* start = bytes.data<char>();
  char* end = start + kHeadBytes;
  write_safetensors(file, [&](std::string_view piece) { end = std::ranges::copy(piece, end).out; });
  std::ranges::copy(kMark, start);
  std::memcpy(start + kLengthAt, &length, sizeof(length));
  std::ranges::copy(digest_of({start + kHeadBytes, end}), start + kDigestAt);
  return bytes;
}

std::string layer_identity(const Tensor& bytes) {
  if (bytes.dtype() != DType::kUInt8 || bytes.rank() != 1 || bytes.count() < kHeadBytes ||
      std::string_view(bytes.data<char>(), kMark.size()) != kMark) {
    throw ValueError("the tensor ", bytes.dtype(), bytes.shape(),
                     " is no converted layer, or is one of a later samebits");
  }
  return {bytes.data<char>() + kLengthAt, bytes.data<char>() + kHeadBytes};
}

StoredLayer layer_from_bytes(const Tensor& bytes) {
  const std::string identity = layer_identity(bytes);
  uint64_t length = 0;
  std::memcpy(&length, identity.data(), sizeof(length));
  const std::string_view body =
      std::string_view(bytes.data<char>(), bytes.count()).substr(kHeadBytes, length);
  if (digest_of(body) != identity.substr(sizeof(length))) {
    throw ValueError("a converted layer's bytes are damaged, or cut short");
  }
  Safetensors file = parse_safetensors(body);
  const Tensor& sizes = file.tensors["shape"];
  require(sizes.count() >= 2 && sizes.dtype() == DType::kInt64, "shape");
  StoredLayer layer{file.metadata["origin"], rule_from_text(file.metadata["rule"]),
                    Shape(std::span(sizes.data<int64_t>(), sizes.count())), nullptr};
  require(layer.shape.count() > 0, "shape");
  layer.weight = std::make_shared<QTensor>(weight_in(file, {layer.outputs(), layer.depth()}));
  for (const auto& [name, member] : kVectors) {
    const Tensor& vector = layer.*member = file.tensors[name];
    const int64_t size = member == &StoredLayer::act_range ? 2
                         : member == &StoredLayer::offsets ? layer.outputs()
                                                           : layer.depth();
    require(!vector || (vector.dtype() == DType::kFloat32 && vector.shape() == Shape{size}), name);
  }
  require(!layer.signs || (layer.gain && !layer.shift && layer.depth() % kHadamardOrder == 0),
          "rotation");
  require(layer.rule.act_format == nullptr || !layer.rule.act_format->is_trellis(), "rule");
  return layer;
}

}  // namespace samebits
