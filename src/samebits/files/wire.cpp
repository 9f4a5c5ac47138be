#include "samebits/files/wire.h"

#include <cstring>

#include "samebits/base/error.h"

namespace samebits {

namespace {

constexpr int kTypeBits = 3;
constexpr uint8_t kMoreBytes = 0x80;

std::string_view take_bytes(std::string_view& message, uint64_t count) {
  if (count > message.size()) {
    throw ModelError("a field of ", count, " bytes starts where only ", message.size(),
                     " are left");
  }
  const std::string_view bytes = message.substr(0, count);
  message.remove_prefix(count);
  return bytes;
}

uint64_t take_varint(std::string_view& message) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(take_bytes(message, 1).front());
    value |= static_cast<uint64_t>(byte & ~kMoreBytes) << shift;
    if ((byte & kMoreBytes) == 0) {
      return value;
    }
  }
  throw ModelError("a number is longer than 64 bits");
}

void expect(const WireField& field, bool fits) {
  if (!fits) {
    throw ModelError("field ", field.number, " has the wrong wire type");
  }
}

}  // namespace

int64_t WireField::integer() const {
  expect(*this, type == WireType::kVarint);
  return static_cast<int64_t>(varint);
}

float WireField::real() const {
  expect(*this, type == WireType::kFixed32);
  float value = 0;
  std::memcpy(&value, payload.data(), sizeof(value));
  return value;
}

std::string_view WireField::view() const {
  expect(*this, type == WireType::kBytes);
  return payload;
}

void WireField::append_integers(std::vector<int64_t>& list) const {
  if (type != WireType::kBytes) {
    list.push_back(integer());
    return;
  }
  for (std::string_view rest = payload; !rest.empty();) {
    list.push_back(static_cast<int64_t>(take_varint(rest)));
  }
}

void WireField::append_fixed(std::string& bytes) const {
  expect(*this, type != WireType::kVarint);
  bytes += payload;
}

WireField take_field(std::string_view& message) {
  const uint64_t tag = take_varint(message);
  WireField field{tag >> kTypeBits, static_cast<WireType>(tag & ((1 << kTypeBits) - 1)), 0, {}};
  expect(field, field.number != 0);
  switch (field.type) {
    case WireType::kVarint:
      field.varint = take_varint(message);
      break;
    case WireType::kFixed64:
      field.payload = take_bytes(message, sizeof(uint64_t));
      break;
    case WireType::kFixed32:
      field.payload = take_bytes(message, sizeof(uint32_t));
      break;
    case WireType::kBytes:
      field.payload = take_bytes(message, take_varint(message));
      break;
    default:
      expect(field, false);
  }
  return field;
}

void WireWriter::put(std::string_view bytes) {
  pieces_.back().owned += bytes;
  size_ += std::ssize(bytes);
}

void WireWriter::put_borrowed(std::string_view bytes) {
  if (!bytes.empty()) {
    pieces_.back().borrowed = bytes;
    pieces_.emplace_back();
    size_ += std::ssize(bytes);
  }
}

void WireWriter::put_varint(uint64_t value) {
  do {
    const auto byte =
        static_cast<char>((value & (kMoreBytes - 1)) | (value >= kMoreBytes ? kMoreBytes : 0));
    put({&byte, 1});
    value >>= 7;
  } while (value != 0);
}

void WireWriter::put_tag(int number, WireType type) {
  put_varint(number << kTypeBits | static_cast<int>(type));
}

WireWriter& WireWriter::integer(int number, int64_t value) {
  put_tag(number, WireType::kVarint);
  put_varint(value);
  return *this;
}

WireWriter& WireWriter::real(int number, float value) {
  put_tag(number, WireType::kFixed32);
  put({reinterpret_cast<const char*>(&value), sizeof(value)});
  return *this;
}

WireWriter& WireWriter::text(int number, std::string_view value) {
  put_tag(number, WireType::kBytes);
  put_varint(value.size());
  put(value);
  return *this;
}

WireWriter& WireWriter::borrowed(int number, std::string_view bytes) {
  put_tag(number, WireType::kBytes);
  put_varint(bytes.size());
  put_borrowed(bytes);
  return *this;
}

WireWriter& WireWriter::message(int number, const WireWriter& inner) {
  put_tag(number, WireType::kBytes);
  put_varint(inner.size_);
  for (const Piece& piece : inner.pieces_) {
    put(piece.owned);
    put_borrowed(piece.borrowed);
  }
  return *this;
}

std::vector<std::string_view> WireWriter::pieces() const {
  std::vector<std::string_view> all;
  for (const Piece& piece : pieces_) {
    all.insert(all.end(), {piece.owned, piece.borrowed});
  }
  return all;
}

}  // namespace samebits
