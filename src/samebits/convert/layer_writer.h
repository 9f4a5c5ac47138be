// Stored layers as nodes, which Session runs with the bytes of a PackedLayer.
#pragma once
#include <filesystem>
#include <map>

#include "samebits/convert/stored_layer.h"
#include "samebits/nodes/builder.h"

namespace samebits {

// One use of a layer in a model.
struct LayerUse {
  // Throws ValueError, with the name, if a file cannot hold the layer.
  void check() const;

  std::string name;
  StoredLayer layer;
  Tensor bias = {};
  // The attributes of a convolution's Conv node, which takes its channels first.
  Attributes conv = {};
  // Whether the input is indices of the layer's rows.
  bool is_lookup = false;
};

// For one model. Equal weights are stored once, so a tied table stays tied.
class LayerWriter {
 public:
  ValueId emit(const Context& context, GraphBuilder& graph, const LayerUse& use, ValueId x);

 private:
  class Emitter;

  std::map<std::string, std::shared_ptr<const QTensor>> weights_;
};

// `traced` is a framework's ONNX file, in which each node samebits_export.Layer stands for the use
// of its attribute "number". Writes the model with the layers in their places.
void export_traced(const Context& context, const std::filesystem::path& traced,
                   std::span<const LayerUse> uses, const std::filesystem::path& path);

}  // namespace samebits
