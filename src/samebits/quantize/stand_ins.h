// Lets quantized layers stand in for float ones, in some copies of a LayerwiseRun's batches.
#pragma once
#include "samebits/quantize/quantized_layer.h"
#include "samebits/runtime/layerwise.h"

namespace samebits {

class StandIns {
 public:
  // `floats` is the graph that the jobs' layers are in, and `run` was made from it.
  StandIns(const Context& context, const Graph& floats, std::span<const LayerJob> jobs,
           LayerwiseRun& run);

  // The value that the run adds to the layer's outputs in the same node, or kNoValue.
  ValueId residual_of(const LayerJob& job) const;
  // For each of the node's layers that has a result, supplies its outputs in the copy of the
  // batches that `copy_of` names, if any. Convolutions and static layers stay in float.
  void supply(const Node& node, FunctionRef<std::optional<size_t>(const LayerJob&)> copy_of) const;

 private:
  void supply_product(const Node& node, size_t output, const LayerJob& job, size_t first) const;
  void supply_rows(const Node& node, const LayerJob& job, size_t first) const;

  const Context& context_;
  LayerwiseRun& run_;
  // By the value of the run's graph that they compute.
  std::map<ValueId, const LayerJob*> jobs_;
  std::map<const LayerJob*, ValueId> residuals_;
};

}  // namespace samebits
