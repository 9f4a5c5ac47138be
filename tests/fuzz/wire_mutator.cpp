// Changes one field of a protobuf message, at any depth, and mends the lengths around it. Changes
// to plain bytes would mostly be refused by the first check of a length.
#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "samebits/base/error.h"
#include "samebits/files/wire.h"
#include "samebits/onnx/lift.h"

extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t capacity);

namespace samebits {

namespace {

constexpr std::array<int64_t, 20> kEdges{0,
                                         1,
                                         2,
                                         3,
                                         4,
                                         7,
                                         17,
                                         65,
                                         -1,
                                         -2,
                                         -5,
                                         1000,
                                         1 << 20,
                                         INT32_MAX,
                                         int64_t{1} << 32,
                                         int64_t{1} << 39,
                                         int64_t{1} << 62,
                                         INT64_MAX,
                                         INT64_MIN,
                                         INT32_MIN};

// None if the bytes are no message.
std::vector<WireField> fields_in(std::string_view bytes) {
  std::vector<WireField> fields;
  try {
    for_each_field(bytes, [&](const WireField& field) { fields.push_back(field); });
  } catch (const Error&) {
    fields.clear();
  }
  return fields;
}

std::string encoded(const std::vector<WireField>& fields) {
  WireWriter writer;
  for (const WireField& field : fields) {
    const int number = static_cast<uint8_t>(field.number);
    if (field.type == WireType::kVarint) {
      writer.integer(number, field.integer());
    } else if (field.type == WireType::kFixed32) {
      writer.real(number, field.real());
    } else {
      writer.text(number, field.payload);
    }
  }
  return join(writer.pieces(), "");
}

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  std::string mutate(std::string_view bytes) {
    constexpr size_t kPlainChangeOneIn = 24;
    static const std::vector<std::string> operators = supported_operators();
    if (std::count(operators.begin(), operators.end(), bytes) > 0) {
      return operators[below(operators.size())];
    }
    std::vector<WireField> fields = fields_in(bytes);
    if (fields.empty() || below(kPlainChangeOneIn) == 0) {
      return mutate_plain(std::string(bytes));
    }
    const auto chosen = choose(fields);
    std::string payload;
    if (below(kPlainChangeOneIn) == 0) {
      fields.erase(chosen);
    } else if (below(kPlainChangeOneIn) == 0) {
      fields.insert(chosen, WireField(*chosen));
    } else if (chosen->type == WireType::kVarint) {
      chosen->varint = below(2) == 0 ? edge() : chosen->varint + below(5) - 2;
    } else {
      payload = mutate(chosen->payload);
      payload.resize(chosen->type == WireType::kFixed32 ? sizeof(float) : payload.size());
      chosen->payload = payload;
    }
    return encoded(fields);
  }

 private:
  size_t below(size_t count) { return random_() % count; }
  int64_t edge() { return kEdges[below(kEdges.size())]; }

  // A large field has more to change, up to a point: weights matter little.
  std::vector<WireField>::iterator choose(std::vector<WireField>& fields) {
    std::vector<double> weights;
    for (const WireField& field : fields) {
      weights.push_back(static_cast<double>(std::clamp<size_t>(field.payload.size(), 8, 100)));
    }
    return fields.begin() + std::discrete_distribution(weights.begin(), weights.end())(random_);
  }

  std::string mutate_plain(std::string bytes) {
    const size_t size = bytes.size();
    if (const int64_t value = edge(); size > 0 && size % sizeof(value) == 0 && below(4) != 0) {
      std::memcpy(&bytes[below(size / sizeof(value)) * sizeof(value)], &value, sizeof(value));
      return bytes;
    }
    bytes.resize(size + sizeof(int64_t));
    bytes.resize(LLVMFuzzerMutate(bytes.data(), size, bytes.size()));
    return bytes;
  }

  std::minstd_rand random_;
};

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t capacity, unsigned seed) {
  return Mutator(seed).mutate({data, size}).copy(data, capacity);
}

}  // namespace samebits
