// Appends nodes to a graph, checking each one and inferring its outputs on the way.
#pragma once
#include "samebits/nodes/operator.h"

namespace samebits {

class GraphBuilder {
 public:
  explicit GraphBuilder(Graph& graph) : graph_(graph) {}

  const Value& operator[](ValueId id) const { return graph_.values[id]; }
  // -1 if it is not known.
  int rank(ValueId id) const;
  // The value of a float32 constant with one element.
  std::optional<float> scalar_of(ValueId id) const;

  ValueId constant(Tensor tensor, std::string name = "");
  // A float32 constant that keeps its stored form. Only a matrix can be transposed.
  ValueId weight(std::shared_ptr<const QTensor> stored, std::string name,
                 bool is_transposed = false);
  ValueId integers(const Ints& list) { return constant(Tensor::of(list)); }
  ValueId scalar(float value) { return constant(Tensor::of(value)); }

  // Adds a node with one output, and returns that.
  ValueId emit(std::string op, std::vector<ValueId> inputs, Attributes attributes = {});
  // Adds a node, with new values for its outputs, and returns those.
  std::vector<ValueId> emit(Node node, size_t outputs);

  // The name that nodes get unless they bring one: that of the node which they stand for.
  void set_node_name(std::string name) { node_name_ = std::move(name); }

 protected:
  std::vector<const ValueInfo*> input_infos(const Node& node) const;
  // Renews what is known about the node's outputs.
  void infer(const Node& node);

  Graph& graph_;

 private:
  std::string node_name_;
};

}  // namespace samebits
