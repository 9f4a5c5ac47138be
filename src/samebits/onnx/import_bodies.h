// Reads If, Loop and Scan, whose subgraphs may use any name of the graphs around them.
#pragma once
#include "samebits/base/function_ref.h"
#include "samebits/onnx/lift.h"
#include "samebits/onnx/model.h"

namespace samebits {

// The names that a node reads: its inputs, and what its subgraphs take from outside.
std::vector<std::string> names_read_by(const onnx::Node& node);

using NamedValues = std::map<std::string, ValueId>;

// What reading a subgraph needs from the reader of the graph around it.
struct OuterReader {
  FunctionRef<ValueId(const std::string& name)> find;
  // Adds the subgraph's nodes to `graph`, and returns its outputs. `given` are its other names.
  FunctionRef<std::vector<ValueId>(const onnx::Model& subgraph, Graph& graph,
                                   const NamedValues& given)>
      add_nodes;
};

// An If or a Loop.
std::vector<ValueId> import_control_flow(Graph& graph, const onnx::Node& written,
                                         const SourceNode& source, const OuterReader& outer);
// Reads a Scan as a Loop whose body gathers its slices.
std::vector<ValueId> import_scan(Graph& graph, const onnx::Node& written, const SourceNode& source,
                                 const OuterReader& outer);
// Leaves a Scan as it is, for a graph that is only written again.
std::vector<ValueId> keep_scan(Graph& graph, const onnx::Node& written, const SourceNode& source,
                               const OuterReader& outer);

}  // namespace samebits
