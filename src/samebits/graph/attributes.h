// A node's named settings.
#pragma once
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "samebits/tensor/tensor.h"

namespace samebits {

using Ints = std::vector<int64_t>;
using Texts = std::vector<std::string>;
using Attribute =
    std::variant<int64_t, float, std::string, Ints, std::vector<float>, Tensor, Texts>;

class Attributes : public std::map<std::string, Attribute, std::less<>> {
 public:
  using map::map;

  // Null if it is absent. Throws TypeError if it has another type.
  template <typename T>
  const T* find_as(std::string_view name) const {
    const auto found = find(name);
    if (found == end()) {
      return nullptr;
    }
    if (const T* value = std::get_if<T>(&found->second)) {
      return value;
    }
    throw TypeError("the attribute '", name, "' has the wrong type");
  }

  int64_t integer(std::string_view name, int64_t fallback) const;
  // Throws ValueError if it is absent.
  int64_t integer(std::string_view name) const;
  float real(std::string_view name, float fallback) const;
  std::string_view text(std::string_view name, std::string_view fallback) const;

  // Equal for two sets exactly when they hold the same names and bytes.
  std::string key() const;
};

}  // namespace samebits
