#include "samebits/onnx/stored_constants.h"

#include <cstring>

namespace samebits {

namespace {

constexpr int64_t kSmallestSharedBytes = 1024;

}  // namespace

bool StoredConstants::ByBytes::operator()(const Tensor& a, const Tensor& b) const {
  if (a.dtype() != b.dtype()) {
    return a.dtype() < b.dtype();
  }
  return a.shape() == b.shape() ? std::memcmp(a.data(), b.data(), a.bytes()) < 0
                                : std::lexicographical_compare(a.shape().begin(), a.shape().end(),
                                                               b.shape().begin(), b.shape().end());
}

std::optional<std::string> StoredConstants::find(const Tensor& tensor) const {
  const auto found = names_.find(tensor);
  return found == names_.end() ? std::nullopt : std::optional(found->second);
}

void StoredConstants::add(const std::string& name, const Tensor& tensor) {
  if (tensor.bytes() >= kSmallestSharedBytes) {
    names_.emplace(tensor, name);
  }
}

}  // namespace samebits
