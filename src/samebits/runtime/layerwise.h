// Runs a model one node at a time over several batches, so that only one layer's weights are in
// memory at once. The results have the same bytes as a Session's.
#pragma once
#include <map>
#include <span>

#include "samebits/base/function_ref.h"
#include "samebits/ops/context.h"
#include "samebits/runtime/feeds.h"

namespace samebits {

class LayerwiseRun {
 public:
  // Runs `copies` copies of all the batches, one after another; a tensor's index counts through
  // them. Copies share their tensors, and their work, until a caller makes them differ.
  LayerwiseRun(const Context& context, Graph graph, std::span<const Feeds> batches,
               size_t copies = 1);

  // As it is run, with its nodes fused.
  const Graph& graph() const { return graph_; }
  size_t batches() const { return batches_; }
  // Null unless the value is computed and is still needed.
  const std::vector<Tensor>* find(ValueId value) const;
  // A value's tensor in one batch, or its constant.
  const Tensor& tensor(ValueId value, size_t index) const;

  // Calls visit(index of an output, its tensors) as soon as that output is known. Before each node
  // runs, `step` may supply() some of its outputs' tensors.
  void run(FunctionRef<void(size_t, std::span<const Tensor>)> visit,
           FunctionRef<void(const Node&)> step);
  void supply(ValueId output, size_t index, Tensor tensor);

 private:
  void run_node(const Node& node);
  bool is_as_first_copy(const Node& node, size_t index) const;
  void release(ValueId value);

  const Context& context_;
  Graph graph_;
  size_t batches_;
  size_t count_;
  std::vector<int> uses_;
  // Each computed value that is still needed, with a tensor for each copy of each batch.
  std::map<ValueId, std::vector<Tensor>> live_;
  // The tensors of the batch that is being run.
  std::vector<Tensor> values_;
};

// Calls visit(index of an output, its tensor for each batch) as soon as that output is known.
void run_layerwise(const Context& context, Graph graph, std::span<const Feeds> batches,
                   FunctionRef<void(size_t, std::span<const Tensor>)> visit);

}  // namespace samebits
