// The steps of a quantized model that ONNX has no operator for, as model-local functions.
//
// Other runtimes inline these bodies. samebits runs each as one kernel, but only if the file's body
// is exactly the one here, so a file always means what it says. Released bodies never change: a new
// formula takes a new name.
#pragma once
#include "samebits/formats/format.h"
#include "samebits/onnx/model.h"

namespace samebits::onnx {

inline constexpr const char* kFunctionDomain = "samebits";
inline constexpr int64_t kFunctionVersion = 1;

// Ties a function to the operator that runs it, for the reader and the writer alike.
struct OperatorFunction {
  Function function;
  std::string op;
  // What the body fixes. The node's other attributes are the call's: those in function.defaults.
  Attributes attributes = {};
};

// The function with just this body, or for a node of this operator and these attributes; else null.
const OperatorFunction* operator_function_like(const Function& function);
const OperatorFunction* operator_function_for(const samebits::Node& node);

// The row for RoundCalibratedTiles with this calibration method.
OperatorFunction calibrated_tiles_function(const char* name, const std::string& method);

// The fused operators of a language model, which decoder_functions.cpp writes.
// (x [..., size], gain [size]), with the attribute epsilon
Function make_rms_norm();
// (x [batch, tokens, heads, size], cosines and sines that broadcast to x)
Function make_rotary();
// (int64 positions [batch, tokens], int64 limit) -> bool of that shape
Function make_is_long_context();

// In attention_functions.cpp: the row for Attention with these attributes. Its function takes
// (query, key and value [batch, tokens, heads, size], a mask that is added to the scores), with the
// attributes scale and group. Each head of the key and value serves `group` heads of the query.
// A capped one has the attribute inner_scale too, and one in integers has nan_rows_are_zero.
OperatorFunction attention_function(const char* name, bool is_capped, int64_t code_bits);

// These two are in expert_functions.cpp, and nodes/experts.h describes them.
Function make_expert_rows();
Function make_add_expert();

// In block_functions.cpp: (uint8 bytes, int64 shape [2]) -> the float32 matrix
Function make_block_decoder(const char* name, const Format& format);

// These three are in low_bit_functions.cpp.
// (x [..., size], gain [size], signs [size])
Function make_hadamard(bool is_transposed);
// For a format that is not an integer one: (uint8 bytes, int64 shape [2], scale [rows, tiles],
// int64 tile size [1], and a tensor scale if the format has one) -> the float32 matrix
Function make_decoder(const Format& format);
// (uint8 bytes, int64 shape, int64 bits [1]) -> codes of that shape, a byte each
Function make_unpack(const char* name, bool is_signed);

// For writing bodies.
Function make_function(const char* name, std::vector<std::string> inputs,
                       std::vector<std::string> outputs, std::vector<Node> nodes = {});
void append(Function& function, const std::vector<Node>& nodes);
Node constant(const char* name, Tensor value);
// A constant that holds the caller's attribute of the same name. `kind` is Constant's attribute.
Node from_attribute(const char* name, const char* kind);
Node cast(const char* from, const char* to, DType dtype);

}  // namespace samebits::onnx
