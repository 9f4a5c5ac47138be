// How a graph runs for one set of input shapes: shape arithmetic is already done, and every other
// tensor has its place in one arena. A plan never changes, so threads share it.
#pragma once
#include <unordered_map>

#include "samebits/runtime/chains.h"

namespace samebits {

struct Placement {
  DType dtype;
  Shape shape;
  int64_t offset;
};

struct Step {
  size_t node;
  const Operator* op;
  // Empty if the shapes depend on the inputs' values. The step then allocates its own outputs.
  std::vector<Placement> outputs;
};

struct Plan {
  std::vector<Step> steps;
  std::vector<Chain> chains;
  // The values that the shapes alone decide.
  std::vector<std::pair<ValueId, Tensor>> known;
  int64_t arena_bytes = 0;
};

// `shapes` follows graph.inputs. Throws ValueError if they do not fit the graph.
Plan make_plan(const Context& context, const Graph& graph, std::span<const Shape> shapes);

// The shape of each value that a step with placed outputs reads or writes.
std::unordered_map<ValueId, Shape> planned_shapes(const Graph& graph, const Plan& plan,
                                                  std::span<const Shape> inputs);

// For each value that is no view, the last step that reads or writes its bytes. An output of the
// graph outlasts all steps.
std::unordered_map<ValueId, size_t> find_last_uses(const Graph& graph, const Plan& plan);

// Runs a node whose outputs have no places in an arena. `values` holds the node's inputs, and gets
// its outputs as new tensors.
void run_unplaced(const Context& context, const Graph& graph, const Node& node,
                  const void* prepared, std::vector<Tensor>& values, uint64_t seed = 0,
                  const std::vector<PagedSegment>* segments = nullptr);

}  // namespace samebits
