// Finds the large constants that a file already holds, so that a shared weight is stored once.
#pragma once
#include <cstring>
#include <map>
#include <optional>
#include <string>

#include "samebits/tensor/tensor.h"

namespace samebits {

class StoredConstants {
 public:
  // The name in the file of the first constant that has this dtype, shape and bytes.
  std::optional<std::string> find(const Tensor& tensor) const {
    const auto found = names_.find(tensor);
    return found == names_.end() ? std::nullopt : std::optional(found->second);
  }

  void add(const std::string& name, const Tensor& tensor) {
    if (tensor.bytes() >= kSmallestSharedBytes) {
      names_.emplace(tensor, name);
    }
  }

 private:
  static constexpr int64_t kSmallestSharedBytes = 1024;

  // A comparison stops at the first byte that differs, so distinct weights are hardly read at all.
  struct ByBytes {
    bool operator()(const Tensor& a, const Tensor& b) const {
      if (a.dtype() != b.dtype()) {
        return a.dtype() < b.dtype();
      }
      return a.shape() == b.shape() ? std::memcmp(a.data(), b.data(), a.bytes()) < 0
                                    : std::ranges::lexicographical_compare(a.shape(), b.shape());
    }
  };

  std::map<Tensor, std::string, ByBytes> names_;
};

}  // namespace samebits
