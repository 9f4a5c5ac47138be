// Reads and writes ONNX files.
#pragma once
#include "samebits/onnx/model.h"

namespace samebits {

struct LoadedModel {
  // Its large constants point into the mapped file.
  Graph graph;
  int64_t stored_bytes;
};

// Throws ModelError, naming the file, for anything that is wrong with it. Declared shapes are
// believed for the model's inputs alone.
LoadedModel read_onnx(const std::filesystem::path& path);

// Writes opset 21, atomically, and returns the number of bytes. The graph may hold weights,
// standard operators, and the operators that onnx/functions.cpp has a function for.
int64_t write_onnx(const Graph& graph, const std::filesystem::path& path,
                   int64_t largest_file = onnx::kLargestFile);

}  // namespace samebits
