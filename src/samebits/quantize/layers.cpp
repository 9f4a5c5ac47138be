#include "samebits/quantize/layers.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "samebits/nodes/control_flow.h"
#include "samebits/nodes/operator.h"
#include "samebits/nodes/unary.h"

namespace samebits {

namespace {

// A row's scale takes four bytes, so shorter rows gain little and are seldom embeddings.
constexpr int64_t kShortestTableRow = 8;
// MatMulInteger sums in int32, and the file's form of the layer multiplies uint8 by uint8.
constexpr int64_t kDeepestLinear = INT32_MAX / (int64_t{UINT8_MAX} * UINT8_MAX);
// A float weight with this many elements is worth a line in the report.
constexpr int64_t kLargeWeight = 16384;
constexpr int64_t kLongestTile = 4096;

// A norm's outliers and an activation's tail lie mostly on one side of 0, so a zero point gains
// most of a bit there. Other inputs keep the symmetric scale that sb.linear has.
bool gives_lopsided_rows(const Node& node) {
  return node.op == "LayerNormalization" || unary_function_of(node);
}

bool is_transpose_of(const Tensor& matrix, const Tensor& table) {
  const int64_t rows = table.shape()[0];
  const int64_t size = table.shape()[1];
  if (matrix.shape() != Shape{size, rows}) {
    return false;
  }
  constexpr int64_t kStrip = 64;
  for (int64_t first = 0; first < rows; first += kStrip) {
    for (int64_t k = 0; k < size; ++k) {
      for (int64_t row = first; row < std::min(first + kStrip, rows); ++row) {
        if (matrix.data<float>()[k * rows + row] != table.data<float>()[row * size + k]) {
          return false;
        }
      }
    }
  }
  return true;
}

class LayerFinder {
 public:
  LayerFinder(const Graph& graph, std::set<std::string>& names)
      : graph_(graph), uses_(graph.count_uses()), names_(names) {}

  std::vector<Layer> find() {
    for (size_t index = 0; index < graph_.nodes.size(); ++index) {
      const Node& node = graph_.nodes[index];
      if (node.op == "MatMul" && weight_rank(node.input(1)) == 2) {
        add_linear(index);
      } else if (operator_of(node).is_convolution && weight_rank(node.input(1)) > 2) {
        add_convolution(index);
      } else if (node.op == "Gather" && weight_rank(node.input(0)) == 2 &&
                 normalize_axis(node.attributes.integer("axis", 0), 2) == 0) {
        add_embedding(index);
      } else if (!attach_bias(index)) {
        add_large_weights(index);
      }
      if (gives_lopsided_rows(node) ||
          (operator_of(node).run == nullptr && lopsided_.contains(node.input(0)))) {
        lopsided_.insert(node.outputs[0]);
      }
    }
    spare_small_tables();
    tie_tables();
    return std::move(layers_);
  }

 private:
  const Tensor& constant(ValueId id) const { return graph_.values[id].constant; }

  int weight_rank(ValueId id) const {
    const Tensor& tensor = constant(id);
    return tensor.count() > 0 && tensor.dtype() == DType::kFloat32 ? tensor.rank() : -1;
  }

  // Rules go by name, so each layer gets one of its own.
  Layer& add(size_t index, std::string op, ValueId weight) {
    const Node& node = graph_.nodes[index];
    std::string wanted = node.name.empty() ? graph_.values[weight].name : node.name;
    wanted = wanted.empty() ? node.op : wanted;
    std::string name = wanted;
    for (int suffix = 1; !names_.insert(name).second; ++suffix) {
      name = concat(wanted, '_', suffix);
    }
    return layers_.emplace_back(Layer{name, std::move(op), constant(weight).shape(), index});
  }

  void add_linear(size_t index) {
    const Node& node = graph_.nodes[index];
    Layer& layer = add(index, "linear", node.input(1));
    layer.has_lopsided_input = lopsided_.contains(node.input(0));
    if (layer.shape[0] > kDeepestLinear) {
      layer.refusal = concat("other runtimes' int32 sums hold at most ", kDeepestLinear, " inputs");
    }
    linears_[node.outputs[0]] = layers_.size() - 1;
  }

  void add_convolution(size_t index) {
    const Node& node = graph_.nodes[index];
    Layer& layer = add(index, "conv", node.input(1));
    layer.has_lopsided_input = true;
    const int64_t groups = node.attributes.integer("group", 1);
    layer.is_depthwise = groups > 1 && groups == layer.shape[0] && layer.shape[1] == 1;
    if (node.input(2) != kNoValue && !constant(node.input(2))) {
      layer.refusal = "its bias is not a constant";
    }
  }

  void add_embedding(size_t index) {
    Layer& layer = add(index, "embedding", graph_.nodes[index].input(0));
    if (layer.shape[1] < kShortestTableRow) {
      layer.refusal = concat("its rows have fewer than ", kShortestTableRow, " elements");
    }
  }

  bool attach_bias(size_t index) {
    const Node& node = graph_.nodes[index];
    for (size_t side = 0; node.op == "Add" && side < 2; ++side) {
      const auto linear = linears_.find(node.input(side));
      const Tensor& bias = constant(node.input(1 - side));
      if (linear != linears_.end() && uses_[linear->first] == 1 && bias &&
          bias.shape() == Shape{layers_[linear->second].shape[1]}) {
        layers_[linear->second].bias_node = index;
        return true;
      }
    }
    return false;
  }

