// What older opsets say differently from opset 21.
#include "samebits/onnx/lift_formula.h"

namespace samebits {

namespace {

// Before this, operators broadcast by attributes, and many had other inputs.
constexpr int64_t kOldestUsualOpset = 7;
constexpr int64_t kOpsetWithResizeCoordinates = 11;
constexpr int64_t kOpsetWithReduceInputs = 18;
constexpr int64_t kOpsetWithDftAxisInput = 20;

// An attribute that became the input `input` in the opset `opset`.
struct Move {
  std::string_view op;
  int64_t opset;
  const char* attribute;
  size_t input;
};

constexpr std::array<Move, 13> kMoves{{{"Clip", 11, "min", 1},
                                       {"Clip", 11, "max", 2},
                                       {"Pad", 11, "pads", 1},
                                       {"Pad", 11, "value", 2},
                                       {"ReduceSum", 13, "axes", 1},
                                       {"Slice", 10, "starts", 1},
                                       {"Slice", 10, "ends", 2},
                                       {"Slice", 10, "axes", 3},
                                       {"Split", 13, "split", 1},
                                       {"Squeeze", 13, "axes", 1},
                                       {"TopK", 10, "k", 1},
                                       {"Unsqueeze", 13, "axes", 1},
                                       {"Upsample", 9, "scales", 1}}};

ValueId constant_of(GraphBuilder& graph, const SourceNode& node, const std::string& name) {
  const Attribute& value = node.attributes.at(name);
  if (const auto* real = std::get_if<float>(&value)) {
    return cast_to(graph, graph.scalar(*real), graph[node.input(0)].dtype);
  }
  if (const auto* reals = std::get_if<std::vector<float>>(&value)) {
    return graph.constant(Tensor::of(*reals));
  }
  const auto* integer = std::get_if<int64_t>(&value);
  return graph.integers(integer != nullptr ? Ints{*integer} : *node.attributes.find_as<Ints>(name));
}

void apply(GraphBuilder& graph, const Move& move, SourceNode& node) {
  if (node.opset < move.opset && node.attributes.contains(move.attribute) &&
      node.input(0) != kNoValue && node.input(move.input) == kNoValue) {
    node.inputs.resize(std::max(node.inputs.size(), move.input + 1), kNoValue);
    node.inputs[move.input] = constant_of(graph, node, move.attribute);
  }
}

bool may_shrink(const Value& scales) {
  const Tensor& known = scales.constant;
  return !known || (known.dtype() == DType::kFloat32 &&
                    std::any_of(known.data<float>(), known.data<float>() + known.count(),
                                [](float scale) { return scale < 1; }));
}

// Opset 10 does not say which pixel is the nearest. ONNX Runtime rounds up along the axes that
// shrink and down along the others, which takes two nodes of later opsets.
void shrink_first(GraphBuilder& graph, SourceNode& node) {
  const ValueId scales = node.inputs[2];
  const ValueId one = graph.scalar(1);
  node.inputs[0] =
      graph.emit("Resize", {node.inputs[0], kNoValue, graph.emit("Min", {scales, one})},
                 {{"coordinate_transformation_mode", "asymmetric"}, {"nearest_mode", "ceil"}});
  node.inputs[2] = graph.emit("Max", {scales, one});
}

void upgrade_resize(GraphBuilder& graph, SourceNode& node) {
  Attributes& attributes = node.attributes;
  if (node.op == "Upsample" || node.opset < kOpsetWithResizeCoordinates) {
    node.inputs = {node.input(0), kNoValue, node.input(1)};
    attributes["coordinate_transformation_mode"] = "asymmetric";
    attributes["nearest_mode"] = "floor";
    if (node.op == "Resize" && attributes.text("mode", "nearest") == "nearest" &&
        node.inputs[2] != kNoValue && may_shrink(graph[node.inputs[2]])) {
      shrink_first(graph, node);
    }
  }
  // Opset 11 alone has this mode, which TensorFlow's converter writes.
  if (attributes.text("coordinate_transformation_mode", "") == "tf_half_pixel_for_nn" &&
      attributes.text("mode", "nearest") == "nearest" &&
      attributes.text("nearest_mode", "") == "floor") {
    attributes["coordinate_transformation_mode"] = "half_pixel";
    attributes["nearest_mode"] = "round_prefer_ceil";
  }
  for (size_t index = 1; index < node.inputs.size(); ++index) {
    if (node.inputs[index] != kNoValue && graph[node.inputs[index]].constant.count() == 0) {
      node.inputs[index] = kNoValue;
    }
  }
}

}  // namespace

int64_t oldest_opset_of(std::string_view op) {
  if (op == "GroupNormalization") {
    return 21;  // ONNX withdrew the form of opset 18, with a gain for each group
  }
  if (op == "Scan") {
    return 9;  // the form of opset 8 has a batch axis, and lengths
  }
  return op == "Not" ? 1 : kOldestUsualOpset;
}

void check_opset(const SourceNode& node) {
  if (node.opset < oldest_opset_of(node.op)) {
    throw ValueError("it uses ", node.op, " in opset ", node.opset,
                     "; samebits reads that from opset ", oldest_opset_of(node.op),
                     " on, and onnx.version_converter converts models");
  }
}

void lifts::upgrade_old_form(GraphBuilder& graph, SourceNode& node) {
  check_opset(node);
  for (const Move& move : kMoves) {
    if (move.op == node.op) {
      apply(graph, move, node);
    }
  }
  if (node.op.starts_with("Reduce") && node.op != "ReduceSum") {
    apply(graph, {node.op, kOpsetWithReduceInputs, "axes", 1}, node);
  }
  if (node.op == "Split" && node.input(1) == kNoValue) {
    node.attributes["num_outputs"] = static_cast<int64_t>(node.output_count);
  }
  if (node.op == "DFT" && node.opset < kOpsetWithDftAxisInput) {
    const Tensor axis = Tensor::filled(DType::kInt64, {}, node.attributes.integer("axis", 1));
    node.inputs = {node.input(0), node.input(1), graph.constant(axis)};
  }
  if (node.op == "Resize" || node.op == "Upsample") {
    upgrade_resize(graph, node);
  }
}

}  // namespace samebits
