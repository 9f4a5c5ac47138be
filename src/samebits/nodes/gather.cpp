// Operators that look elements up by index. Every index is checked: token ids arrive here.
#include "samebits/nodes/gather.h"

#include <cstring>

#include "samebits/base/half.h"
#include "samebits/base/memory.h"
#include "samebits/base/slabs.h"
#include "samebits/nodes/operator.h"
#include "samebits/nodes/weights.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

int64_t checked_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) {
    throw ValueError("the index ", index, " is out of range for a table of ", size,
                     " entries, numbered from 0 to ", size - 1);
  }
  return index < 0 ? index + size : index;
}

int64_t index_at(const Tensor& indices, int64_t position, int64_t size) {
  return checked_index(indices.dtype() == DType::kInt64 ? indices.data<int64_t>()[position]
                                                        : indices.data<int32_t>()[position],
                       size);
}

// Fills the output with `count` equal pieces; source_of(i) says which piece of the data is the ith.
template <typename SourceOf>
void copy_pieces(const Call& call, int64_t count, SourceOf source_of) {
  if (call.output().count() == 0) {
    return;
  }
  const int64_t bytes = call.output().bytes() / count;
  call.context.pool.for_ranges(count, bytes, [&](int64_t begin, int64_t end) {
    const std::byte* data = call.input(0).data();
    for (int64_t i = begin; i < end; ++i) {
      std::memcpy(call.output().data() + i * bytes, data + source_of(i) * bytes, bytes);
    }
  });
}

DType gather_dtype(const Inference& node) {
  node.expect(1, {DType::kInt64, DType::kInt32});
  return node.input(0).dtype;
}

void gather_shapes(Inference& node) {
  const int axis = normalize_axis(node.node.attributes.integer("axis", 0), node.rank(0));
  Dims& shape = node.output().shape.emplace(node.shape(0));
  shape.insert(shape.erase(shape.begin() + axis), node.shape(1).begin(), node.shape(1).end());
  const std::optional<Dims>& table = node.input(0).elements;
  if (table && node.input(1).elements) {
    Dims& elements = node.output().elements.emplace();
    for (const Dim& index : *node.input(1).elements) {
      elements.push_back(index.is_constant()
                             ? (*table)[checked_index(index.value(), std::ssize(*table))]
                             : Dim::unknown());
    }
  }
}

void run_gather(const Call& call) {
  const Shape& shape = call.input(0).shape();
  const Tensor& indices = call.input(1);
  const int axis = normalize_axis(call.node.attributes.integer("axis", 0), shape.rank());
  copy_pieces(call, shape.count(0, axis) * indices.count(), [&](int64_t i) {
    return i / indices.count() * shape[axis] + index_at(indices, i % indices.count(), shape[axis]);
  });
}

void run_gather_elements(const Call& call) {
  const Shape& shape = call.input(0).shape();
  const int axis = normalize_axis(call.node.attributes.integer("axis", 0), shape.rank());
  copy_pieces(call, call.input(1).count(),
              [&](int64_t i) { return element_at(shape, call.input(1), axis, i); });
}

void run_gather_nd(const Call& call) {
  const Tensor& indices = call.input(1);
  const auto batch = static_cast<int>(call.node.attributes.integer("batch_dims", 0));
  copy_pieces(call, indices.count() / indices.shape().back(),
              [&](int64_t i) { return slice_at(call.input(0).shape(), indices, batch, i); });
}

// Embedding(table, ids) is a Gather of rows from a weight, which dequantizes only those rows.
// Its table is a product's packed weight if the two are tied. Otherwise it is a copy of the weight,
// which is packed too unless its codes are integers or its values.
using Table = std::variant<std::shared_ptr<const PackedWeight>, QTensor>;

Prepared prepare_embedding(const Call& call) {
  if (auto packed = call.weights->tied_table(call.node.input(0))) {
    return {std::make_shared<Table>(std::move(packed)), {0}};
  }
  const QTensor& table = *(*call.weights)[call.node.input(0)].weight;
  if (!table.format().is_integer() && !table.format().is_plain()) {
    return {std::make_shared<Table>(call.weights->pack(call.node.input(0), 0, std::nullopt)), {0}};
  }
  const auto own = [](const Tensor& part) { return part ? part.clone() : part; };
  const Quantization quantization = Quantization::as_stored(
      table.format(), table.grouping(), own(table.scale()), own(table.zero_point()));
  const Tensor& stored = table.storage();
  const std::shared_ptr<std::byte> rows = allocate_weights(stored.bytes());
  std::copy_n(stored.data(), stored.bytes(), rows.get());
  return {std::make_shared<Table>(
              QTensor(quantization, Tensor(stored.dtype(), stored.shape(), rows.get(), rows))),
          {0}};
}

