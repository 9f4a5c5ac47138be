#include "samebits/files/json_reader.h"

#include <charconv>
#include <iomanip>

#include "samebits/base/error.h"

namespace samebits {

namespace {

void append_utf8(uint32_t point, std::string& to) {
  if (point < 0x80) {
    to += static_cast<char>(point);
    return;
  }
  const int more = 1 + static_cast<int>(point >= 0x800) + static_cast<int>(point >= 0x10000);
  to += static_cast<char>(0xFF80 >> more | point >> 6 * more);
  for (int byte = more - 1; byte >= 0; --byte) {
    to += static_cast<char>(0x80 | (point >> 6 * byte & 0x3F));
  }
}

}  // namespace

void JsonReader::skip_space() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
}

bool JsonReader::take(char wanted) {
  skip_space();
  const bool found = rest_.starts_with(wanted);
  rest_.remove_prefix(found ? 1 : 0);
  return found;
}

bool JsonReader::take_null() {
  constexpr std::string_view kNull = "null";
  skip_space();
  const bool found = rest_.starts_with(kNull);
  rest_.remove_prefix(found ? kNull.size() : 0);
  return found;
}

void JsonReader::expect(char wanted) {
  if (!take(wanted)) {
    throw ValueError("its JSON lacks a '", wanted, "'");
  }
}

void JsonReader::expect_end() {
  skip_space();
  if (!rest_.empty()) {
    throw ValueError("its JSON goes on after its end");
  }
}

char JsonReader::next() {
  if (rest_.empty()) {
    throw ValueError("its JSON ends inside a string");
  }
  const char first = rest_.front();
  rest_.remove_prefix(1);
  return first;
}

void JsonReader::object(FunctionRef<void(const std::string&)> read_value) {
  expect('{');
  if (take('}')) {
    return;
  }
  do {
    const std::string key = text();
    expect(':');
    read_value(key);
  } while (take(','));
  expect('}');
}

uint32_t JsonReader::utf16_unit() {
  const std::string digits{next(), next(), next(), next()};
  uint32_t unit = 0;
  if (std::from_chars(digits.data(), digits.data() + 4, unit, 16).ptr != digits.data() + 4) {
    throw ValueError("its JSON has a bad \\u escape");
  }
  return unit;
}

void JsonReader::append_escape(std::string& to) {
  constexpr std::string_view kNames = "\"\\/bfnrt";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  const char name = next();
  if (const size_t index = kNames.find(name); index != std::string_view::npos) {
    to += kMeanings[index];
    return;
  }
  if (name != 'u') {
    throw ValueError("its JSON has a bad escape");
  }
  uint32_t point = utf16_unit();
  if (point >= 0xD800 && point < 0xDC00 && rest_.starts_with("\\u")) {  // a surrogate pair
    rest_.remove_prefix(2);
    point = 0x10000 + ((point & 0x3FF) << 10) + (utf16_unit() & 0x3FF);
  }
  append_utf8(point, to);
}

std::string JsonReader::text() {
  expect('"');
  std::string result;
  for (char c = next(); c != '"'; c = next()) {
    if (c == '\\') {
      append_escape(result);
    } else {
      result += c;
    }
  }
  return result;
}

std::vector<int64_t> JsonReader::integers() {
  std::vector<int64_t> list;
  expect('[');
  if (take(']')) {
    return list;
  }
  do {
    skip_space();
    const auto [end, error] =
        std::from_chars(rest_.data(), rest_.data() + rest_.size(), list.emplace_back());
    if (error != std::errc()) {
      throw ValueError("its JSON has something else where a whole number belongs");
    }
    rest_.remove_prefix(end - rest_.data());
  } while (take(','));
  expect(']');
  return list;
}

std::string json_quoted(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool is_plain = byte >= ' ' && c != '"' && c != '\\';
    quoted += is_plain ? std::string(1, c)
                       : concat("\\u", std::hex, std::setfill('0'), std::setw(4), int{byte});
  }
  return quoted + '"';
}

}  // namespace samebits
