// What the quantizer learns from running the float model on the user's data.
#pragma once
#include <map>
#include <span>

#include "samebits/calib/observer.h"
#include "samebits/ops/requantize.h"
#include "samebits/runtime/session.h"

namespace samebits {

// The graph with these values as its only outputs.
Graph with_outputs(Graph graph, std::span<const ValueId> values);

// A tensor's vectors along its last axis, as [rows, size], without those that the batch's
// attention_mask hides.
Tensor unpadded_rows(const Tensor& tensor, const Feeds& feeds);

// Observes the ranges of tensors, in memory that does not grow with the data.
class RangeCollector {
 public:
  RangeCollector(const Context& context, const Graph& graph,
                 const std::map<ValueId, ObserverSettings>& wanted);

  void observe(const Feeds& feeds);
  // The grid of uint8 codes; a signed type's is 128 higher than its own.
  CodeGrid grid_of(ValueId value) const;

 private:
  std::vector<ValueId> values_;
  std::vector<std::string> names_;
  std::map<ValueId, Observer> observers_;
  Session session_;
  bool has_data_ = false;
};

}  // namespace samebits
