// Reads JSON whose structure the caller knows, without building a tree.
#pragma once
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "samebits/base/function_ref.h"

namespace samebits {

// Every method throws ValueError if the text does not go on as it expects.
class JsonReader {
 public:
  explicit JsonReader(std::string_view text) : rest_(text) {}

  // Calls read_value(key) for each member; that must read the member's value.
  void object(FunctionRef<void(const std::string&)> read_value);
  std::string text();
  std::vector<int64_t> integers();
  // If the next value is null, reads it.
  bool take_null();
  void expect_end();

 private:
  void skip_space();
  bool take(char wanted);
  void expect(char wanted);
  char next();
  uint32_t utf16_unit();
  void append_escape(std::string& to);

  std::string_view rest_;
};

// As a JSON string, with its quotation marks.
std::string json_quoted(std::string_view text);

}  // namespace samebits
