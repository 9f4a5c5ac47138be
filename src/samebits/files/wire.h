// The protobuf wire format, which is all that ONNX needs of protobuf.
#pragma once
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace samebits {

enum class WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

// Every accessor throws ModelError if the field has another wire type.
struct WireField {
  int64_t integer() const;
  float real() const;
  std::string_view view() const;
  std::string text() const { return std::string(view()); }
  // For repeated fields, which a writer may pack or not.
  void append_integers(std::vector<int64_t>& list) const;
  void append_fixed(std::string& bytes) const;

  uint64_t number = 0;
  WireType type = WireType::kVarint;
  uint64_t varint = 0;
  std::string_view payload;
};

// Takes the next field off the front of a message. Throws ModelError if it is damaged.
WireField take_field(std::string_view& message);

template <typename Visit>
void for_each_field(std::string_view message, Visit visit) {
  while (!message.empty()) {
    visit(take_field(message));
  }
}

// Calls visit(field) for each field of `message` that has this number.
template <typename Visit>
void for_fields(std::string_view message, uint64_t number, Visit visit) {
  for_each_field(message, [&](const WireField& field) {
    if (field.number == number) {
      visit(field);
    }
  });
}

// The value of the last field that has this number; empty or 0 if there is none.
inline std::string text_of(std::string_view message, uint64_t number) {
  std::string text;
  for_fields(message, number, [&](const WireField& field) { text = field.text(); });
  return text;
}

inline int64_t integer_of(std::string_view message, uint64_t number) {
  int64_t value = 0;
  for_fields(message, number, [&](const WireField& field) { value = field.integer(); });
  return value;
}

// A message under construction. Weights are referred to, not copied, so they must outlive it.
class WireWriter {
 public:
  WireWriter& integer(int number, int64_t value);
  WireWriter& real(int number, float value);
  WireWriter& text(int number, std::string_view value);
  WireWriter& borrowed(int number, std::string_view bytes);
  WireWriter& message(int number, const WireWriter& inner);

  int64_t size() const { return size_; }
  // The message's bytes, in order.
  std::vector<std::string_view> pieces() const;

 private:
  struct Piece {
    std::string owned;
    std::string_view borrowed;  // follows `owned`
  };

  void put(std::string_view bytes);
  void put_borrowed(std::string_view bytes);
  void put_varint(uint64_t value);
  void put_tag(int number, WireType type);

  std::vector<Piece> pieces_{1};
  int64_t size_ = 0;
};

}  // namespace samebits
