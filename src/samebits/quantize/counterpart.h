// Finds, in a quantized graph, the nodes that stand for one layer of the float graph.
#pragma once
#include <map>

#include "samebits/quantize/layers.h"

namespace samebits {

struct Counterpart {
  // Takes the layer's float input as "x", and has one output.
  Graph graph = {};
  bool includes_bias = false;
  // The name of the weight's format, or float; and float, dynamic or static.
  std::string weights = "float";
  std::string activations = "float";
  int64_t bytes = 0;
};

class CounterpartFinder {
 public:
  explicit CounterpartFinder(const Graph& quantized);

  // Goes by the layer's name. Nothing if no product has that name, or if the product's input is not
  // quantized from floats.
  std::optional<Counterpart> find(const Layer& layer) const;

 private:
  std::optional<Graph> between(ValueId start, ValueId end) const;

  const Graph& graph_;
  std::map<std::string, const Node*> products_;
  // For each value; null if there is no such node.
  std::vector<const Node*> producers_;
  std::vector<const Node*> first_readers_;
};

}  // namespace samebits
