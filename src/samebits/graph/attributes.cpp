#include "samebits/graph/attributes.h"

namespace samebits {

namespace {

void append(std::string& key, const void* data, size_t bytes) {
  key += std::to_string(bytes) + ':';
  key.append(static_cast<const char*>(data), bytes);
}

template <typename T>
void append(std::string& key, const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    append(key, &value, sizeof(value));
  } else if constexpr (std::is_same_v<T, Tensor>) {
    key += name_of(value.dtype());
    append(key, value.shape().begin(), value.rank() * sizeof(int64_t));
    append(key, value.data(), value.bytes());
  } else if constexpr (std::is_same_v<T, Texts>) {
    append(key, value.size());
    std::for_each(value.begin(), value.end(), [&](const auto& text) { append(key, text); });
  } else {
    append(key, value.data(), value.size() * sizeof(typename T::value_type));
  }
}

}  // namespace

int64_t Attributes::integer(std::string_view name, int64_t fallback) const {
  const auto* value = find_as<int64_t>(name);
  return value != nullptr ? *value : fallback;
}

int64_t Attributes::integer(std::string_view name) const {
  if (!contains(name)) {
    throw ValueError("the attribute '", name, "' is missing");
  }
  return integer(name, 0);
}

float Attributes::real(std::string_view name, float fallback) const {
  const auto* value = find_as<float>(name);
  return value != nullptr ? *value : fallback;
}

std::string_view Attributes::text(std::string_view name, std::string_view fallback) const {
  const auto* value = find_as<std::string>(name);
  return value != nullptr ? *value : fallback;
}

std::string Attributes::key() const {
  std::string key;
  for (const auto& [name, value] : *this) {
    append(key, name);
    append(key, value.index());
    std::visit([&](const auto& held) { append(key, held); }, value);
  }
  return key;
}

}  // namespace samebits
