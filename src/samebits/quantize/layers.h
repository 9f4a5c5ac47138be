// The layers of a simplified float graph, and the rules that each can take.
#pragma once
#include "samebits/calib/rule.h"
#include "samebits/graph/graph.h"
#include "samebits/ops/context.h"
#include "samebits/quantize/weight_rows.h"

namespace samebits {

struct Layer {
  ValueId input(const Graph& graph) const;
  ValueId weight(const Graph& graph) const;
  WeightRows rows(const Graph& graph) const;

  std::string name;
  // linear, conv or embedding; for a large weight of another operator, that operator's name.
  std::string op;
  Shape shape;
  size_t node;
  // Why the layer cannot be quantized; empty if it can.
  std::string refusal = {};
  // The Add node that applies a linear layer's bias.
  std::optional<size_t> bias_node = {};
  // The embedding layer whose table, transposed, is this layer's weight.
  std::optional<size_t> table = {};
  // Whether the input lies mostly on one side of 0, and so gains from a zero point.
  bool has_lopsided_input = false;
  bool is_depthwise = false;
  // The number that for_each_graph() gives the layer's graph. The indices above count within it.
  size_t graph = 0;
  // The size of one of its weights in the float model, and where they lie there.
  int64_t float_bytes = 4;
  const std::byte* elements = nullptr;
  // Equal for layers, in any graph, that can share one quantized weight.
  std::pair<const std::byte*, bool> sharing = {};
  // Whether it reads only the tokens that chose its expert, which in some data may be none.
  bool is_in_expert = false;
};

// Visits the graph, and then the bodies of its nodes at any depth, each with its number.
void for_each_graph(Graph& graph, FunctionRef<void(Graph&, size_t)> visit);

// The layers of all those graphs, in order. Changes the graphs as layer_forms.h describes.
std::vector<Layer> find_layers(const Context& context, Graph& graph);

// The weights of all the layers, with those that several share counted once.
int64_t count_weights(std::span<const Layer> layers);

// The formats that a model's weights can take: int8, then every other of at most 8 bits.
std::vector<const Format*> weight_formats();

// The rule for a layer that the user's rules do not name. `options` holds the formats, and
// act_static_scale, that were asked for the whole model.
Rule default_rule(const Layer& layer, const Rule& options);
// The rule with the format's default tile_size and rotation, and without what does not apply to the
// layer. Throws ValueError, naming the layer, if no file can hold the result or no kernel can run
// it.
Rule fit_rule(const Layer& layer, Rule rule);

// Equal for rules that make the same quantized weight of the same float one.
std::string weight_recipe(const Rule& rule);
// How many of a linear layer's inputs share a scale, if they are quantized dynamically.
int64_t input_tile_size(const Layer& layer, const Rule& rule);
// How a rule without act_static_scale scales each token.
RowScaling dynamic_scaling(const Rule& rule);

}  // namespace samebits
