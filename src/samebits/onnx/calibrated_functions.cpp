// The bodies of RoundCalibratedTiles, one for each calibration method. nodes/calibrated_tiles.h
// describes their inputs. Like every released body, they never change.
#include "samebits/kernels/kernels.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/onnx/functions.h"

namespace samebits::onnx {
namespace {

// Writes one body as nested expressions, in which a value is its name. Braces make C++ evaluate an
// operator's inputs from left to right, so every compiler writes the nodes in the same order.
class CalibratedBody {
 public:
  using Name = std::string;

  CalibratedBody(const char* name, std::string_view method)
      : function_(make_function(name, {"values", "tile_size", "settings"}, {"y"})) {
    const Range range = calibrate(method);
    const Name tiles = op("Transpose", {op("Add", {rounded(x_, range), poison_})}, tiles_first_);
    const Name rows = op("Reshape", {tiles, op("Shape", {padded_})}, {{"allowzero", int64_t{1}}});
    function_.nodes.push_back({"Slice", {rows, integer(0), depth_, last_}, {"y"}});
  }

  const Function& function() const { return function_; }

 private:
  struct Range {
    Name low;
    Name high;
    Name is_symmetric;
  };

  Name op(const char* type, std::vector<Name> inputs, Attributes attributes = {}) {
    Name output = std::to_string(function_.nodes.size()).insert(0, 1, 'v');
    function_.nodes.push_back({type, std::move(inputs), {output}, std::move(attributes)});
    return output;
  }
  Name literal(const Tensor& value) { return op("Constant", {}, {{"value", value}}); }
  Name integer(int64_t value) { return literal(Tensor::of(Ints{value})); }
  Name as(DType dtype, const Name& x) { return op("Cast", {x}, {{"to", onnx_code(dtype)}}); }
  Name joined(const std::vector<Name>& parts) { return op("Concat", parts, first_axis_); }
  Name setting(int64_t index, DType dtype = DType::kFloat32) {
    return as(dtype, op("Gather", {"settings", literal(Tensor::of(Ints{index}).reshaped({}))}));
  }

  // From [..., padded depth] to [tiles, rows, tile size].
  Name in_tiles(const Name& x) {
    return op("Transpose", {op("Reshape", {x, joined({last_, tiles_, "tile_size"})})},
              tiles_first_);
  }
  // Puts the elements that share a range along the last axis. Tiles that are not finite become 0.
  Name in_groups(const Name& x) {
    return op("Reshape", {op("Where", {op("Equal", {poison_, zero_}), x, zero_}),
                          joined({tiles_, last_, group_size_})});
  }
  // How many elements of each group are neither padding nor in a tile that is not finite.
  Name real_count() {
    const Name real = in_tiles(op("Pad", {op("Expand", {one_, depth_}), pads_}));
    return op("ReduceSum", {as(DType::kFloat64, in_groups(real)), last_});
  }

  Name rounded(const Name& x, const Range& range) {
    const Name steps = op("Sub", {setting(1), lowest_});
    const Name exact = op("Div", {op("Sub", {range.high, range.low}), steps});
    const Name scale =
        op("Where", {op("Less", {exact, literal(Tensor::of(kSmallestScale))}), one_, exact});
    const Name zero_point = op(
        "Where", {range.is_symmetric, op("Ceil", {op("Div", {steps, literal(Tensor::of(2.0F))})}),
                  op("Neg", {op("Round", {op("Div", {range.low, scale})})})});
    const Name nearest = op("Round", {op("Mul", {x, op("Reciprocal", {scale})})});
    const Name codes = op("Clip", {op("Add", {nearest, zero_point}), zero_, steps});
    return op("Mul", {op("Sub", {codes, zero_point}), scale});
  }

  // The core ranks a histogram's bins; this ranks the magnitudes themselves.
  Name percentile_bound(const Name& groups) {
    const Name sizes = op("Abs", {groups});
    const Name sorted = op("TopK", {sizes, group_size_});
    function_.nodes.back().outputs.emplace_back("order");
    const Name count = real_count();
    const Name rank = op("Ceil", {op("Div", {op("Mul", {count, setting(3, DType::kFloat64)}),
                                             as(DType::kFloat64, integer(100))})});
    const Name nonzeros = op("ReduceSum", {as(DType::kInt64, op("Sign", {sizes})), last_});
    const Name place =
        op("Min", {as(DType::kInt64, op("Sub", {count, rank})), op("Add", {nonzeros, last_})});
    return op("GatherElements", {sorted, op("Max", {place, integer(0)})}, {{"axis", int64_t{-1}}});
  }

