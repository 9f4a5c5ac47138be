#include "samebits/quantize/layers.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "samebits/calib/greedy_search.h"
#include "samebits/calib/table_scales.h"
#include "samebits/formats/blocks.h"
#include "samebits/nodes/control_flow.h"
#include "samebits/nodes/experts.h"
#include "samebits/nodes/kinds.h"
#include "samebits/nodes/operator.h"
#include "samebits/quantize/layer_forms.h"

namespace samebits {

namespace {

// A row's scale takes four bytes, so shorter rows gain little. They are seldom embeddings, too.
constexpr int64_t kShortestTableRow = 8;
// MatMulInteger sums in int32, and the file's form of the layer multiplies uint8 by uint8.
constexpr int64_t kDeepestLinear = INT32_MAX / (int64_t{UINT8_MAX} * UINT8_MAX);
constexpr int64_t kShortestTile = 32;
constexpr int64_t kLongestTile = 4096;

// A norm's outliers and an activation's tail lie mostly on one side of 0, so a zero point gains
// most of a bit there. Other inputs keep the symmetric scale that sb.linear has. Silu is among
// them, as in an ONNX file, where it is a Mul.
bool gives_lopsided_rows(const Node& node) {
  return node.op == "LayerNormalization" || (unary_function_of(node) && node.op != "Silu");
}

bool have_equal_rows(ThreadPool& pool, const WeightRows& a, const WeightRows& b) {
  constexpr int64_t kRows = 64;
  bool are_equal = a.count() == b.count() && a.row_size() == b.row_size();
  for (int64_t first = 0; are_equal && first < a.count(); first += kRows) {
    const Tensor ours = a.read(pool, first, kRows);
    are_equal = std::equal(ours.data<float>(), ours.data<float>() + ours.count(),
                           b.read(pool, first, kRows).data<float>());
  }
  return are_equal;
}

// Why the weight's values keep the layer in float; empty if they do not.
std::string obstacle_in(const Context& context, const WeightRows& weight, bool is_table) {
  bool is_finite = true;
  int64_t nonzero = 0;
  int64_t kept = 0;
  const auto examine = [&](int64_t, const Tensor& rows) {
    const std::span values(rows.data<float>(), rows.count());
    is_finite &= !std::isnan(extremes(context.kernels, values).low);
    for (int64_t first = 0; is_table && first < rows.count(); first += rows.shape()[1]) {
      const std::span row = values.subspan(first, rows.shape()[1]);
      const Interval range = extremes(context.kernels, row);
      const float half_step = std::max(range.high, -range.low) / UINT8_MAX;
      for (const float value : row) {
        nonzero += value != 0 ? 1 : 0;
        kept += std::abs(value) > half_step ? 1 : 0;
      }
    }
  };
  // Unless rows matter, the stored order is the fastest to read.
  WeightRows{weight.stored, weight.is_swapped && is_table}.for_each_strip(context.pool, examine);
  if (!is_finite) {
    return "it holds NaN or infinity";
  }
  // This happens in a table of masks, where a few huge entries hide the rest.
  return 2 * kept < nonzero ? "most of its values would round to 0 beside their rows' largest" : "";
}

class LayerFinder {
 public:
  LayerFinder(const Graph& graph, std::set<std::string>& names)
      : graph_(graph), uses_(graph.count_uses()), names_(names) {}

  std::vector<Layer> find(ThreadPool& pool) {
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
          (operator_of(node).is_view() && lopsided_.contains(node.input(0)))) {
        lopsided_.insert(node.outputs[0]);
      }
      follow_experts(node);
    }
    spare_small_tables();
    tie_tables(pool);
    return std::move(layers_);
  }

 private:
  const Tensor& constant(ValueId id) const { return graph_.values[id].constant; }

  // The shape of a constant or a weight; no axes for any other value.
  Shape fixed_shape(ValueId id) const {
    const Value& value = graph_.values[id];
    return value.is_fixed() && value.shape ? concrete(*value.shape).value_or(Shape()) : Shape();
  }

