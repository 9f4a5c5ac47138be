// A graph has no sequences. Exporters mostly use one as a list that a Loop appends to and that is
// then concatenated, and a Loop's stacked outputs can say that too.
#pragma once
#include "samebits/onnx/model.h"

namespace samebits::onnx {

// Two lists that such a Loop gets, with an entry for each stacked output: the axis along which its
// slices are joined, and whether that axis is new.
inline constexpr const char* kJoinedAxes = "samebits.joined_axes";
inline constexpr const char* kNewAxes = "samebits.new_axes";

// Replaces those sequences, also in subgraphs and functions. Any other sequence stays.
void stack_sequences(Model& model);

}  // namespace samebits::onnx
