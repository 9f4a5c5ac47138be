#include "samebits/quantize/quantize_model.h"

#include <set>

#include "samebits/calib/calibrate.h"
#include "samebits/io/onnx.h"
#include "samebits/nodes/control_flow.h"
#include "samebits/nodes/linear.h"
#include "samebits/nodes/unary.h"
#include "samebits/ops/quantize.h"
#include "samebits/passes/passes.h"

namespace samebits {

namespace {

// A row's scale takes four bytes, so shorter rows gain little and are seldom embeddings.
constexpr int64_t kShortestTableRow = 8;
// MatMulInteger sums in int32, and the file's form of the layer multiplies uint8 by uint8.
constexpr int64_t kDeepestLinear = INT32_MAX / (int64_t{UINT8_MAX} * UINT8_MAX);
// A float weight with this many elements is worth a line in the report.
constexpr int64_t kLargeWeight = 16384;

// A norm's outliers and an activation's tail lie mostly on one side of 0, so a zero point gains
// most of a bit there. Other inputs keep the symmetric scale that sb.linear has.
bool gives_lopsided_rows(const Node& node) {
  return node.op == "LayerNormalization" || unary_function_of(node);
}

// So it is with a table of masks, where a few huge entries hide the rest.
bool loses_most_values(const Tensor& values, const Tensor& codes) {
  const auto* floats = values.data<float>();
  const int64_t kept =
      codes.count() - std::count(codes.data<int8_t>(), codes.data<int8_t>() + codes.count(), 0);
  return 2 * kept < values.count() &&
         2 * kept < values.count() - std::count(floats, floats + values.count(), 0.0F);
}

class Quantizer {
 public:
  Quantizer(const Context& context, Graph& graph) : context_(context), graph_(graph) {}

  std::vector<LayerReport> rewrite() {
    for (Node& node : graph_.nodes) {
      if (node.op == "MatMul" && is_float_matrix(node.input(1))) {
        rewrite_linear(node);
      } else if (node.op == "Gather" && is_float_matrix(node.input(0)) &&
                 normalize_axis(node.attributes.integer("axis", 0), 2) == 0) {
        rewrite_embedding(node);
      } else {
        report_large_weights(node);
      }
      if (gives_lopsided_rows(node) ||
          (operator_of(node).run == nullptr && lopsided_.contains(node.input(0)))) {
        lopsided_.insert(node.outputs[0]);
      }
    }
    change_bodies(graph_, [&](Graph& body) {
      const std::vector<LayerReport> inner = Quantizer(context_, body).rewrite();
      layers_.insert(layers_.end(), inner.begin(), inner.end());
    });
    graph_.remove_unused();
    return std::move(layers_);
  }

 private:
  struct Int8Weight {
    ValueId codes;
    ValueId scale;
  };

  bool is_float_matrix(ValueId id) const {
    const Tensor& tensor = graph_.values[id].constant;
    return tensor && tensor.dtype() == DType::kFloat32 && tensor.rank() == 2 && tensor.count() > 0;
  }

  RowScaling scaling_for(const Node& node) const {
    return lopsided_.contains(node.input(0)) ? RowScaling::kAffine : RowScaling::kSymmetric;
  }

  void report(const Node& node, std::string op, ValueId weight, std::string float_reason) {
    const Value& value = graph_.values[weight];
    layers_.push_back({node.name.empty() ? value.name : node.name, std::move(op),
                       value.constant.shape(), scaling_for(node), std::move(float_reason)});
  }

  // A weight that several layers share is stored once.
  std::optional<Int8Weight> quantize_weight(const Node& node, const char* op, ValueId weight,
                                            int64_t axis) {
    if (!done_.contains({weight, axis})) {
      const Value& value = graph_.values[weight];
      try {
        const QTensor q =
            quantize(context_, value.constant, qtype_named("int8"), {axis, {}}, "absmax");
        if (axis == 0 && loses_most_values(value.constant, int_repr(q))) {
          report(node, op, weight,
                 "most of its values would round to 0 beside their rows' largest");
          return std::nullopt;
        }
        done_[{weight, axis}] = {
            graph_.add_value(ValueInfo::of_constant(int_repr(q)), value.name + ".int8"),
            graph_.add_value(ValueInfo::of_constant(q.scale()), value.name + ".scale")};
      } catch (const ValueError&) {
        report(node, op, weight, "it holds NaN or infinity");
        return std::nullopt;
      }
    }
    report(node, op, weight, "");
    return done_[{weight, axis}];
  }

  void rewrite_linear(Node& node) {
    if (graph_.values[node.input(1)].constant.shape()[0] > kDeepestLinear) {
      report(node, "linear", node.input(1),
             concat("other runtimes' int32 sums hold at most ", kDeepestLinear, " inputs"));
    } else if (const auto weight = quantize_weight(node, "linear", node.input(1), 1)) {
      Node linear = make_linear_node(node.name, node.input(0), {{weight->codes, weight->scale}},
                                     scaling_for(node));
      linear.outputs = node.outputs;
      node = std::move(linear);
    }
  }

  void rewrite_embedding(Node& node) {
    if (graph_.values[node.input(0)].constant.shape()[1] < kShortestTableRow) {
      report(node, "embedding", node.input(0),
             concat("its rows have fewer than ", kShortestTableRow, " elements"));
    } else if (const auto table = quantize_weight(node, "embedding", node.input(0), 0)) {
      node = {
          "Embedding", node.name, {table->codes, table->scale, node.input(1)}, node.outputs, {}};
    }
  }

  void report_large_weights(const Node& node) {
    for (const ValueId input : node.inputs) {
      if (input != kNoValue && graph_.values[input].constant.count() >= kLargeWeight &&
          is_floating(graph_.values[input].dtype) && reported_.insert(input).second) {
        report(node, node.op, input,
               "it is neither the right-hand matrix of a product nor a float32 table of rows");
      }
    }
  }

  const Context& context_;
  Graph& graph_;
  std::map<std::pair<ValueId, int64_t>, Int8Weight> done_;
  std::set<ValueId> reported_;
  std::set<ValueId> lopsided_;
  std::vector<LayerReport> layers_;
};

}  // namespace

QuantizeReport quantize_model(const Context& context, const std::filesystem::path& source,
                              const std::filesystem::path& output) {
  auto [graph, input_bytes] = read_onnx(source);
  if (has_node(graph, [](const Node& node) { return operator_of(node).fused; })) {
    throw ModelError("'", source.string(),
                     "' is already quantized; run it as it is, or quantize the float model");
  }
  simplify(context, graph);
  std::vector<LayerReport> layers = Quantizer(context, graph).rewrite();
  if (std::none_of(layers.begin(), layers.end(),
                   [](const LayerReport& layer) { return layer.float_reason.empty(); })) {
    std::string reasons;
    for (const LayerReport& layer : layers) {
      reasons += concat("; '", layer.name, "' stays in float because ", layer.float_reason);
    }
    throw ModelError("'", source.string(), "' has no linear layer or embedding table to quantize",
                     reasons);
  }
  return {input_bytes, write_onnx(graph, output), std::move(layers)};
}

}  // namespace samebits
