// The element types of plain tensors.
#pragma once
#include <cstdint>
#include <iosfwd>
#include <string_view>

#include "samebits/base/error.h"

namespace samebits {

enum class DType : uint8_t {
  kFloat32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kBool
};

// The name that NumPy gives the type.
std::string_view name_of(DType dtype);
int64_t size_of(DType dtype);
bool is_floating(DType dtype);
bool is_integer(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

// Calls body(T{}) with the C++ type of `dtype`. A bool is a uint8_t that holds 0 or 1.
template <typename Body>
void with_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
    case DType::kInt8:
      return body(int8_t{});
    case DType::kBool:
    case DType::kUInt8:
      return body(uint8_t{});
    case DType::kInt16:
      return body(int16_t{});
    case DType::kUInt16:
      return body(uint16_t{});
    case DType::kInt32:
      return body(int32_t{});
    case DType::kUInt32:
      return body(uint32_t{});
    case DType::kInt64:
      return body(int64_t{});
    case DType::kUInt64:
      return body(uint64_t{});
    case DType::kFloat16:
    case DType::kBFloat16:
      break;
  }
  throw TypeError("samebits does not compute in ", dtype, "; cast to float32 first");
}

// Calls body(T{}) with an unsigned type of the same size, for code that only moves elements.
template <typename Body>
void with_storage(DType dtype, Body body) {
  switch (size_of(dtype)) {
    case 1:
      return body(uint8_t{});
    case 2:
      return body(uint16_t{});
    case 4:
      return body(uint32_t{});
    default:
      return body(uint64_t{});
  }
}

}  // namespace samebits
