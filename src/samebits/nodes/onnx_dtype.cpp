#include "samebits/nodes/onnx_dtype.h"

#include <algorithm>
#include <array>
#include <optional>

namespace samebits {

namespace {

struct OnnxType {
  const char* name;
  std::optional<DType> dtype;
};

// Indexed by TensorProto.DataType.
constexpr std::array<OnnxType, 27> kTypes{{{"UNDEFINED", {}},
                                           {"FLOAT", DType::kFloat32},
                                           {"UINT8", DType::kUInt8},
                                           {"INT8", DType::kInt8},
                                           {"UINT16", DType::kUInt16},
                                           {"INT16", DType::kInt16},
                                           {"INT32", DType::kInt32},
                                           {"INT64", DType::kInt64},
                                           {"STRING", {}},
                                           {"BOOL", DType::kBool},
                                           {"FLOAT16", DType::kFloat16},
                                           {"DOUBLE", DType::kFloat64},
                                           {"UINT32", DType::kUInt32},
                                           {"UINT64", DType::kUInt64},
                                           {"COMPLEX64", {}},
                                           {"COMPLEX128", {}},
                                           {"BFLOAT16", DType::kBFloat16},
                                           {"FLOAT8E4M3FN", {}},
                                           {"FLOAT8E4M3FNUZ", {}},
                                           {"FLOAT8E5M2", {}},
                                           {"FLOAT8E5M2FNUZ", {}},
                                           {"UINT4", {}},
                                           {"INT4", {}},
                                           {"FLOAT4E2M1", {}},
                                           {"FLOAT8E8M0", {}},
                                           {"UINT2", {}},
                                           {"INT2", {}}}};

}  // namespace

DType dtype_from_onnx(int64_t code) {
  const bool named = code >= 0 && code < std::ssize(kTypes);
  if (!named || !kTypes[code].dtype) {
    throw TypeError(
        "the element type ", named ? kTypes[code].name : concat("number ", code),
        " is not supported; floats of 16 to 64 bits, integers of 8 to 64 bits and bool are");
  }
  return *kTypes[code].dtype;
}

int64_t onnx_code(DType dtype) {
  return std::ranges::find(kTypes, std::optional(dtype), &OnnxType::dtype) - kTypes.begin();
}

}  // namespace samebits
