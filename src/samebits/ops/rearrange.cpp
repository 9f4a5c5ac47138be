#include "samebits/ops/rearrange.h"

#include <cstring>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/ops/quantize.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

using Indices = std::vector<int64_t>;

// The indexed slabs of one axis, for elements of any number of bits.
Tensor take_packed(const std::byte* from, int64_t bits, const Shape& shape, int axis,
                   const Indices& indices) {
  const int64_t slab = shape.count(axis + 1, shape.rank()) * bits;
  const int64_t slabs = checked_mul(shape.count(0, axis), std::ssize(indices));
  // So many bits of a code never straddle two bytes.
  const int64_t step = std::gcd(bits, 8);
  Tensor output = Tensor::zeros(DType::kUInt8, {ceil_div(checked_mul(slabs, slab), 8)});
  for (int64_t i = 0; slab > 0 && i < slabs; ++i) {
    const int64_t source =
        (i / std::ssize(indices) * shape[axis] + indices[i % std::ssize(indices)]) * slab;
    if (slab % 8 == 0) {
      std::memcpy(output.data() + i * slab / 8, from + source / 8, slab / 8);
      continue;
    }
    for (int64_t bit = 0; bit < slab; bit += step) {
      const std::byte part =
          from[(source + bit) / 8] >> (source + bit) % 8 & static_cast<std::byte>((1 << step) - 1);
      output.data()[(i * slab + bit) / 8] |= part << (i * slab + bit) % 8;
    }
  }
  return output;
}

Tensor take_parameters(const Tensor& parameters, int axis, const Indices& indices) {
  Shape shape = parameters.shape();
  shape[axis] = std::ssize(indices);
  const Tensor bytes = take_packed(parameters.data(), 8 * size_of(parameters.dtype()),
                                   parameters.shape(), axis, indices);
  return Tensor::copy_of(parameters.dtype(), shape, bytes.data());
}

// The old tile of each new one.
Indices tiles_of(const Indices& indices, int64_t tile_size) {
  Indices tiles;
  for (int64_t i = 0; i < std::ssize(indices); ++i) {
    if (i % tile_size == 0) {
      tiles.push_back(indices[i] / tile_size);
    } else if (indices[i] / tile_size != tiles.back()) {
      throw ValueError(
          "indices ", indices[i - 1], " and ", indices[i],
          " of the last axis have different scales and would share a tile; take whole tiles of ",
          tile_size, ", or dequantize first");
    }
  }
  return tiles;
}

Shape with_free_size(const Shape& asked, const Shape& from) {
  Shape shape = asked;
  const int64_t* free = std::find(asked.begin(), asked.end(), -1);
  if (free != asked.end()) {
    shape[free - asked.begin()] = 1;
    shape[free - asked.begin()] = shape.count() == 0 ? 0 : from.count() / shape.count();
  }
  if (shape.count() != from.count()) {
    throw ValueError("cannot reshape ", from, " to ", asked, ": the numbers of elements differ");
  }
  return shape;
}

// The axis of `to` that runs through memory as axis `axis` of `from` does.
std::optional<int64_t> matching_axis(const Shape& from, int axis, const Shape& to, int candidates) {
  for (int candidate = 0; candidate < candidates; ++candidate) {
    if (to[candidate] == from[axis] && to.count(0, candidate) == from.count(0, axis)) {
      return candidate;
    }
  }
  return std::nullopt;
}

void refuse_trellis(const QTensor& q) {
  if (q.format().is_trellis()) {
    throw ValueError("the codes of ", q.format().name,
                     " depend on earlier rows, so they cannot be rearranged; dequantize first");
  }
}

// Another grouping's parameters, in q's format.
Quantization regrouped(const QTensor& q, const Grouping& grouping, const Tensor& scale,
                       const Tensor& zero_point) {
  return {q.format(), grouping, scale, zero_point, "", q.tensor_scale()};
}

}  // namespace

QTensor take(const QTensor& q, int64_t axis, std::span<const int64_t> indices) {
  refuse_trellis(q);
  const int along = normalize_axis(axis, q.shape().rank());
  const int64_t size = q.shape()[along];
  Indices picked;
  for (const int64_t index : indices) {
    if (index < -size || index >= size) {
      throw ValueError("index ", index, " is out of range for axis ", along, ", whose size is ",
                       size);
    }
    picked.push_back(index < 0 ? index + size : index);
  }
  const Granularity& granularity = q.grouping().granularity();
  const auto follow = [&](const Tensor& parameters) {
    if (granularity.axis == along) {
      return take_parameters(parameters, 0, picked);
    }
    const bool is_tiled = granularity.tile_size && along == q.shape().rank() - 1;
    return is_tiled ? take_parameters(parameters, 1, tiles_of(picked, *granularity.tile_size))
                    : parameters;
  };
  Shape shape = q.shape();
  shape[along] = std::ssize(picked);
  return {regrouped(q, {shape, granularity}, follow(q.scale()), follow(q.zero_point())),
          take_packed(q.storage().data(), q.format().bits, q.shape(), along, picked)};
}

QTensor reshape(const QTensor& q, const Shape& shape) {
  const Shape& from = q.shape();
  const Shape to = with_free_size(shape, from);
  Granularity granularity = q.grouping().granularity();
  if (granularity.tile_size && (to.rank() == 0 || to.back() != from.back())) {
    if (from.back() > *granularity.tile_size) {
      throw ValueError(
          "cannot reshape ", from, " to ", to,
          ": the last axis is split into tiles, so its size must stay; dequantize first");
    }
    granularity.tile_size.reset();
  }
  if (const std::optional<int64_t> axis = granularity.axis) {
    granularity.axis = matching_axis(from, static_cast<int>(*axis), to,
                                     to.rank() - (granularity.tile_size ? 1 : 0));
    if (!granularity.axis && from[*axis] != 1) {
      throw ValueError("cannot reshape ", from, " to ", to, ": axis ", *axis,
                       " has a scale for each index, so it must stay an axis; dequantize first");
    }
  }
  return {regrouped(q, {to, granularity}, q.scale(), q.zero_point()), q.storage()};
}

QTensor transpose(const Context& context, const QTensor& q, const Shape& order) {
  refuse_trellis(q);
  const int rank = q.shape().rank();
  Shape axes;
  for (const int64_t axis : order) {
    axes.push_back(normalize_axis(axis, rank));
  }
  const auto is_repeated = [&](int64_t axis) { return std::ranges::count(axes, axis) > 1; };
  if (axes.rank() != rank || std::ranges::any_of(axes, is_repeated)) {
    throw ValueError("the order ", order, " must name each of the ", rank, " axes once");
  }
  Granularity granularity = q.grouping().granularity();
  if (granularity.tile_size && axes.back() != rank - 1) {
    throw ValueError("the order ", order,
                     " moves the last axis, which is split into tiles; dequantize first");
  }
  if (granularity.axis) {
    granularity.axis = std::find(axes.begin(), axes.end(), *granularity.axis) - axes.begin();
  }
  const Tensor codes = transpose(context.pool, q.codes(), axes);
  return from_codes(context, codes,
                    regrouped(q, {codes.shape(), granularity}, q.scale(), q.zero_point()));
}

}  // namespace samebits
