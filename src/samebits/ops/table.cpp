#include "samebits/ops/table.h"

#include <array>
#include <numeric>

#include "samebits/ops/cast.h"
#include "samebits/ops/quantize.h"

namespace samebits {

namespace {

constexpr int64_t kUnpackedRowsAtOnce = 256;

Tensor as_integer_list(const Context& context, const Tensor& list, const char* name) {
  if (!is_integer(list.dtype())) {
    throw TypeError(name, " is ", list.dtype(), "; it must hold integers");
  }
  if (list.rank() != 1) {
    throw ValueError(name, " has shape ", list.shape(), "; it must have one axis");
  }
  return cast(context.pool, list, DType::kInt64);
}

// The start of each bag, and the end of the last.
std::vector<int64_t> bag_bounds(const Tensor& offsets, int64_t index_count,
                                bool include_last_offset) {
  std::vector<int64_t> bounds(offsets.data<int64_t>(), offsets.data<int64_t>() + offsets.count());
  if (bounds.empty() && (include_last_offset || index_count > 0)) {
    throw ValueError("offsets is empty; it must start with 0");
  }
  if (!bounds.empty() && bounds[0] != 0) {
    throw ValueError("offsets[0] is ", bounds[0], "; the first bag must start at 0");
  }
  for (size_t bag = 1; bag < bounds.size(); ++bag) {
    if (bounds[bag] < bounds[bag - 1] || bounds[bag] > index_count) {
      throw ValueError("offsets[", bag, "] is ", bounds[bag], "; it must be from ", bounds[bag - 1],
                       ", the offset before it, to ", index_count, ", the number of indices");
    }
  }
  if (!include_last_offset) {
    bounds.push_back(index_count);
  }
  return bounds;
}

void check_indices(const int64_t* indices, int64_t begin, int64_t end, int64_t rows) {
  const int64_t* bad = std::find_if(indices + begin, indices + end, [rows](int64_t index) {
    return static_cast<uint64_t>(index) >= static_cast<uint64_t>(rows);
  });
  if (bad != indices + end) {
    throw ValueError("indices[", bad - indices, "] is ", *bad, "; the table has ", rows,
                     " rows, numbered from 0");
  }
}

Tensor checked_weights(const Context& context, const BagOptions& options, const Shape& indices) {
  if (options.mode != "sum" && options.mode != "mean") {
    throw ValueError("mode is '", options.mode, "'; it must be sum or mean");
  }
  const Tensor& weights = options.per_sample_weights;
  if (!weights) {
    return weights;
  }
  if (options.mode != "sum") {
    throw ValueError(
        "per_sample_weights needs mode 'sum'; for a weighted mean, divide the weights by their "
        "sum");
  }
  if (weights.shape() != indices) {
    throw ValueError("per_sample_weights has shape ", weights.shape(),
                     "; it must have that of indices, ", indices);
  }
  return as_float32(context, weights, "per_sample_weights");
}

Bags job_for(const Tensor& packed, const RowFormat& format) {
  Bags job{};
  job.table = packed.data<uint8_t>();
  job.table_bytes = packed.count();
  job.row_bytes = format.row_bytes();
  job.columns = format.columns();
  job.bits = format.bits();
  return job;
}

}  // namespace

RowFormat::RowFormat(int64_t bits, int64_t columns)
    : bits_(static_cast<int>(bits)), columns_(columns) {
  if (bits != 8 && bits != 4 && bits != 2) {
    throw ValueError("bits is ", bits, "; it must be 8, 4 or 2");
  }
}

RowFormat RowFormat::for_columns(int64_t bits, int64_t columns) {
  const RowFormat format(bits, columns);
  if (columns % (8 / bits) != 0) {
    throw ValueError("the table has ", columns, " columns; at ", bits,
                     " bits the format needs a multiple of ", 8 / bits, ", so pad the rows");
  }
  return format;
}

RowFormat RowFormat::of_packed(int64_t bits, const Tensor& packed) {
  const int64_t parameter_bytes = RowFormat(bits, 0).row_bytes();
  if (packed.dtype() != DType::kUInt8) {
    throw TypeError("packed is ", packed.dtype(), "; it must be uint8, as pack_rowwise gives");
  }
  if (packed.rank() != 2 || packed.shape()[1] < parameter_bytes) {
    throw ValueError("packed has shape ", packed.shape(), "; at ", bits, " bits it must be [rows, ",
                     parameter_bytes, " or more bytes]");
  }
  return {bits, (packed.shape()[1] - parameter_bytes) * (8 / bits)};
}

Tensor unpack_rowwise(const Context& context, const Tensor& packed, int64_t bits) {
  const RowFormat format = RowFormat::of_packed(bits, packed);
  Tensor output(DType::kFloat32, {packed.shape()[0], format.columns()});
  // Each row is a bag of its own.
  std::array<int64_t, kUnpackedRowsAtOnce + 1> counting{};
  std::iota(counting.begin(), counting.end(), 0);
  context.pool.for_ranges(packed.shape()[0], format.columns(), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row += kUnpackedRowsAtOnce) {
      Bags job = job_for(packed, format);
      job.table += row * job.row_bytes;
      job.table_bytes -= row * job.row_bytes;
      job.indices = counting.data();
      job.offsets = counting.data();
      job.bags = std::min(kUnpackedRowsAtOnce, end - row);
      job.index_count = job.bags;
      job.output = output.data<float>() + row * job.columns;
      context.kernels.sum_bags(job);
    }
  });
  return output;
}

Tensor embedding_bag(const Context& context, const Tensor& packed, int64_t bits,
                     const Tensor& indices, const Tensor& offsets, const BagOptions& options) {
  const RowFormat format = RowFormat::of_packed(bits, packed);
  const Tensor rows = as_integer_list(context, indices, "indices");
  const Tensor weights = checked_weights(context, options, rows.shape());
  const std::vector<int64_t> bounds = bag_bounds(as_integer_list(context, offsets, "offsets"),
                                                 rows.count(), options.include_last_offset);
  const int64_t bags = std::ssize(bounds) - 1;
  Tensor output(DType::kFloat32, {bags, format.columns()});
  const int64_t bag_cost = format.columns() * (1 + rows.count() / std::max<int64_t>(bags, 1));
  context.pool.for_ranges(bags, bag_cost, [&](int64_t begin, int64_t end) {
    check_indices(rows.data<int64_t>(), bounds[begin], bounds[end], packed.shape()[0]);
    Bags job = job_for(packed, format);
    job.indices = rows.data<int64_t>();
    job.index_count = bounds[end];
    job.weights = weights.data<float>();
    job.offsets = &bounds[begin];
    job.bags = end - begin;
    job.output = output.data<float>() + begin * job.columns;
    context.kernels.sum_bags(job);
    for (int64_t bag = begin; options.mode == "mean" && bag < end; ++bag) {
      const auto size = static_cast<float>(std::max<int64_t>(bounds[bag + 1] - bounds[bag], 1));
      float* sum = output.data<float>() + bag * job.columns;
      context.kernels.binary(Binary::kDiv, sum, 1, &size, 0, job.columns, sum);
    }
  });
  return output;
}

}  // namespace samebits
