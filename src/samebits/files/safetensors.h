// The safetensors container: the length of a JSON header, the header, then the tensors' bytes.
#pragma once
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "samebits/base/function_ref.h"
#include "samebits/files/file.h"

namespace samebits {

struct Safetensors {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;
};

// Copies the tensors out. Throws ValueError if the bytes are not such a file.
Safetensors parse_safetensors(std::string_view bytes);

// The same without copying: each aligned tensor points into the file. Errors name it as `path`.
Safetensors map_safetensors(const MappedFile& file, const std::filesystem::path& path);

void write_safetensors(const Safetensors& file, FunctionRef<void(std::string_view)> write);

}  // namespace samebits
