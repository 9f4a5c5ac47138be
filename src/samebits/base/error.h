// The exceptions for every failure that a caller can cause. A message names the value, the cause
// and what is allowed, because the command line prints the message and nothing else.
#pragma once
#include <sstream>
#include <stdexcept>
#include <string>

namespace samebits {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename Range>
std::string join(const Range& items, const char* separator = ", ") {
  std::ostringstream text;
  const char* before = "";
  for (const auto& item : items) {
    text << before << item;
    before = separator;
  }
  return text.str();
}

// The parts of the message "cannot <action> '<path>': in <node>, <reason>". A part that does not
// apply is empty. Code that words an error differently reads these, and never parses a message.
struct ErrorFields {
  std::string action = {};  // "read", "write" or "load"
  std::string path = {};
  std::string node = {};  // as Node::label() describes it
  std::string reason = {};
};

class Error : public std::runtime_error {
 public:
  // The arguments are printed one after another, to make the reason.
  template <typename... Parts>
  explicit Error(const std::string& first, const Parts&... rest)
      : Error(ErrorFields{.reason = concat(first, rest...)}) {}
  explicit Error(const ErrorFields& fields) : Error(fields, message_of(fields)) {}
  Error(ErrorFields fields, const std::string& message)
      : std::runtime_error(message), fields_(std::move(fields)) {}

  const ErrorFields& fields() const { return fields_; }
  // The fields of an error that reports this one as having arisen in a node, or in a file.
  ErrorFields in_node(const std::string& node) const { return {.node = node, .reason = what()}; }
  ErrorFields in_file(const std::string& path) const { return {"load", path, "", what()}; }

 private:
  static std::string message_of(const ErrorFields& fields) {
    const auto& [action, path, node, reason] = fields;
    return (action.empty() ? "" : "cannot " + action + " '" + path + "': ") +
           (node.empty() ? "" : "in " + node + ", ") + reason;
  }

  ErrorFields fields_;
};

// An argument has the right type and a wrong value.
class ValueError : public Error {
 public:
  using Error::Error;
};

// An argument has the wrong type or dtype.
class TypeError : public Error {
 public:
  using Error::Error;
};

// A model is missing, malformed, or needs something that samebits lacks.
class ModelError : public Error {
 public:
  using Error::Error;
};

// The operating system refused a read or a write.
class FileError : public Error {
 public:
  using Error::Error;
};

}  // namespace samebits
