// The smaller formats: safetensors with its JSON, the items stored in it, the names of calibration
// methods, packed tables, and a decoder's checkpoint. Whatever loads is then used.
#include "samebits/files/safetensors.h"
#include "samebits/files/tensor_file.h"
#include "samebits/ops/quantize.h"
#include "samebits/ops/table.h"
#include "support.h"

namespace samebits {

namespace {

void use(const Tensor& tensor) {
  for (const int64_t bits : {2, 4, 8}) {
    if (tensor.dtype() == DType::kUInt8) {
      may_refuse([&] {
        unpack_rowwise(fuzzing_context(), tensor, bits);
        embedding_bag(fuzzing_context(), tensor, bits, Tensor::of(std::vector<int64_t>{0, 1}),
                      Tensor::of(std::vector<int64_t>{0}));
      });
    }
  }
}

void use(const QTensor& q) {
  quantize(fuzzing_context(), dequantize(fuzzing_context(), q), q);
  from_codes(fuzzing_context(), q.codes(), q);
}

void use(Observer observer) {
  may_refuse([&] { observer.calibrate(fuzzing_context()); });
  observer.merge(Observer(observer));
  Shape shape = observer.state().parameter_shape;
  shape.push_back(3);
  observer.update(fuzzing_context(), Tensor::filled(DType::kFloat32, shape, 0.5F));
  observer.calibrate(fuzzing_context());
}

// As a checkpoint's reader does.
void use_mapped(std::string_view bytes) {
  const std::filesystem::path path = as_file(bytes);
  const auto file = std::make_shared<MappedFile>(path);
  for (const auto& [name, tensor] : map_safetensors(*file, path).tensors) {
    may_refuse(
        [&, &tensor = tensor] { dequantize(fuzzing_context(), QTensor::of_floats(tensor)); });
  }
}

void use_bytes(std::string_view bytes) {
  may_refuse([&] { CalibrationMethod(bytes).needs(); });
  const StoredItems items = items_from_bytes(bytes);
  for (const auto& [name, item] : items) {
    may_refuse([&, &item = item] { std::visit([](const auto& held) { use(held); }, item); });
  }
  use_mapped(bytes);
  items_from_bytes(items_to_bytes(items));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  may_refuse([&] { use_bytes({data, size}); });
  return 0;
}

}  // namespace samebits
