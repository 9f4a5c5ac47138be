#include "samebits/io/stored_constants.h"

namespace samebits {

namespace {

constexpr int64_t kSmallestSharedBytes = 1024;

bool is_transpose_of(const Tensor& a, const Tensor& b) {
  if (a.dtype() != DType::kInt8 || a.rank() != 2 ||
      b.shape() != Shape{a.shape()[1], a.shape()[0]}) {
    return false;
  }
  const int64_t rows = a.shape()[0];
  const int64_t columns = a.shape()[1];
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      if (a.data<int8_t>()[row * columns + column] != b.data<int8_t>()[column * rows + row]) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

std::optional<StoredConstants::Match> StoredConstants::find(const Tensor& tensor) const {
  for (auto [entry, end] = by_bytes_.equal_range(tensor.bytes()); entry != end; ++entry) {
    const auto& [name, stored] = entry->second;
    if (stored.dtype() != tensor.dtype()) {
      continue;
    }
    if (stored.shape() == tensor.shape() && stored.same_bytes(tensor)) {
      return Match{name, false};
    }
    if (is_transpose_of(stored, tensor)) {
      return Match{name, true};
    }
  }
  return std::nullopt;
}

void StoredConstants::add(const std::string& name, const Tensor& tensor) {
  if (tensor.bytes() >= kSmallestSharedBytes) {
    by_bytes_.emplace(tensor.bytes(), std::pair(name, tensor));
  }
}

}  // namespace samebits
