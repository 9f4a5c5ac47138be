// Reads an attribute that names one of a few choices.
#pragma once
#include <algorithm>
#include <initializer_list>

#include "samebits/graph/graph.h"

namespace samebits {

// `names` are in the order of Choice's values, and the first is the default.
template <typename Choice>
Choice choice_of(const Node& node, std::string_view attribute,
                 std::initializer_list<std::string_view> names) {
  const std::string_view name = node.attributes.text(attribute, *names.begin());
  const auto* found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) {
    throw ValueError(std::string(attribute), " is '", name, "'; it must be ", join(names, " or "));
  }
  return static_cast<Choice>(found - names.begin());
}

}  // namespace samebits
