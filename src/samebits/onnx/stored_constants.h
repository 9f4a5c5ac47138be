// Finds the large constants that a file already holds, so that a shared weight is stored once.
#pragma once
#include <map>
#include <optional>
#include <string>

#include "samebits/tensor/tensor.h"

namespace samebits {

class StoredConstants {
 public:
  // Its name in the file.
  std::optional<std::string> find(const Tensor& tensor) const;
  void add(const std::string& name, const Tensor& tensor);

 private:
  std::multimap<int64_t, std::pair<std::string, Tensor>> by_bytes_;
};

}  // namespace samebits
