#include "samebits/calib/pack_table.h"

#include <cmath>
#include <cstring>

#include "samebits/base/half.h"
#include "samebits/calib/greedy_search.h"
#include "samebits/formats/format.h"
#include "samebits/ops/quantize.h"

namespace samebits {

namespace {

enum class Method : uint8_t { kMinMax, kGreedy, kBest };

// PyTorch's settings for its optimised tables.
constexpr int64_t kGreedyBins = 200;
constexpr double kGreedyRatio = 0.16;
// FBGEMM adds this to an 8-bit row's range before inverting it.
constexpr float kRangeEpsilon = 1e-8F;
constexpr int kMostRefinements = 30;

Method method_named(std::string_view name) {
  if (name != "minmax" && name != "greedy" && name != "best") {
    throw ValueError("method is '", name, "'; it must be minmax, greedy or best");
  }
  return name == "minmax" ? Method::kMinMax : name == "greedy" ? Method::kGreedy : Method::kBest;
}

class RowPacker {
 public:
  RowPacker(const Kernels& kernels, const RowFormat& format, Method method)
      : kernels_(kernels),
        format_(format),
        method_(method),
        search_(kGreedyBins, kGreedyRatio, format.bits()),
        shifted_(format.columns()),
        codes_(format.columns()) {}

  // At most kRangeCandidates rows, which are searched together.
  void pack(const float* rows, int64_t count, int64_t first_number, uint8_t* to) {
    const auto row = [&](int64_t index) {
      return std::span(rows + index * format_.columns(), format_.columns());
    };
    std::array<Interval, kRangeCandidates> ranges{};
    for (int64_t index = 0; index < count; ++index) {
      ranges[index] = checked_extremes(row(index), first_number + index);
    }
    if (method_ != Method::kMinMax) {
      search_.run(kernels_, rows, format_.columns(), std::span(ranges).first(count));
    }
    for (int64_t index = 0; index < count; ++index) {
      const RowGrid grid = grid_for(ranges[index]);
      write(row(index), method_ == Method::kBest ? refined(row(index), grid) : grid,
            to + index * format_.row_bytes());
    }
  }

 private:
  Interval checked_extremes(std::span<const float> row, int64_t number) const {
    const Interval whole = extremes(kernels_, row);
    if (std::isnan(whole.low)) {
      throw ValueError(
          "row ", number,
          " of the table holds NaN or infinity in float32; every value must be finite");
    }
    if (!is_finite(grid_for(whole))) {
      throw ValueError(
          "row ", number, " of the table runs from ", whole.low, " to ", whole.high,
          ", which is beyond ",
          format_.has_half_parameters()
              ? "the float16 of its scale and bias (65504); use 8 bits, or scale the table down"
              : "what float32 can subtract");
    }
    return whole;
  }

  static bool is_finite(const RowGrid& grid) {
    return std::isfinite(grid.scale) && std::isfinite(grid.bias) && std::isfinite(grid.inverse);
  }

  float stored(float value) const {
    return format_.has_half_parameters() ? float_from_half(half_from_float(value)) : value;
  }

  RowGrid grid_for(Interval range) const {
    const float top = format_.top_code();
    const float bias = stored(range.low);
    const float scale = stored((range.high - bias) / top);
    if (!format_.has_half_parameters()) {
      return {scale, bias, top / (range.high - bias + kRangeEpsilon), top};
    }
    return scale == 0 ? RowGrid{1, bias, 1, top} : RowGrid{scale, bias, 1 / scale, top};
  }

  // With the codes held still, the least-squares line through them; then new codes, and again.
  RowGrid refined(std::span<const float> row, const RowGrid& start) {
    const auto count = static_cast<double>(row.size());
    RowGrid grid = start;
    GridFit fit = kernels_.fit_grid(row.data(), std::ssize(row), grid);
    for (int round = 0; round < kMostRefinements; ++round) {
      const double codes = fit.codes;
      const double spread = fit.code_squares * count - codes * codes;
      const double slope = spread > 0 ? (fit.products * count - codes * fit.errors) / spread : 0;
      const float scale = stored(static_cast<float>(grid.scale + slope));
      const double shift = (fit.errors - (static_cast<double>(scale) - grid.scale) * codes) / count;
      const RowGrid next{scale, stored(static_cast<float>(grid.bias + shift)), 1 / scale,
                         grid.top_code};
      const GridFit next_fit = kernels_.fit_grid(row.data(), std::ssize(row), next);
      if (!is_finite(next) || !(next_fit.error_squares < fit.error_squares)) {
        break;
      }
      grid = next;
      fit = next_fit;
    }
    // The sums above are float32. "Never worse" is promised, so it is judged more exactly.
    return squared_error(row, grid) < squared_error(row, start) ? grid : start;
  }

  double squared_error(std::span<const float> row, const RowGrid& grid) {
    encode(row, grid);
    double total = 0;
    for (size_t i = 0; i < row.size(); ++i) {
      const double error = static_cast<double>(row[i]) -
                           std::fma(static_cast<float>(codes_[i]), grid.scale, grid.bias);
      total += error * error;
    }
    return total;
  }

  void encode(std::span<const float> row, const RowGrid& grid) {
    constexpr float kZeroPoint = 0;
    kernels_.binary(Binary::kSub, row.data(), 1, &grid.bias, 0, std::ssize(row), shifted_.data());
    kernels_.quantize({shifted_.data(),
                       std::ssize(row),
                       {&grid.inverse, &kZeroPoint, false},
                       false,
                       0,
                       grid.top_code,
                       CodeType::kUInt8,
                       codes_.data()});
  }

  void write(std::span<const float> row, const RowGrid& grid, uint8_t* to) {
    encode(row, grid);
    if (format_.has_half_parameters()) {
      const std::array parameters{half_from_float(grid.scale), half_from_float(grid.bias)};
      pack_codes(codes_.data(), format_.columns(), format_.bits(), to);
      std::memcpy(to + format_.code_bytes(), parameters.data(), sizeof(parameters));
    } else {
      const std::array parameters{grid.scale, grid.bias};
      std::copy(codes_.begin(), codes_.end(), to);
      std::memcpy(to + format_.code_bytes(), parameters.data(), sizeof(parameters));
    }
  }

  const Kernels& kernels_;
  RowFormat format_;
  Method method_;
  GreedySearch search_;
  std::vector<float> shifted_;
  std::vector<uint8_t> codes_;
};

}  // namespace

Tensor pack_rowwise(const Context& context, const Tensor& table, int64_t bits,
                    std::string_view method, int64_t first_row) {
  if (table.rank() != 2) {
    throw ValueError("table has shape ", table.shape(), "; it must be [rows, columns]");
  }
  const int64_t columns = table.shape()[1];
  const RowFormat format = RowFormat::for_columns(bits, columns);
  const Method chosen = method_named(method);
  const Tensor values = as_float32(context, table, "table");
  Tensor packed(DType::kUInt8, {table.shape()[0], format.row_bytes()});
  context.pool.for_ranges(
      table.shape()[0], chosen == Method::kMinMax ? columns : columns * kRangeCandidates,
      [&](int64_t begin, int64_t end) {
        RowPacker packer(context.kernels, format, chosen);
        for (int64_t row = begin; row < end; row += kRangeCandidates) {
          packer.pack(values.data<float>() + row * columns, std::min(kRangeCandidates, end - row),
                      first_row + row, packed.data<uint8_t>() + row * format.row_bytes());
        }
      });
  return packed;
}

}  // namespace samebits
