#include "samebits/tensor/dtype.h"

#include <array>

namespace samebits {

namespace {

struct Traits {
  std::string_view name;
  int64_t size;
};

// In the order of DType.
constexpr std::array<Traits, 13> kTraits{{{"float32", 4},
                                          {"float64", 8},
                                          {"float16", 2},
                                          {"bfloat16", 2},
                                          {"int8", 1},
                                          {"uint8", 1},
                                          {"int16", 2},
                                          {"uint16", 2},
                                          {"int32", 4},
                                          {"uint32", 4},
                                          {"int64", 8},
                                          {"uint64", 8},
                                          {"bool", 1}}};

}  // namespace

std::string_view name_of(DType dtype) { return kTraits[static_cast<size_t>(dtype)].name; }

int64_t size_of(DType dtype) { return kTraits[static_cast<size_t>(dtype)].size; }

bool is_floating(DType dtype) { return dtype <= DType::kBFloat16; }

bool is_integer(DType dtype) { return !is_floating(dtype) && dtype != DType::kBool; }

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

}  // namespace samebits
