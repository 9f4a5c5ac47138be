// What the quantizer learns from running the float model on the user's data.
#pragma once
#include <map>
#include <span>

#include "samebits/calib/observer.h"
#include "samebits/ops/requantize.h"
#include "samebits/runtime/session.h"

namespace samebits {

// The graph with the keys of a map as its only outputs, in the map's order.
template <typename Mapped>
Graph with_outputs(Graph graph, const std::map<ValueId, Mapped>& values) {
  graph.outputs.clear();
  for (const auto& entry : values) {
    graph.outputs.push_back({graph.values[entry.first].name, entry.first, {}});
  }
  return graph;
}

// A tensor's vectors along its last axis, as [rows, size], without those that the batch's
// attention_mask hides.
Tensor unpadded_rows(const Tensor& tensor, const Feeds& feeds);

// Observes the ranges of tensors, in memory that does not grow with the data.
class RangeCollector {
 public:
  RangeCollector(const Context& context, const Graph& graph,
                 const std::map<ValueId, ObserverSettings>& wanted);

  void observe(const Feeds& feeds);
  // The scale and zero point for uint8 codes. For int8, the zero point is raised by 128.
  CodeGrid grid_of(ValueId value) const;

 private:
  std::map<ValueId, Observer> observers_;
  Session session_;
  bool has_data_ = false;
};

}  // namespace samebits
