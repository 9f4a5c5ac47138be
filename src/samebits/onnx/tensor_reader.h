// Reads TensorProto messages, with their data inline or in other files.
#pragma once
#include <map>

#include "samebits/files/file.h"
#include "samebits/tensor/tensor.h"

namespace samebits::onnx {

class TensorReader {
 public:
  TensorReader(std::filesystem::path model_path, std::shared_ptr<MappedFile> model_file)
      : model_path_(std::move(model_path)), model_file_(std::move(model_file)) {}

  // Throws TypeError for a dtype that samebits lacks, and ValueError if the data does not fit.
  // 4-bit tensors are read only with `nibble_shapes`, which gets their shapes.
  std::pair<std::string, Tensor> read(std::string_view message,
                                      std::map<std::string, Shape>* nibble_shapes = nullptr);

  int64_t external_bytes() const;

 private:
  struct Fields;

  Tensor read_external(const Fields& fields, DType dtype, const Shape& shape);
  const MappedFile& open_external(const std::string& location);

  std::filesystem::path model_path_;
  std::shared_ptr<MappedFile> model_file_;
  std::map<std::string, std::shared_ptr<MappedFile>> external_files_;
};

}  // namespace samebits::onnx
