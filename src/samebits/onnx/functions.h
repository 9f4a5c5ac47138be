// The steps of a quantized model that ONNX has no operator for, as model-local functions.
//
// Other runtimes inline these bodies. samebits runs each as one kernel, but only if the file's body
// is exactly the one here, so a file always means what it says. Released bodies never change: a new
// formula takes a new name.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/onnx/model.h"

namespace samebits::onnx {

inline constexpr const char* kFunctionDomain = "samebits";
inline constexpr int64_t kFunctionVersion = 1;

// (x [..., in], int8 weight [in, out], scale [out]) -> y [..., out]
const Function& dynamic_linear_function(RowScaling scaling);
// Which of the two that is, if either.
std::optional<RowScaling> as_dynamic_linear(const Function& function);

// (x [samples, ...]) -> uint8 codes like x, scale [samples], uint8 zero point [samples]
const Function& quantize_samples_function(RowScaling scaling);
std::optional<RowScaling> as_quantize_samples(const Function& function);

// (x [..., size], int64 tile size [1]) -> x, quantized tile by tile and dequantized again
const Function& round_tiles_function(RowScaling scaling);
std::optional<RowScaling> as_round_tiles(const Function& function);

// (int8 table [rows, size], scale [rows], ids [...]) -> y [..., size]
const Function& embedding_function();

bool same_definition(const Function& a, const Function& b);

}  // namespace samebits::onnx
