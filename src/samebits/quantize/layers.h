// The layers of a simplified float graph, and what can be done to each.
#pragma once
#include <string>
#include <vector>

#include "samebits/base/function_ref.h"
#include "samebits/calib/method.h"
#include "samebits/graph/graph.h"
#include "samebits/kernels/kernels.h"

namespace samebits {

enum class Activations : uint8_t { kFloat, kDynamic, kStatic };

struct LayerChoice {
  // 8 or 4; with 0 the layer stays in float.
  int weight_bits = 0;
  Activations activations = Activations::kFloat;
  // How many inputs share a scale, in the weight and in each token; 0 for all of them.
  int64_t tile_size = 0;
  CalibrationMethod weight_method{"absmax"};
  // For dynamic activations absmax is symmetric and minmax affine.
  CalibrationMethod activation_method{"absmax"};
  // The type of static activations.
  bool is_signed = false;

  RowScaling scaling() const;
};

struct Layer {
  ValueId input(const Graph& graph) const;
  ValueId weight(const Graph& graph) const;

  std::string name;
  // linear, conv or embedding; for a large weight of another operator, that one's name.
  std::string op;
  Shape shape;
  size_t node;
  // Why it cannot be quantized; empty if it can.
  std::string refusal = {};
  // A linear layer's bias is a node of its own.
  std::optional<size_t> bias_node = {};
  // The embedding layer whose table, transposed, is this layer's weight.
  std::optional<size_t> table = {};
  bool has_lopsided_input = false;
  bool is_depthwise = false;
  // Which of for_each_graph's graphs it is in. `node` and `table` count within that one.
  size_t graph = 0;
};

// Visits the graph, and then the bodies of its nodes at any depth, each with its number.
void for_each_graph(Graph& graph, FunctionRef<void(Graph&, size_t)> visit);

// In the order of their graphs.
std::vector<Layer> find_layers(Graph& graph);

// What `weight_bits` and `activations` mean for a layer that no rule names.
LayerChoice default_choice(const Layer& layer, int weight_bits, Activations activations);
// Throws ValueError, naming the layer, if a file cannot say that or no kernel runs it.
void check_choice(const Layer& layer, const LayerChoice& choice);

}  // namespace samebits
