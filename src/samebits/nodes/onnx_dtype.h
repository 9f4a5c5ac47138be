// ONNX's numbers for dtypes, which Cast's attribute and the file format share.
#pragma once
#include "samebits/tensor/dtype.h"

namespace samebits {

// Throws TypeError, with ONNX's name for it, for a dtype that samebits lacks.
DType dtype_from_onnx(int64_t code);
int64_t onnx_code(DType dtype);

}  // namespace samebits
