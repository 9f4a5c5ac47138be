#include "samebits/onnx/compact_scales.h"

#include <bit>
#include <cmath>

#include "samebits/onnx/lift_formula.h"

namespace samebits {

std::optional<ValueId> emit_compact_scales(GraphBuilder& graph, const Tensor& scale,
                                           const std::string& name) {
  constexpr int64_t kDecoderBytes = 4096;  // about what the nodes take
  const auto is_usual = [](float value) { return std::isnormal(value) && value > 0; };
  if (scale.dtype() != DType::kFloat32 || scale.count() < kDecoderBytes ||
      !std::all_of(scale.data<float>(), scale.data<float>() + scale.count(), is_usual)) {
    return std::nullopt;
  }
  // A scale's upper 16 bits are base + offset + 256 * carry. Few carries are not 0, so they are
  // listed, each with its distance from the last.
  const int64_t tiles = scale.shape()[1];
  Tensor lower(DType::kUInt16, scale.shape());
  Tensor offsets(DType::kUInt8, scale.shape());
  Tensor bases(DType::kInt16, {scale.shape()[0], 1});
  std::vector<uint8_t> distances{0};
  std::vector<int8_t> carries{0};
  for (int64_t at = 0, listed = 0; at < scale.count(); ++at) {
    const float* own = scale.data<float>() + at;
    int16_t& base = bases.data<int16_t>()[at / tiles];
    if (at % tiles == 0) {
      std::vector<float> row(own, own + tiles);
      std::nth_element(row.begin(), row.begin() + tiles / 2, row.end());
      base = static_cast<int16_t>((std::bit_cast<int32_t>(row[tiles / 2]) >> 16) - 128);
    }
    const int32_t above_base = (std::bit_cast<int32_t>(*own) >> 16) - base;
    lower.data<uint16_t>()[at] = static_cast<uint16_t>(std::bit_cast<int32_t>(*own));
    offsets.data<uint8_t>()[at] = static_cast<uint8_t>(above_base);
    if (above_base >> 8 != 0 || at - listed == UINT8_MAX) {
      distances.push_back(static_cast<uint8_t>(at - std::exchange(listed, at)));
      carries.push_back(static_cast<int8_t>(above_base >> 8));
    }
  }
  const Shape list{std::ssize(carries)};
  if (bases.bytes() + 2 * list[0] + kDecoderBytes >= scale.count()) {
    return std::nullopt;
  }

  using lifts::Expr;
  const auto stored = [&](const char* role, const Tensor& part) {
    return cast_to(Expr{&graph, graph.constant(part, name + role)}, DType::kInt32);
  };
  const auto int32 = [](int32_t value) { return Tensor::filled(DType::kInt32, {}, value); };
  const Expr gaps = stored(".distances", Tensor::copy_of(DType::kUInt8, list, distances.data()));
  const Expr steps = stored(".carries", Tensor::copy_of(DType::kInt8, list, carries.data()));
  const Expr flat = stored(".offsets", offsets.reshaped({scale.count()}));
  const Expr carried =
      lifts::emit("ScatterElements", {flat, lifts::emit("CumSum", {gaps, 0}), steps * int32(256)},
                  {{"reduction", std::string("add")}});
  const Expr by_row = reshaped(carried, {-1, tiles});
  const Expr upper = by_row + stored(".bases", bases);

  // ONNX cannot take bits as a float, so the significand is multiplied by a power of two.
  std::vector<float> powers(256);
  for (int32_t exponent = 1; exponent < 255; ++exponent) {
    powers[exponent] = std::bit_cast<float>(exponent << 23);
  }
  const Expr leading = (lifts::emit("Mod", {upper, int32(128)}) + int32(128)) * int32(1 << 16);
  const Expr significand = cast_to(leading + stored(".lower", lower), DType::kFloat32) * 0x1p-23F;
  return (significand * lifts::emit("Gather", {Tensor::of(powers), upper / int32(128)})).id;
}

}  // namespace samebits
