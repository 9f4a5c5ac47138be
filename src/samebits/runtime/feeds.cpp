#include "samebits/runtime/feeds.h"

namespace samebits {

namespace {

struct NamedAxis {
  int64_t size;
  const Port* port;
};

std::string text_of(const std::vector<DeclaredDim>& declared) {
  std::vector<std::string> parts;
  for (const DeclaredDim& dim : declared) {
    const auto* size = std::get_if<int64_t>(&dim);
    const auto* name = std::get_if<std::string>(&dim);
    parts.push_back(size != nullptr ? std::to_string(*size) : (name != nullptr ? *name : "any"));
  }
  return concat('[', join(parts), ']');
}

void check_shape(const Port& port, const Shape& shape,
                 std::map<std::string_view, NamedAxis>& named) {
  const std::vector<DeclaredDim>& declared = *port.declared;
  const auto mismatch = [&](const std::string& detail) {
    return ValueError("the input '", port.name, "' has shape ", shape, "; the model needs ",
                      text_of(declared), detail);
  };
  if (shape.rank() != std::ssize(declared)) {
    throw mismatch("");
  }
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (const auto* size = std::get_if<int64_t>(&declared[axis]);
        size != nullptr && *size != shape[axis]) {
      throw mismatch("");
    }
    if (const auto* name = std::get_if<std::string>(&declared[axis])) {
      const NamedAxis& first =
          named.try_emplace(*name, NamedAxis{shape[axis], &port}).first->second;
      if (first.size != shape[axis]) {
        throw mismatch(concat(", and ", *name, " is ", first.size, " in '", first.port->name, "'"));
      }
    }
  }
}

// Gather would count a negative index from the end of the vocabulary, and -100 is a common label.
void check_token_ids(const Tensor& ids) {
  for (int64_t i = 0; i < ids.count(); ++i) {
    if (ids.integer_at(i) < 0) {
      throw ValueError("the input 'input_ids' holds ", ids.integer_at(i),
                       ", which is out of range: a token id is 0 or more");
    }
  }
}

}  // namespace

std::string port_names(const std::vector<Port>& ports) {
  std::vector<std::string_view> names;
  for (const Port& port : ports) {
    names.push_back(port.name);
  }
  return join(names);
}

std::vector<Tensor> check_feeds(const Graph& graph, const Feeds& feeds) {
  for (const Feeds::value_type& feed : feeds) {
    if (std::ranges::count(graph.inputs, feed.first, &Port::name) == 0) {
      throw ValueError("the model has no input '", feed.first, "'; its inputs are ",
                       port_names(graph.inputs));
    }
  }
  std::vector<Tensor> inputs;
  std::map<std::string_view, NamedAxis> named;
  for (const Port& port : graph.inputs) {
    const auto given = feeds.find(port.name);
    if (given == feeds.end()) {
      throw ValueError("the input '", port.name, "' is missing; the model needs ",
                       port_names(graph.inputs));
    }
    const Tensor& tensor = inputs.emplace_back(given->second);
    if (tensor.dtype() != graph.values[port.value].dtype) {
      throw TypeError("the input '", port.name, "' is ", tensor.dtype(), "; the model needs ",
                      graph.values[port.value].dtype);
    }
    if (port.name == "input_ids" && is_integer(tensor.dtype())) {
      check_token_ids(tensor);
    }
    if (port.declared) {
      check_shape(port, tensor.shape(), named);
    }
  }
  return inputs;
}

}  // namespace samebits
