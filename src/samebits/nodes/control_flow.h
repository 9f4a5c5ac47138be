// Nodes that run graphs of their own, their bodies:
//
//   If(condition, captured by the first body..., captured by the second...)
//   Loop(count, condition, carried..., captured...)
//
// A body sees nothing around it. Whatever it reads of the outer graph is captured: it is an input
// of the node and of the body, after those that ONNX gives it, or else a constant that it shares.
#pragma once

#include <functional>

#include "samebits/base/function_ref.h"
#include "samebits/graph/graph.h"

namespace samebits {

// A Loop's body takes the iteration's number and the condition before the carried values. It gives
// the condition, the carried values, and a slice of each further output.
inline constexpr size_t kFirstCarried = 2;

// A Scan is only passed on to a written file. All its own inputs count as carried.
inline size_t first_carried(const Node& node) { return node.op == "Scan" ? 0 : kFirstCarried; }

size_t carried_count(const Node& loop);
// How many of a body's inputs come before the captured ones.
size_t own_input_count(const Node& node);
// The node's input that stands for the body's first.
size_t input_offset(const Node& node, size_t body);

// Renames symbolic sizes on their way into a body and out again, since one graph's symbols mean
// nothing in another.
class SizeNames {
 public:
  ValueInfo inward(const ValueInfo& outer);
  // The dtype and shape alone. A size that the body made is unknown outside.
  ValueInfo outward(const ValueInfo& inner) const;

 private:
  std::map<Dim, Dim> inner_;
  std::map<Dim, Dim> outer_;
};

ValueId add_body_input(Graph& body, const ValueInfo& info, const std::string& name);

// Replaces each body of each node by a copy that `change` has worked on.
void change_bodies(Graph& graph, FunctionRef<void(Graph&)> change);

// Hands captured values that have become constants to the bodies, and drops those not used.
void settle_captures(Graph& graph);

// Whether the predicate holds for a node of the graph, or of a body at any depth.
bool has_node(const Graph& graph, const std::function<bool(const Node&)>& predicate);

}  // namespace samebits
