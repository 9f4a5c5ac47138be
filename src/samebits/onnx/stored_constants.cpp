#include "samebits/onnx/stored_constants.h"

namespace samebits {

namespace {

constexpr int64_t kSmallestSharedBytes = 1024;

}  // namespace

std::optional<std::string> StoredConstants::find(const Tensor& tensor) const {
  for (auto [entry, end] = by_bytes_.equal_range(tensor.bytes()); entry != end; ++entry) {
    const auto& [name, stored] = entry->second;
    if (stored.same_bytes(tensor)) {
      return name;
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
