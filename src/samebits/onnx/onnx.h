// Reads and writes ONNX files.
#pragma once
#include "samebits/onnx/model.h"

namespace samebits {

class GraphBuilder;

struct LoadedModel {
  // Its large constants point into the mapped file.
  Graph graph;
  int64_t stored_bytes;
};

// Gives the output of a node that stands for other nodes, which it emits; nothing for any other.
using StandInReader = std::function<std::optional<ValueId>(GraphBuilder& graph, const Node& node)>;

// Throws ModelError, naming the file, for anything that is wrong with it. Declared shapes are
// believed for the model's inputs alone.
//
// With `stand_ins`, the file must be of opset 21. All other nodes are then kept as they are
// written, unchecked, whether samebits has their operators or not. Such a graph can be written, but
// not run.
LoadedModel read_onnx(const std::filesystem::path& path, const StandInReader& stand_ins = {});

// Writes opset 21, atomically, and returns the number of bytes. The graph may hold weights,
// standard operators, and the operators that onnx/functions.cpp has a function for.
int64_t write_onnx(const Graph& graph, const std::filesystem::path& path,
                   int64_t largest_file = onnx::kLargestFile);

}  // namespace samebits
