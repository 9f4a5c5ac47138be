#include "samebits/files/safetensors.h"

#include <array>
#include <cstring>

#include "samebits/base/checked.h"
#include "samebits/base/interrupt.h"
#include "samebits/files/json_reader.h"

namespace samebits {

namespace {

constexpr std::string_view kMetadataKey = "__metadata__";
// The format's own limit.
constexpr uint64_t kLargestHeader = 100'000'000;

// In the order of DType.
constexpr std::array<std::string_view, 13> kDTypeNames{
    "F32", "F64", "F16", "BF16", "I8", "U8", "I16", "U16", "I32", "U32", "I64", "U64", "BOOL"};

// `unclaimed` counts the bytes of `data` that no earlier tensor took. Without that bound, tensors
// that overlap could make a small file take any amount of memory.
Tensor read_tensor(JsonReader& json, const std::string& name, std::string_view data,
                   int64_t& unclaimed, const MappedFile* mapping) {
  std::string dtype_name;
  std::vector<int64_t> sizes;
  std::vector<int64_t> offsets;
  json.object([&](const std::string& key) {
    if (key == "dtype") {
      dtype_name = json.text();
    } else if (key == "shape" || key == "data_offsets") {
      (key == "shape" ? sizes : offsets) = json.integers();
    } else {
      throw ValueError("the tensor '", name, "' has the unknown field '", key, "'");
    }
  });
  const auto* found = std::find(kDTypeNames.begin(), kDTypeNames.end(), dtype_name);
  if (found == kDTypeNames.end()) {
    throw ValueError("the tensor '", name, "' has dtype '", dtype_name, "'; samebits reads ",
                     join(kDTypeNames));
  }
  const auto dtype = static_cast<DType>(found - kDTypeNames.begin());
  const Shape shape(sizes);
  const int64_t bytes = bytes_of(dtype, shape);
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] != checked_add(offsets[0], bytes) ||
      offsets[1] > std::ssize(data) || bytes > unclaimed) {
    throw ValueError("the ", bytes, " bytes of the tensor '", name,
                     "' are not where its offsets say; the file is truncated or damaged");
  }
  unclaimed -= bytes;
  poll_interrupt();
  const std::string_view own = data.substr(offsets[0], bytes);
  return mapping != nullptr ? mapping->tensor(own, dtype, shape)
                            : Tensor::copy_of(dtype, shape, own.data());
}

Safetensors parse(std::string_view bytes, const MappedFile* mapping) {
  uint64_t header_size = 0;
  if (bytes.size() <= sizeof(header_size) || bytes[sizeof(header_size)] != '{') {
    throw ValueError("it is not a safetensors file");
  }
  std::memcpy(&header_size, bytes.data(), sizeof(header_size));
  bytes.remove_prefix(sizeof(header_size));
  if (header_size > bytes.size()) {
    throw ValueError("it ends inside its header; the file is truncated or damaged");
  }
  if (header_size > kLargestHeader) {
    throw ValueError("its header has ", header_size, " bytes; at most ", kLargestHeader,
                     " are allowed");
  }
  const std::string_view data = bytes.substr(header_size);
  int64_t unclaimed = std::ssize(data);
  Safetensors file;
  JsonReader json(bytes.substr(0, header_size));
  json.object([&](const std::string& name) {
    if (name == kMetadataKey) {
      if (!json.take_null()) {  // as MLX writes it
        json.object([&](const std::string& key) { file.metadata[key] = json.text(); });
      }
    } else if (!file.tensors.emplace(name, read_tensor(json, name, data, unclaimed, mapping))
                    .second) {
      throw ValueError("it holds the tensor '", name, "' twice");
    }
  });
  json.expect_end();
  return file;
}

}  // namespace

Safetensors parse_safetensors(std::string_view bytes) { return parse(bytes, nullptr); }

Safetensors map_safetensors(const MappedFile& file, const std::filesystem::path& path) {
  try {
    return parse(file.bytes(), &file);
  } catch (const Error& error) {
    throw ValueError(error.in_file(path));
  }
}

void write_safetensors(const Safetensors& file, FunctionRef<void(std::string_view)> write) {
  // Wide elements first, so that every tensor is aligned for a reader that maps the file.
  std::vector<std::pair<std::string, Tensor>> tensors(file.tensors.begin(), file.tensors.end());
  std::stable_sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) {
    return size_of(a.second.dtype()) > size_of(b.second.dtype());
  });
  std::vector<std::string> entries;
  for (const auto& [key, value] : file.metadata) {
    entries.push_back(json_quoted(key) + ':' + json_quoted(value));
  }
  std::string header = concat('{', json_quoted(kMetadataKey), ":{", join(entries, ","), '}');
  int64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    if (name == kMetadataKey) {
      throw ValueError("safetensors reserves the name '", name, "'");
    }
    header +=
        concat(',', json_quoted(name), R"(:{"dtype":")",
               kDTypeNames[static_cast<size_t>(tensor.dtype())], R"(","shape":)", tensor.shape(),
               R"(,"data_offsets":)", Shape{offset, offset + tensor.bytes()}, '}');
    offset += tensor.bytes();
  }
  header += '}';
  const uint64_t header_size = round_up(std::ssize(header), sizeof(uint64_t));
  header.resize(header_size, ' ');
  write({reinterpret_cast<const char*>(&header_size), sizeof(header_size)});
  write(header);
  for (const auto& [name, tensor] : tensors) {
    write({tensor.data<char>(), static_cast<size_t>(tensor.bytes())});
  }
}

}  // namespace samebits
