// The fused operators of a language model, as model-local functions. functions.h has the rules.
#pragma once
#include "samebits/onnx/functions.h"

namespace samebits::onnx {

// (x [..., size], gain [size]), with the attribute epsilon
Function make_rms_norm();
// (x [batch, tokens, heads, size], cosines and sines that broadcast to x)
Function make_rotary();
// (query, key and value [batch, tokens, heads, size], a mask that is added to the scores), with the
// attributes scale and group. Each head of the key and value serves `group` heads of the query.
Function make_attention();

}  // namespace samebits::onnx
