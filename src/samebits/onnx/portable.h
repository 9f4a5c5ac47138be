// Respells the nodes of a Graph that ONNX's checker or ONNX Runtime would refuse in opset 21.
//
// A Graph holds the operators of every opset in one form, which is wider than that of opset 21, and
// samebits has kernels for dtypes that ONNX Runtime lacks. The results stay the same.
#pragma once
#include "samebits/graph/graph.h"

namespace samebits {

// The graph's dtypes and shapes must have been inferred. The result is only for write_onnx().
void make_portable(Graph& graph);

}  // namespace samebits
