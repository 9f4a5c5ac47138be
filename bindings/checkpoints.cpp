// The weights in other tools' files, as a Graph takes them.
#include <nanobind/stl/shared_ptr.h>

#include "bindings.h"
#include "samebits/files/safetensors.h"
#include "samebits/formats/block_parts.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

// A mapped tensor that is no weight by itself.
struct StoredIntegers {
  Tensor tensor;
};

nb::typed<nb::dict, std::string, std::variant<QTensor, StoredIntegers>> safetensors_of(
    const MappedFile& file, const std::filesystem::path& path) {
  ThreadPool alone(1);
  nb::dict weights;
  for (auto& [name, tensor] : map_safetensors(file, path).tensors) {
    if (tensor.dtype() == DType::kFloat64) {
      tensor = cast(alone, tensor, DType::kFloat32);
    }
    weights[text(name)] = is_floating(tensor.dtype()) ? nb::cast(QTensor::of_floats(tensor))
                                                      : nb::cast(StoredIntegers{tensor});
  }
  return weights;
}

std::string_view part_of(const MappedFile& file, size_t offset, size_t count) {
  if (offset > file.bytes().size() || count > file.bytes().size() - offset) {
    throw ValueError("the file ends at byte ", file.bytes().size(), ", before ", count,
                     " bytes from byte ", offset, " on");
  }
  return file.bytes().substr(offset, count);
}

// For a format whose storage is all of it: a plain one, or one in blocks.
QTensor whole_weight(const Format& format, const Shape& shape, const Tensor& storage) {
  return format.is_plain() ? QTensor(Quantization::as_stored(format, {shape, {}}, {}), storage)
                           : matrix_of_blocks(format, shape, storage);
}

const Format& whole_format(std::string_view name) {
  return format_named(name, "the format",
                      [](const Format& own) { return own.is_plain() || own.blocks != nullptr; });
}

QTensor mapped_weight(const MappedFile& file, size_t offset, std::string_view name,
                      const Ints& sizes) {
  const Format& format = whole_format(name);
  const Shape shape(sizes);
  const int64_t bytes = format.bytes_for(shape.count());
  return whole_weight(format, shape,
                      file.tensor(part_of(file, offset, bytes), DType::kUInt8, {bytes}));
}

// A matrix with parameters for each tile of each row, which stay in the dtypes that they have.
QTensor tiled_weight(std::string_view name, const Ints& shape, const Tensor& storage,
                     int64_t tile_size, const Tensor& scale, const std::optional<Tensor>& zeros) {
  const Format& format = quantized_format(name);
  const Grouping grouping(Shape(shape), {0, tile_size});
  check_grouping(format, grouping);
  if (format.scale_table != nullptr ? scale.dtype() != DType::kUInt8
                                    : !is_floating(scale.dtype()) || size_of(scale.dtype()) > 4) {
    throw TypeError("the scales are ", scale.dtype(), ", which ", name, " does not take");
  }
  QTensor weight(
      Quantization::as_stored(format, grouping, scale.clone(), zeros ? zeros->clone() : Tensor()),
      storage.clone());
  check_reserved_codes(weight);
  return weight;
}

// A QTensor among them is plain.
void save_safetensors(const std::filesystem::path& path,
                      const std::map<std::string, QTensor>& floats,
                      const std::map<std::string, Tensor>& arrays) {
  Safetensors file;
  file.metadata = {{"format", "pt"}};
  file.tensors.insert(arrays.begin(), arrays.end());
  for (const auto& [name, weight] : floats) {
    file.tensors[name] = weight.codes();
  }
  AtomicFile output(path);
  write_safetensors(file, [&](std::string_view piece) { output.write(piece); });
  output.commit();
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<StoredIntegers>(module, "StoredIntegers").def("array", [](const StoredIntegers& own) {
    return own.tensor.clone();
  });
  nb::class_<MappedFile>(module, "MappedFile")
      .def(nb::new_(
          [](const std::filesystem::path& path) { return std::make_shared<MappedFile>(path); }))
      .def_prop_ro("size", [](const MappedFile& file) { return file.bytes().size(); })
      .def("read",
           [](const MappedFile& file, size_t offset, size_t count) {
             return nb::bytes(part_of(file, offset, count).data(), count);
           })
      .def("safetensors", safetensors_of)
      .def("weight", mapped_weight, "offset"_a, "format"_a, "shape"_a);
  module.def("whole_weight", [](std::string_view name, const Ints& shape, const Tensor& storage) {
    return whole_weight(whole_format(name), Shape(shape), storage.clone());
  });
  module.def("reshaped_floats", [](const QTensor& floats, const Ints& shape) {
    return QTensor::of_floats(floats.codes().reshaped(Shape(shape)));
  });
  module.def("save_safetensors", save_safetensors, Released());
  module.def("tiled_weight", tiled_weight, "format"_a, "shape"_a, "storage"_a, "tile_size"_a,
             "scale"_a, "zero_point"_a.none());
}

}  // namespace samebits