  // The core searches on a histogram, from coarse to fine. This tries its first 64 fine steps.
  Name least_error_bound(const Name& groups, const Name& largest, const Range& seen) {
    std::vector<float> ratios{1};
    while (ratios.size() < 64) {
      ratios.push_back(ratios.back() * 0.978572071F);  // 2^(-1/32)
    }
    const Name bounds =
        op("Mul", {largest, literal(Tensor::of(ratios).reshaped({std::ssize(ratios), 1, 1, 1}))});
    const Name errors = op("Sub", {rounded(groups, clipped(seen, bounds)), groups});
    const Name best = op("ArgMin", {op("ReduceSumSquare", {errors, last_})});
    return op("Squeeze", {op("GatherElements", {bounds, best}), integer(0)});
  }

  // For a signed format ±bound, and for an unsigned one what the data covers of that.
  Range clipped(const Range& seen, const Name& bound) {
    const Name is_signed = op("Less", {lowest_, zero_});
    const Name low = op("Neg", {bound});
    return {op("Where", {is_signed, low, op("Max", {seen.low, low})}),
            op("Where", {is_signed, bound, op("Min", {seen.high, bound})}), is_signed};
  }

  Range calibrate(std::string_view method) {
    if (method == "fixed") {
      return {setting(3), setting(4), setting(5, DType::kBool)};
    }
    const Name groups = in_groups(x_);
    const Range seen{op("Min", {op("ReduceMin", {groups, last_}), zero_}),
                     op("Max", {op("ReduceMax", {groups, last_}), zero_}), as(DType::kBool, zero_)};
    if (method == "minmax") {
      return {op("Mul", {seen.low, setting(3)}), op("Mul", {seen.high, setting(3)}),
              seen.is_symmetric};
    }
    Name size = op("Max", {seen.high, op("Neg", {seen.low})});
    if (method == "percentile" || method == "mse") {
      return clipped(
          seen, method == "mse" ? least_error_bound(groups, size, seen) : percentile_bound(groups));
    }
    if (method == "rms") {
      const Name squares = op("ReduceSumSquare", {as(DType::kFloat64, groups), last_});
      const Name count = op("Max", {real_count(), as(DType::kFloat64, one_)});
      size = as(DType::kFloat32, op("Sqrt", {op("Div", {squares, count})}));
    }
    const Name bound = op("Mul", {size, setting(3)});
    return {op("Neg", {bound}), bound, as(DType::kBool, one_)};
  }

  Function function_;
  Attributes first_axis_{{"axis", int64_t{0}}};
  Attributes tiles_first_{{"perm", Ints{1, 0, 2}}};
  // The nodes that every body starts with. Zeros fill the last tile; they widen no range.
  Name zero_ = literal(Tensor::of(0.0F));
  Name one_ = literal(Tensor::of(1.0F));
  Name last_ = integer(-1);
  Name lowest_ = setting(0);
  Name depth_ = op("Shape", {"values"}, {{"start", int64_t{-1}}});
  Name pads_ = joined({integer(0), op("Mod", {op("Neg", {depth_}), "tile_size"})});
  Name padded_ = op("Pad", {"values", pads_, "", last_});
  Name tiles_ = op("Div", {op("Shape", {padded_}, {{"start", int64_t{-1}}}), "tile_size"});
  Name x_ = in_tiles(padded_);
  // 0 for each tile that is finite, and NaN for any other.
  Name poison_ = op("ReduceSum", {op("Sub", {x_, x_}), last_});
  Name rows_ = op("Gather", {op("Shape", {x_}), integer(1)});
  Name sharing_rows_ = op("Where", {setting(2, DType::kBool), rows_, integer(1)});
  Name group_size_ = op("Mul", {op("Max", {sharing_rows_, integer(1)}), "tile_size"});
};

}  // namespace

OperatorFunction calibrated_tiles_function(const char* name, const std::string& method) {
  return {CalibratedBody(name, method).function(), "RoundCalibratedTiles", {{"method", method}}};
}

}  // namespace samebits::onnx
