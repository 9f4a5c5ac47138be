#include "samebits/quantize/journal.h"

#include <iterator>
#include <sstream>

#include "samebits/files/safetensors.h"
#include "samebits/ops/fingerprint.h"

namespace samebits {

namespace {

std::filesystem::path path_of(const Journal& journal, const LayerJob& job) {
  return journal.folder / concat("layer-", job.layer.graph, '-', job.layer.node, ".safetensors");
}

std::string seal_of(const Journal& journal, const Safetensors& file) {
  Digest digest;
  for (const auto& [name, tensor] : file.tensors) {
    digest.add(tensor);
  }
  return concat(journal.identity, ' ', digest.hex());
}

template <typename T>
std::vector<T> vector_in(const Safetensors& file, const char* name) {
  const Tensor& tensor = file.tensors.at(name);
  return {tensor.data<T>(), tensor.data<T>() + tensor.count()};
}

}  // namespace

void Journal::write(const LayerJob& job) const {
  if (folder.empty()) {
    return;
  }
  const QuantizedLayer& result = *job.result;
  const QTensor& weight = *result.weight;
  Safetensors file;
  file.tensors = {
      {"codes", weight.storage()},
      {"layout", Tensor::of(Ints{weight.shape()[0], weight.shape()[1],
                                 weight.granularity().tile_size.value()})},
      {"tensor_scale", Tensor::of(weight.tensor_scale())},
      {"offsets",
       Tensor::copy_of(DType::kFloat64, {std::ssize(result.offsets)}, result.offsets.data())},
      {"shift", Tensor::of(result.smoothing.shift)},
      {"gain", Tensor::of(result.smoothing.gain)},
      {"rotation_gain", Tensor::of(result.rotation.gain)},
      {"rotation_signs", Tensor::of(result.rotation.signs)},
  };
  for (const auto& [name, part] :
       {std::pair("scale", weight.scale()), {"zero_point", weight.zero_point()}}) {
    if (part) {
      file.tensors[name] = part;
    }
  }
  file.metadata = {{"seal", seal_of(*this, file)}, {"cures", join(result.cures, " ")}};
  AtomicFile output(path_of(*this, job));
  write_safetensors(file, [&](std::string_view piece) { output.write(piece); });
  output.commit();
}

std::shared_ptr<const QuantizedLayer> Journal::read(const LayerJob& job) const {
  if (folder.empty()) {
    return nullptr;
  }
  try {
    Safetensors file = parse_safetensors(MappedFile(path_of(*this, job)).bytes());
    if (file.metadata["seal"] != seal_of(*this, file)) {
      return nullptr;
    }
    const Ints layout = vector_in<int64_t>(file, "layout");
    const Quantization quantization = Quantization::as_stored(
        *job.rule.weight_format, {{layout.at(0), layout.at(1)}, {0, layout.at(2)}},
        job.rule.weight_format->blocks != nullptr ? Tensor() : file.tensors.at("scale"),
        file.tensors["zero_point"], vector_in<float>(file, "tensor_scale").at(0));
    std::istringstream cures(file.metadata["cures"]);
    return std::make_shared<QuantizedLayer>(QuantizedLayer{
        std::make_shared<QTensor>(quantization, file.tensors.at("codes")),
        vector_in<double>(file, "offsets"),
        {vector_in<float>(file, "shift"), vector_in<float>(file, "gain")},
        {std::istream_iterator<std::string>(cures), {}},
        {vector_in<float>(file, "rotation_gain"), vector_in<float>(file, "rotation_signs")}});
  } catch (const Error&) {  // it is missing or damaged, and the layer is done again
    return nullptr;
  } catch (const std::out_of_range&) {
    return nullptr;
  }
}

}  // namespace samebits
