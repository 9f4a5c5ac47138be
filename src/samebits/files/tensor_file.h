// Quantized tensors, observers and plain tensors in one safetensors file. docs/formats.md defines
// the layout; every later release must open every format version.
#pragma once
#include <filesystem>
#include <map>
#include <variant>

#include "samebits/calib/observer.h"

namespace samebits {

inline constexpr int64_t kTensorFormatVersion = 1;

using Stored = std::variant<Tensor, QTensor, Observer>;
using StoredItems = std::map<std::string, Stored>;

// Atomic. Equal items give equal bytes.
void save_items(const StoredItems& items, const std::filesystem::path& path);
// Throws FileError if the file cannot be read and ValueError if it is damaged. Any safetensors file
// opens, as plain tensors.
StoredItems load_items(const std::filesystem::path& path);

// The same bytes, in memory.
std::string items_to_bytes(const StoredItems& items);
StoredItems items_from_bytes(std::string_view bytes);

}  // namespace samebits
