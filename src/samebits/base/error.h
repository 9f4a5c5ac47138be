// Every failure that a caller can cause is one of these. A message names the value, the cause and
// what is allowed, because the command line prints it and nothing else.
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

class Error : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Error(const std::string& first, const Parts&... rest)
      : std::runtime_error(concat(first, rest...)) {}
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
