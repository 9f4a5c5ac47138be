#include "samebits/runtime/eager.h"

#include "samebits/base/float_mode.h"
#include "samebits/nodes/codes.h"
#include "samebits/nodes/tiled.h"
#include "samebits/onnx/lift.h"
#include "samebits/onnx/model.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/matmul/packed_weight.h"
#include "samebits/ops/quantize.h"
#include "samebits/passes/passes.h"

namespace samebits {

namespace {

class EagerGraph {
 public:
  explicit EagerGraph(const Context& context) : context_(context), builder_(graph_) {}

  GraphBuilder& builder() { return builder_; }

  ValueId input(const Tensor& tensor) {
    const ValueId value = graph_.add_value(ValueInfo::of_shape(tensor.dtype(), tensor.shape()));
    graph_.inputs.push_back({"", value, {}});
    inputs_.push_back(tensor);
    return value;
  }

  ValueId codes(const QTensor& x, const char* name) {
    const CodeGrid grid = CodeGrid::of(x, name);
    return builder_.emit("DequantizeLinear",
                         {input(unsigned_codes(x.codes())), builder_.scalar(grid.scale),
                          zero_point_of(builder_, grid)});
  }

  ValueId weight(const QTensor& weight, int64_t axis) {
    check_packable(weight, axis);
    if (!weight.format().is_integer()) {
      throw TypeError("weight is ", weight.format().name, "; a convolution takes integer codes");
    }
    if (const std::optional<int64_t> tile_size = weight.granularity().tile_size) {
      throw ValueError("weight has tile_size ", *tile_size,
                       "; a convolution takes one scale, or one for each output (axis=", axis, ")");
    }
    const Tensor codes = weight.codes();
    return builder_.emit(
        "DequantizeLinear",
        {builder_.constant(codes), builder_.constant(weight.scale()),
         builder_.constant(cast(context_.pool, weight.zero_point(), codes.dtype()))},
        {{"axis", axis}});
  }

  Tensor run(ValueId result) {
    graph_.outputs.push_back({"", result, {}});
    optimize(context_, graph_);
    for (size_t index = 0; index < inputs_.size(); ++index) {
      graph_.values[graph_.inputs[index].value].constant = inputs_[index];
    }
    for (const Node& node : graph_.nodes) {
      std::vector<const ValueInfo*> infos;
      for (const ValueId input : node.inputs) {
        infos.push_back(input == kNoValue ? nullptr : &graph_.values[input]);
      }
      const std::vector<Tensor> results =
          evaluate(context_, node, infos, prepare(context_, graph_, node).state.get());
      for (size_t index = 0; index < results.size(); ++index) {
        graph_.values[node.outputs[index]].constant = results[index];
      }
    }
    return graph_.values[graph_.outputs[0].value].constant.clone();
  }

 private:
  const Context& context_;
  Graph graph_;
  GraphBuilder builder_;
  std::vector<Tensor> inputs_;
};

QTensor with_storage(const Quantization& like, Tensor codes) {
  if (like.format().is_signed()) {
    flip_signs(codes.data<uint8_t>(), codes.count(), codes.data<uint8_t>());
  }
  return {{like.format(), {codes.shape(), {}}, like.scale(), like.zero_point()},
          codes.reshaped({codes.count()})};
}

}  // namespace

EagerOperand run_eagerly(const Context& context, const std::string& op,
                         const std::vector<EagerOperand>& operands, const Attributes& attributes,
                         const std::optional<Quantization>& output) {
  const StandardFloatMode mode;
  const Operator properties = find_operator(op) != nullptr ? *find_operator(op) : Operator{};
  const bool is_convolution = properties.is_convolution;
  EagerGraph graph(context);
  GraphBuilder& builder = graph.builder();
  SourceNode node{{op, "", {}, {}, attributes}, onnx::kNewestOpset, 1};
  for (const EagerOperand& operand : operands) {
    const size_t index = node.inputs.size();
    if (const auto* quantized = std::get_if<QTensor>(&operand)) {
      node.inputs.push_back(
          is_convolution && index == 1
              ? graph.weight(*quantized, op == "Conv" ? 0 : 1)
              : graph.codes(*quantized, properties.combines_codes ? "an operand" : "x"));
    } else if (const auto& tensor = std::get<Tensor>(operand)) {
      const Tensor plain = is_floating(tensor.dtype()) ? as_float32(context, tensor, "x") : tensor;
      node.inputs.push_back(index == 0 ? graph.input(plain) : builder.constant(plain));
    } else {
      node.inputs.push_back(kNoValue);
    }
  }
  const bool has_float_input = std::holds_alternative<Tensor>(operands.at(0));
  if (is_convolution && has_float_input && std::holds_alternative<QTensor>(operands.at(1))) {
    node.inputs[0] = emit_quantized_samples(builder, node.inputs[0], RowScaling::kSymmetric);
  }
  const ValueId result = lift(builder, node).front();
  if (!output) {
    return graph.run(result);
  }
  const CodeGrid grid = CodeGrid::of(*output, "the output");
  return with_storage(
      *output, graph.run(has_float_input
                             ? builder.emit("Requantize", {result},
                                            {{"unit", 1.0F}, {"output_grid", as_attribute(grid)}})
                             : builder.emit("QuantizeLinear", {result, builder.scalar(grid.scale),
                                                               zero_point_of(builder, grid)})));
}

}  // namespace samebits