  int weight_rank(ValueId id) const {
    const Shape shape = fixed_shape(id);
    return shape.count() > 0 && graph_.values[id].dtype == DType::kFloat32 ? shape.rank() : 0;
  }

  // Rules match layers by name, so each layer gets a name of its own.
  Layer& add(size_t index, std::string op, ValueId weight) {
    const Node& node = graph_.nodes[index];
    std::string wanted = node.name.empty() ? graph_.values[weight].name : node.name;
    wanted = wanted.empty() ? node.op : wanted;
    std::string name = wanted;
    for (int suffix = 1; !names_.insert(name).second; ++suffix) {
      name = concat(wanted, '_', suffix);
    }
    return layers_.emplace_back(Layer{name, std::move(op), fixed_shape(weight), index});
  }

  void add_linear(size_t index) {
    const Node& node = graph_.nodes[index];
    Layer& layer = add(index, "linear", node.input(1));
    layer.has_lopsided_input = lopsided_.contains(node.input(0));
    layer.is_in_expert = in_experts_.contains(node.input(0));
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

  // Returns whether the node adds a linear layer's bias.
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
      if (input != kNoValue && fixed_shape(input).count() >= kLargeWeight &&
          is_floating(graph_.values[input].dtype) && reported_.insert(input).second) {
        add(index, node.op, input).refusal = why_no_layer(graph_, node, input);
      }
    }
  }

  // A router is tiny, and an error in it sends a token to other experts.
  void follow_experts(const Node& node) {
    if (node.op == "ExpertRows" || in_experts_.contains(node.input(0))) {
      in_experts_.insert(node.outputs.begin(), node.outputs.end());
    }
    if (node.op == "Softmax" || node.op == "TopK") {
      const auto& earlier = node.op == "Softmax" ? linears_ : scorers_;
      if (const auto found = earlier.find(node.input(0)); found != earlier.end()) {
        scorers_[node.outputs.back()] = found->second;
      }
    }
    if (const auto router = scorers_.find(choices_of(node)); router != scorers_.end()) {
      layers_[router->second].refusal = "it chooses the experts";
    }
  }

  // A small table, such as that of token types, saves nothing and puts its error in every token.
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

  // Ties are found by content, since exporters store the transposed table as a weight of its own.
  void tie_tables(ThreadPool& pool) {
    for (size_t table = 0; table < layers_.size(); ++table) {
      if (layers_[table].op != "embedding" || !layers_[table].refusal.empty()) {
        continue;
      }
      for (Layer& layer : layers_) {
        if (layer.op == "linear" && !layer.table &&
            have_equal_rows(pool, layer.rows(graph_), layers_[table].rows(graph_))) {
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
  std::set<ValueId> in_experts_;
  std::map<ValueId, size_t> linears_;
  // The layers whose softmax, or whose best places, these values are.
  std::map<ValueId, size_t> scorers_;
  std::vector<Layer> layers_;
};

// Why the layer cannot take the rule's weight format and tile_size; empty if it can.
std::string misfit_of(const Layer& layer, const Rule& rule) {
  const Format& format = *rule.weight_format;
  const std::vector<const Format*> formats = weight_formats();
  if (std::find(formats.begin(), formats.end(), &format) == formats.end()) {
    return "the quantizer does not write that format";
  }
  if (rule.tile_size != 0 && (layer.op == "conv" || rule.act_static_scale)) {
    return concat(layer.op == "conv" ? "a convolution" : "a layer with static activations",
                  " has one scale for each output");
  }
  if ((is_rotated(rule) || !format.is_integer()) && (layer.op == "conv" || rule.act_static_scale)) {
    return concat(layer.op == "conv" ? "a convolution" : "a layer with static activations",
                  " takes integers, and no rotation");
  }
  if (format.is_trellis() || format.scale_table != nullptr || format.blocks != nullptr) {
    if (rule.tile_size != format.group_size) {
      return format.is_trellis() ? "it has one scale for each output"
                                 : concat("its tile_size is always ", format.group_size);
    }
  } else if (rule.tile_size % kShortestTile != 0 || rule.tile_size < 0 ||
             rule.tile_size > kLongestTile) {
    return concat("tile_size is ", rule.tile_size, ", and must be a multiple of ", kShortestTile,
                  " up to ", kLongestTile);
  }
  const int64_t inputs = layer.shape[layer.op == "linear" ? 0 : 1];
  // The last tile may be short, but not a group of the input or a block of a rotation.
  const int64_t unit = format.blocks != nullptr ? format.blocks->size()
                       : is_rotated(rule)       ? kHadamardOrder
                                                : std::min(format.group_size, kShortestTile);
  return unit > 0 && inputs % unit != 0
             ? concat("its ", inputs, " inputs are not a multiple of ", unit)
             : "";
}

std::string weights_text(const Rule& rule) {
  return concat(rule.rotate.value_or(false) ? "rotated " : "", rule.weight_format->name,
                rule.tile_size != 0 ? concat(" in tiles of ", rule.tile_size) : " without tiles");
}

}  // namespace

ValueId Layer::input(const Graph& graph) const {
  return graph.nodes[node].input(op == "embedding" ? 1 : 0);
}
ValueId Layer::weight(const Graph& graph) const {
  return graph.nodes[node].input(op == "embedding" ? 0 : 1);
}

WeightRows Layer::rows(const Graph& graph) const {
  const Value& value = graph.values[weight(graph)];
  const bool has_inputs_first = op == "linear" || graph.nodes[node].op == "ConvTranspose";
  return {value.weight ? value.weight->codes() : value.constant,
          has_inputs_first != value.is_transposed};
}

void for_each_graph(Graph& graph, FunctionRef<void(Graph&, size_t)> visit) {
  size_t count = 0;
  const std::function<void(Graph&)> descend = [&](Graph& own) {
    visit(own, count++);
    change_bodies(own, descend);
  };
  descend(graph);
}

std::vector<Layer> find_layers(const Context& context, Graph& graph) {
  std::vector<Layer> layers;
  std::set<std::string> names;
  for_each_graph(graph, [&](Graph& own, size_t number) {
    expose_layers(context, own);
    const size_t first = layers.size();
    for (Layer& layer : LayerFinder(own, names).find(context.pool)) {
      layer.graph = number;
      if (layer.refusal.empty()) {
        layer.refusal = obstacle_in(context, layer.rows(own), layer.op == "embedding");
        const WeightRows weight = layer.rows(own);
        layer.float_bytes = size_of(weight.stored.dtype());
        layer.elements = weight.stored.data();
        layer.sharing = {layer.elements, weight.is_swapped};
      }
      layers.push_back(std::move(layer));
    }
    for (Layer& layer : std::span(layers).subspan(first)) {
      layer.sharing = layer.table ? layers[first + *layer.table].sharing : layer.sharing;
    }
  });
  return layers;
}

int64_t count_weights(std::span<const Layer> layers) {
  std::set<const std::byte*> counted;
  int64_t count = 0;
  for (const Layer& layer : layers) {
    const std::byte* elements = layer.sharing.first;
    count += elements == nullptr || counted.insert(elements).second ? layer.shape.count() : 0;
  }
  return count;
}

std::vector<const Format*> weight_formats() {
  std::vector<const Format*> formats{&format_of(DType::kInt8)};
  for (const Format& format : all_formats()) {
    if (format.bits <= 8 && &format != formats.front()) {
      formats.push_back(&format);
    }
  }
  return formats;
}

Rule default_rule(const Layer& layer, const Rule& options) {
  Rule rule{.weight_format = &format_of(DType::kInt8), .act_format = options.act_format};
  const Format& format = *options.weight_format;
  const Rule asked{.weight_format = &format, .tile_size = format.group_size};
  if (options.act_static_scale && layer.graph == 0 && !layer.is_in_expert) {
    rule.act_format = &format_of(DType::kUInt8);
    rule.act_static_scale = true;
    rule.act_method = CalibrationMethod("mse");
  } else if (&format != rule.weight_format && layer.op == "linear" && !layer.table &&
             misfit_of(layer, asked).empty()) {
    // A table loses too much in narrow codes, and so does a layer that is tied to one.
    rule.weight_format = &format;
    rule.weight_method = CalibrationMethod(!format.is_integer() ? "absmax"
                                           : format.is_signed() ? "mse"
                                                                : "minmax");
    rule.act_format = format.multiplies_as_integers() ? options.act_format : nullptr;
  } else {
    // A depthwise filter has too few products to repay quantizing its input.
    rule.act_format = layer.is_depthwise ? nullptr : options.act_format;
    const Rule rotated{.weight_format = rule.weight_format, .rotate = true};
    rule.rotate = format.is_trellis() && misfit_of(layer, rotated).empty();
    rule.act_method =
        CalibrationMethod(layer.has_lopsided_input && !*rule.rotate ? "minmax" : "absmax");
  }
  return fit_rule(layer, rule);
}

Rule fit_rule(const Layer& layer, Rule rule) {
  const auto require = [&](bool condition, const auto&... problem) {
    if (!condition) {
      throw ValueError("the ", layer.op, " layer '", layer.name, "' cannot take ", problem...);
    }
  };
  if (layer.op == "embedding" || rule.act_format == nullptr) {
    rule = {.weight_format = rule.weight_format,
            .tile_size = rule.tile_size,
            .weight_method = rule.weight_method,
            .rotate = rule.rotate};
  }
  if (!layer.refusal.empty() || (rule.weight_format == nullptr && rule.act_format == nullptr)) {
    return {};
  }
  require(rule.weight_format != nullptr, "quantized activations, which need quantized weights");
  rule.tile_size = rule.tile_size != 0 ? rule.tile_size : rule.weight_format->group_size;
  if (const std::string misfit = misfit_of(layer, rule); !misfit.empty()) {
    std::vector<std::string_view> fitting;
    for (const Format* format : weight_formats()) {
      const Rule other{format, rule.act_format, format->group_size, rule.act_static_scale};
      if (misfit_of(layer, other).empty()) {
        fitting.push_back(format->name);
      }
    }
    require(false, weights_text(rule), ": ", misfit, "; with their own tiles it can take ",
            join(fitting));
  }
  rule.rotate = is_rotated(rule);
  check_method_suits(rule.weight_method, *rule.weight_format, "weight_calibration_method");
  require(rule.act_format == nullptr || rule.act_format == &format_of(DType::kInt8) ||
              rule.act_format == &format_of(DType::kUInt8),
          rule.act_format != nullptr ? rule.act_format->name : "",
          " activations; it can take int8 or uint8");
  require(!rule.act_static_scale || layer.graph == 0,
          "static activations: it is inside an If or a Loop, where no range is observed");
  require(!rule.act_static_scale || !layer.is_in_expert,
          "static activations: it is an expert's, which the data may never reach");
  require(rule.weight_format->blocks == nullptr ||
              (rule.weight_method == Rule().weight_method && rule.act_method == Rule().act_method),
          "a calibration method beside ", rule.weight_format->name, ", which has its own");
  require(rule.act_static_scale || rule.act_method == CalibrationMethod("absmax") ||
              dynamic_scaling(rule) == RowScaling::kAffine,
          "the act_calibration_method '", rule.act_method.text(),
          "': without act_static_scale it must be absmax or minmax");
  return rule;
}

std::string weight_recipe(const Rule& rule) {
  return concat(weights_text(rule), ' ', rule.weight_method.text());
}

int64_t input_tile_size(const Layer& layer, const Rule& rule) {
  // The input's tiles are the kernel's own groups, even where the weight's tiles are longer.
  const Format& format = *rule.weight_format;
  return format.group_size > 0 ? kGroupDepth : rule.tile_size > 0 ? rule.tile_size : layer.shape[0];
}

RowScaling dynamic_scaling(const Rule& rule) {
  return rule.act_method == CalibrationMethod("minmax") ? RowScaling::kAffine
                                                        : RowScaling::kSymmetric;
}

}  // namespace samebits