void read_table_row(const Kernels& kernels, const QTensor& table, int64_t row, float* to) {
  const Format& format = table.format();
  const int64_t size = table.shape()[1];
  // Every eighth code starts at a whole byte.
  const int64_t skipped = format.is_packed() ? row * size % 8 : 0;
  const uint8_t* codes = table.storage().data<uint8_t>() + format.bytes_for(row * size - skipped);
  if (format.unpacked == DType::kFloat32) {
    std::memcpy(to, codes, size * sizeof(float));
    return;
  }
  if (format.is_plain()) {
    const auto* halves = reinterpret_cast<const uint16_t*>(codes);
    std::transform(halves, halves + size, to,
                   format.unpacked == DType::kFloat16 ? float_from_half : float_from_bfloat);
    return;
  }
  if (format.is_packed()) {
    auto* bytes = reinterpret_cast<uint8_t*>(thread_scratch(skipped + size));
    unpack_codes(codes, skipped + size, format.bits, format.is_signed(), bytes);
    codes = bytes + skipped;
  }
  table.grouping().for_each_run(row * size, (row + 1) * size, [&](const GroupRun& run) {
    const float scale = table.scale_of(run.group);
    const auto zero_point = static_cast<float>(table.zero_point_of(run.group));
    const int64_t at = run.first - row * size;
    kernels.dequantize(codes + at, format.is_signed() ? CodeType::kInt8 : CodeType::kUInt8,
                       run.count, {&scale, &zero_point, false}, to + at);
  });
}

void run_embedding(const Call& call) {
  const auto& table = *static_cast<const Table*>(call.prepared);
  const auto* own = std::get_if<QTensor>(&table);
  const int64_t rows = own != nullptr ? own->shape()[0] : std::get<0>(table)->columns();
  const int64_t size = call.output().shape().back();
  call.context.pool.for_ranges(call.input(1).count(), size, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = index_at(call.input(1), i, rows);
      float* to = call.output().data<float>() + i * size;
      own != nullptr ? read_table_row(call.context.kernels, *own, row, to)
                     : std::get<0>(table)->read_row(row, to);
    }
  });
}

}  // namespace

int64_t element_at(const Shape& shape, const Tensor& indices, int axis, int64_t i) {
  const int64_t index = index_at(indices, i, shape[axis]);
  int64_t element = 0;
  int64_t stride = 1;
  for (int each = shape.rank() - 1; each >= 0; --each) {
    element += (each == axis ? index : i % indices.shape()[each]) * stride;
    i /= indices.shape()[each];
    stride *= shape[each];
  }
  return element;
}

int64_t slice_at(const Shape& shape, const Tensor& indices, int batch_axes, int64_t i) {
  const int64_t depth = indices.shape().back();
  int64_t slice = batch_axes == 0 ? 0 : i / indices.shape().count(batch_axes, indices.rank() - 1);
  for (int64_t k = 0; k < depth; ++k) {
    slice = slice * shape[batch_axes + k] + index_at(indices, i * depth + k, shape[batch_axes + k]);
  }
  return slice;
}

void gather_elements_shapes(Inference& node) {
  const int gathered = normalize_axis(node.node.attributes.integer("axis", 0), node.rank(0));
  bool fits = node.rank(0) == node.rank(1);
  for (int axis = 0; fits && axis < node.rank(0); ++axis) {
    const Dim& have = node.shape(0)[axis];
    const Dim& wanted = node.shape(1)[axis];
    fits = axis == gathered || !have.is_constant() || !wanted.is_constant() ||
           wanted.value() <= have.value();
  }
  if (!fits) {
    throw ValueError("indices of shape ", node.shape(1), " do not fit data of shape ",
                     node.shape(0));
  }
  node.output().shape = node.shape(1);
}

void gather_nd_shapes(Inference& node) {
  const int64_t batch = node.node.attributes.integer("batch_dims", 0);
  const auto refuse = [&] {
    return ValueError("indices of shape ", node.shape(1), " do not fit data of shape ",
                      node.shape(0), " with batch_dims ", batch);
  };
  if (batch < 0 || batch >= std::min(node.rank(0), node.rank(1))) {
    throw refuse();
  }
  const Dim& depth = node.shape(1).back();
  if (!depth.is_constant()) {
    return;
  }
  if (depth.value() < 1 || depth.value() > node.rank(0) - batch) {
    throw refuse();
  }
  Dims& shape = node.output().shape.emplace(slice(node.shape(1), 0, node.rank(1) - 1));
  for (int64_t axis = 0; axis < batch; ++axis) {
    shape[axis] = unify(shape[axis], node.shape(0)[axis]);
  }
  shape.insert(shape.end(), node.shape(0).begin() + batch + depth.value(), node.shape(0).end());
}

void add_gather_operators(OperatorTable& table) {
  table.add("Gather", 2, 2, gather_dtype, gather_shapes, run_gather,
            {.attributes = "axis",
             .weight_input = 0,
             .moves_elements = always,
             .selects = true,
             .is_layer = true});
  table.add("GatherElements", 2, 2, gather_dtype, gather_elements_shapes, run_gather_elements,
            {.attributes = "axis", .selects = true});
  table.add("GatherND", 2, 2, gather_dtype, gather_nd_shapes, run_gather_nd,
            {.attributes = "batch_dims", .selects = true});
  table.add("Embedding", 2, 2, gather_dtype, gather_shapes, run_embedding,
            {.fused = true, .prepare = prepare_embedding, .selects = true, .is_layer = true});
}

}  // namespace samebits
