#include "samebits/onnx/tensor_reader.h"

#include <charconv>
#include <cstring>

#include "samebits/base/checked.h"
#include "samebits/files/wire.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/onnx/external_data.h"
#include "samebits/onnx/model.h"

namespace samebits::onnx {

struct TensorReader::Fields {
  explicit Fields(std::string_view message)
      : name(text_of(message, TensorField::kName)),
        element_type(integer_of(message, TensorField::kDataType)),
        is_external(integer_of(message, TensorField::kDataLocation) != 0) {
    for_each_field(message, [&](const WireField& field) {
      const uint64_t number = field.number;
      if (number == TensorField::kDims) {
        field.append_integers(dims);
      } else if (number == TensorField::kRawData) {
        raw = field.view();
      } else if (number == TensorField::kFloatData || number == TensorField::kDoubleData) {
        field.append_fixed(floats);
      } else if (number == TensorField::kInt32Data || number == TensorField::kInt64Data ||
                 number == TensorField::kUInt64Data) {
        field.append_integers(integers);
      } else if (number == TensorField::kExternalData) {
        external[text_of(field.view(), PairField::kKey)] = text_of(field.view(), PairField::kValue);
      }
    });
  }

  int64_t external_number(const char* key, int64_t fallback) const {
    const auto found = external.find(key);
    if (found == external.end()) {
      return fallback;
    }
    const std::string& text = found->second;
    int64_t number = -1;
    if (std::from_chars(text.data(), text.data() + text.size(), number).ptr !=
            text.data() + text.size() ||
        number < 0) {
      throw ValueError("its external ", key, " is '", text, "', which is not a size");
    }
    return number;
  }

  std::string name;
  int64_t element_type;
  bool is_external;
  std::vector<int64_t> dims;
  std::string_view raw;
  std::string floats;
  std::vector<int64_t> integers;
  std::map<std::string, std::string> external;
};

namespace {

void check_size(int64_t have, DType dtype, const Shape& shape) {
  if (have != bytes_of(dtype, shape)) {
    throw ValueError("it has ", have, " bytes of data, but ", dtype, " of shape ", shape, " takes ",
                     bytes_of(dtype, shape));
  }
}

Tensor from_file(const MappedFile& file, std::string_view bytes, DType dtype, const Shape& shape) {
  check_size(std::ssize(bytes), dtype, shape);
  return file.tensor(bytes, dtype, shape);
}

// Narrow types, 16-bit floats among them, keep their bits in the low end of an integer each.
Tensor from_integers(const std::vector<int64_t>& integers, DType dtype, const Shape& shape) {
  const int64_t size = size_of(dtype);
  check_size(std::ssize(integers) * size, dtype, shape);
  Tensor tensor(dtype, shape);
  for (int64_t i = 0; i < tensor.count(); ++i) {
    std::memcpy(tensor.data() + i * size, &integers[i], size);
  }
  return tensor;
}

}  // namespace

std::pair<std::string, Tensor> TensorReader::read(std::string_view message,
                                                  std::map<std::string, Shape>* nibble_shapes) {
  const Fields fields(message);
  try {
    Shape shape(fields.dims);
    DType dtype = fields.element_type == kInt4 ? DType::kInt8 : DType::kUInt8;
    if (nibble_shapes != nullptr &&
        (fields.element_type == kInt4 || fields.element_type == kUInt4)) {
      (*nibble_shapes)[fields.name] = shape;
      shape = {ceil_div(shape.count(), 2)};
    } else {
      dtype = dtype_from_onnx(fields.element_type);
    }
    if (fields.is_external) {
      return {fields.name, read_external(fields, dtype, shape)};
    }
    if (!fields.raw.empty()) {
      return {fields.name, from_file(*model_file_, fields.raw, dtype, shape)};
    }
    if (dtype != DType::kFloat32 && dtype != DType::kFloat64) {
      return {fields.name, from_integers(fields.integers, dtype, shape)};
    }
    check_size(std::ssize(fields.floats), dtype, shape);
    return {fields.name, Tensor::copy_of(dtype, shape, fields.floats.data())};
  } catch (const TypeError& error) {
    throw TypeError("in the tensor '", fields.name, "', ", error.what());
  } catch (const Error& error) {
    throw ValueError("the tensor '", fields.name, "' cannot be read: ", error.what());
  }
}

Tensor TensorReader::read_external(const Fields& fields, DType dtype, const Shape& shape) {
  const auto location = fields.external.find("location");
  if (location == fields.external.end()) {
    throw ValueError("its data is external, and no location is given");
  }
  const MappedFile& file = open_external(location->second);
  const int64_t offset = fields.external_number("offset", 0);
  const int64_t length = fields.external_number("length", bytes_of(dtype, shape));
  const int64_t size = std::ssize(file.bytes());
  if (offset > size || length > size - offset) {
    throw ValueError("its external data file '", location->second, "' has ", size,
                     " bytes, too few for ", length, " at offset ", offset,
                     "; is that file truncated, or a Git LFS pointer?");
  }
  return from_file(file, file.bytes().substr(offset, length), dtype, shape);
}

const MappedFile& TensorReader::open_external(const std::string& location) {
  if (const auto open = external_files_.find(location); open != external_files_.end()) {
    return *open->second;
  }
  const std::filesystem::path real = resolve_external(model_path_, location);
  return *external_files_.emplace(location, std::make_shared<MappedFile>(real)).first->second;
}

int64_t TensorReader::external_bytes() const {
  int64_t total = 0;
  for (const auto& [location, file] : external_files_) {
    total += std::ssize(file->bytes());
  }
  return total;
}

}  // namespace samebits::onnx
