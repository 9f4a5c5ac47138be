// The training operators' passes. samebits.training.core is the only caller.
#include <nanobind/stl/tuple.h>

#include "bindings.h"
#include "samebits/onnx/functions.h"
#include "samebits/train/convolution.h"
#include "samebits/train/dot.h"
#include "samebits/train/noise.h"

namespace samebits {

namespace {

using namespace nb::literals;
using Sizes = std::vector<int64_t>;
using MaybeTensor = std::optional<Tensor>;
// Values, scale, zero point and mask.
using Saved = std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor>;
using Forward = std::tuple<Tensor, Saved, Saved>;

void make_recipe(Recipe* self, const std::optional<std::string>& type, std::string_view method,
                 int64_t tile_size, bool channelwise, bool keeps_mask,
                 const std::optional<std::pair<float, float>>& range) {
  Recipe recipe{type ? &CodeFormat::named(*type) : nullptr, CalibrationMethod(method), tile_size,
                channelwise, keeps_mask};
  if (type && range) {
    recipe.fix_range(range->first, range->second);
  }
  new (self) Recipe(std::move(recipe));
}

// Each axis lists the members of WindowAxis in order.
void make_geometry(ConvGeometry* self, int64_t samples, const std::vector<Sizes>& axes,
                   int64_t channels, int64_t outputs, int64_t groups) {
  if (axes.size() > kMaxWindowRank) {
    throw ValueError("a convolution has at most ", kMaxWindowRank, " spatial axes");
  }
  Window window{.samples = samples};
  std::transform(
      axes.begin(), axes.end(), window.axes.end() - std::ssize(axes), [](const Sizes& n) {
        return WindowAxis{n.at(0), n.at(1), n.at(2), n.at(3), n.at(4), n.at(5), n.at(6), n.at(7)};
      });
  new (self) ConvGeometry{window, static_cast<int>(axes.size()), channels, outputs, groups};
}

void make_backward(BackwardPass* self, int side, const Sizes& shape, const MaybeTensor& mask,
                   const Tensor& output_gradient, const Recipe& other_recipe, const Tensor& values,
                   const MaybeTensor& scale, const MaybeTensor& zero_point, const Recipe& recipe,
                   const std::optional<std::vector<int32_t>>& key) {
  new (self) BackwardPass{
      side == 0 ? Side::kLhs : Side::kRhs,
      Shape(shape),
      mask.value_or(Tensor()),
      output_gradient,
      {values, other_recipe.format, scale.value_or(Tensor()), zero_point.value_or(Tensor())},
      recipe,
      key ? std::optional(noise_key(*key, side)) : std::nullopt};
}

Saved saved_of(const Operand& operand) {
  if (operand.format == nullptr) {
    return {};
  }
  return {operand.values, operand.scale, operand.zero_point,
          operand.mask ? MaybeTensor(operand.mask) : std::nullopt};
}

Forward results_of(const ForwardPass& pass) {
  return {pass.output, saved_of(pass.lhs), saved_of(pass.rhs)};
}

void bind_arguments(nb::module_& module) {
  nb::class_<Recipe>(module, "Recipe")
      .def("__init__", make_recipe, "type"_a.none(), "method"_a, "tile_size"_a, "channelwise"_a,
           "keeps_mask"_a, "range"_a.none())
      .def("is_symmetric",
           [](const Recipe& recipe) { return recipe.format == nullptr || recipe.is_symmetric(); });
  nb::class_<ConvGeometry>(module, "ConvGeometry").def("__init__", make_geometry);
  nb::class_<BackwardPass>(module, "BackwardPass")
      .def("__init__", make_backward, "side"_a, "shape"_a, "mask"_a.none(), "output_gradient"_a,
           "other_recipe"_a, "values"_a, "scale"_a.none(), "zero_point"_a.none(), "recipe"_a,
           "key"_a.none());
}

void write_layer_functions(const std::filesystem::path& path) {
  onnx::Model model;
  for (const RowScaling scaling : {RowScaling::kSymmetric, RowScaling::kAffine}) {
    model.functions.push_back(onnx::dynamic_linear_function(scaling));
    model.functions.push_back(onnx::quantize_samples_function(scaling));
  }
  onnx::serialize_model(model, path, onnx::kLargestFile);
}

}  // namespace

void bind_training(nb::module_& module) {
  bind_arguments(module);
  module.def("dot_forward", [](const Tensor& lhs, const Tensor& rhs, const Sizes& group_sizes,
                               const Recipe& lhs_recipe, const Recipe& rhs_recipe) {
    return results_of(compute([&](const Context& context) {
      return dot_forward(context, lhs, rhs, group_sizes, lhs_recipe, rhs_recipe);
    }));
  });
  module.def("dot_backward", [](const BackwardPass& pass, const Sizes& group_sizes) {
    return compute(
        [&](const Context& context) { return dot_backward(context, pass, group_sizes); });
  });
  module.def("conv_forward", [](const Tensor& lhs, const Tensor& rhs, const ConvGeometry& geometry,
                                const Recipe& lhs_recipe, const Recipe& rhs_recipe) {
    return results_of(compute([&](const Context& context) {
      return conv_forward(context, lhs, rhs, geometry, lhs_recipe, rhs_recipe);
    }));
  });
  module.def("conv_backward", [](const BackwardPass& pass, const ConvGeometry& geometry) {
    return compute([&](const Context& context) { return conv_backward(context, pass, geometry); });
  });
  module.def("batch_range", [](const Tensor& x, const Recipe& recipe) {
    return compute([&](const Context& context) { return batch_range(context, x, recipe); });
  });
  module.def("moved_range", moved_range);
  module.def("write_layer_functions", write_layer_functions);
}

}  // namespace samebits