  void add_large_weights(size_t index) {
    const Node& node = graph_.nodes[index];
    for (const ValueId input : node.inputs) {
      if (input != kNoValue && constant(input).count() >= kLargeWeight &&
          is_floating(graph_.values[input].dtype) && reported_.insert(input).second) {
        add(index, node.op, input).refusal =
            "it is not the right-hand matrix of a product, a filter, or a float32 table of rows";
      }
    }
  }

  // Such as a table of token types, whose error would be in every token.
  void spare_small_tables() {
    constexpr int64_t kShare = 1000;
    int64_t total = 0;
    for (const Layer& layer : layers_) {
      total += layer.shape.count();
    }
    for (Layer& layer : layers_) {
      if (layer.op == "embedding" && layer.refusal.empty() &&
          layer.shape.count() < total / kShare) {
        layer.refusal = "it is under a thousandth of the weights";
      }
    }
  }

  // By content, since exporters store the transpose as a weight of its own.
  void tie_tables() {
    for (size_t table = 0; table < layers_.size(); ++table) {
      if (layers_[table].op != "embedding" || !layers_[table].refusal.empty()) {
        continue;
      }
      for (Layer& layer : layers_) {
        if (layer.op == "linear" && !layer.table &&
            is_transpose_of(constant(layer.weight(graph_)),
                            constant(layers_[table].weight(graph_)))) {
          layer.table = table;
        }
      }
    }
  }

  const Graph& graph_;
  std::vector<int> uses_;
  std::set<std::string>& names_;
  std::set<ValueId> reported_;
  std::set<ValueId> lopsided_;
  std::map<ValueId, size_t> linears_;
  std::vector<Layer> layers_;
};

}  // namespace

RowScaling LayerChoice::scaling() const {
  return activation_method == CalibrationMethod("minmax") ? RowScaling::kAffine
                                                          : RowScaling::kSymmetric;
}

ValueId Layer::input(const Graph& graph) const {
  return graph.nodes[node].input(op == "embedding" ? 1 : 0);
}
ValueId Layer::weight(const Graph& graph) const {
  return graph.nodes[node].input(op == "embedding" ? 0 : 1);
}

void for_each_graph(Graph& graph, FunctionRef<void(Graph&, size_t)> visit) {
  size_t count = 0;
  const std::function<void(Graph&)> descend = [&](Graph& own) {
    visit(own, count++);
    change_bodies(own, descend);
  };
  descend(graph);
}

std::vector<Layer> find_layers(Graph& graph) {
  std::vector<Layer> layers;
  std::set<std::string> names;
  for_each_graph(graph, [&](const Graph& own, size_t number) {
    for (Layer& layer : LayerFinder(own, names).find()) {
      layer.graph = number;
      layers.push_back(std::move(layer));
    }
  });
  return layers;
}

LayerChoice default_choice(const Layer& layer, int weight_bits, Activations activations) {
  if (!layer.refusal.empty()) {
    return {};
  }
  if (layer.op == "embedding") {
    return {8};
  }
  if (activations == Activations::kStatic && layer.graph > 0) {
    activations = Activations::kDynamic;
  }
  if (activations == Activations::kStatic) {
    return {.weight_bits = 8,
            .activations = activations,
            .activation_method = CalibrationMethod("mse")};
  }
  // A table, and so a layer that is tied to one, loses too much in 4 bits.
  if (weight_bits == 4 && layer.op == "linear" && !layer.table &&
      layer.shape[0] % kInt4Group == 0) {
    return {4, activations, kInt4Group, CalibrationMethod("mse")};
  }
  // A depthwise filter has too few products to repay quantizing its input.
  return {.weight_bits = 8,
          .activations = layer.is_depthwise ? Activations::kFloat : activations,
          .activation_method = CalibrationMethod(layer.has_lopsided_input ? "minmax" : "absmax")};
}

void check_choice(const Layer& layer, const LayerChoice& choice) {
  const auto require = [&](bool condition, const auto&... rule) {
    if (!condition) {
      throw ValueError("the ", layer.op, " layer '", layer.name,
                       "' cannot be quantized so: ", rule...);
    }
  };
  if (choice.weight_bits == 0) {
    require(choice.activations == Activations::kFloat,
            "quantized activations need quantized weights");
    return;
  }
  require(layer.refusal.empty(), layer.refusal);
  require(layer.graph == 0 || choice.activations != Activations::kStatic,
          "it is inside an If or a Loop, where no range is observed");
  const bool is_grouped = choice.weight_bits != 8 || choice.tile_size != 0;
  require(choice.weight_bits == 8 || choice.weight_bits == 4, "weights have 8 or 4 bits");
  require(!is_grouped || layer.op != "conv", "a convolution takes int8 weights and no tile_size");
  require(!is_grouped || choice.activations != Activations::kStatic,
          "static activations take int8 weights and no tile_size");
  require(choice.tile_size % kInt4Group == 0 && choice.tile_size >= 0 &&
              choice.tile_size <= kLongestTile,
          "tile_size is ", choice.tile_size, ", and must be a multiple of ", kInt4Group, " up to ",
          kLongestTile);
  const int64_t inputs = layer.shape[layer.op == "linear" ? 0 : 1];
  require(choice.weight_bits == 8 || (inputs % kInt4Group == 0 && choice.tile_size > 0), "it has ",
          inputs, " inputs, and int4 needs tiles and a multiple of ", kInt4Group);
  require(choice.activations != Activations::kDynamic || choice.scaling() == RowScaling::kAffine ||
              choice.activation_method == CalibrationMethod("absmax"),
          "act_calibration_method is '", choice.activation_method.text(),
          "', and without act_static_scale it must be absmax or minmax");
}

}  // namespace samebits
