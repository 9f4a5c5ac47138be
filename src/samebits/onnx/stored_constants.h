// Finds the large constants that a file already holds, so that a shared weight is stored once.
#pragma once
#include <map>
#include <optional>
#include <string>

#include "samebits/tensor/tensor.h"

namespace samebits {

class StoredConstants {
 public:
  // The name in the file of the first constant that has this dtype, shape and bytes.
  std::optional<std::string> find(const Tensor& tensor) const;
  void add(const std::string& name, const Tensor& tensor);

 private:
  // A comparison stops at the first byte that differs, so distinct weights are hardly read at all.
  struct ByBytes {
    bool operator()(const Tensor& a, const Tensor& b) const;
  };

  std::map<Tensor, std::string, ByBytes> names_;
};

}  // namespace samebits
