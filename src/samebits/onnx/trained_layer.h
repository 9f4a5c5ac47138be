// A trained layer as nodes that Session runs with the bytes of the layer's forward pass.
#pragma once
#include <filesystem>

#include "samebits/nodes/builder.h"
#include "samebits/train/operand_rule.h"

namespace samebits {

class TrainedLayer {
 public:
  // Quantizes `weight`, which has its outputs first, as training does. `bias` and `act_range` may
  // be absent. A convolution has `conv`, the attributes of its Conv node. Throws ValueError, with
  // the layer's name, if a file cannot hold the layer.
  TrainedLayer(const Context& context, const std::string& name, Rule rule, const Tensor& weight,
               const Tensor& bias, const Tensor& act_range, std::optional<Attributes> conv);

  ValueId emit(GraphBuilder& graph, ValueId x) const;

 private:
  void quantize_weight(const Context& context, const OperandRule& rule, const Tensor& weight);
  ValueId static_input(GraphBuilder& graph, ValueId x) const;
  Node product(GraphBuilder& graph, ValueId x) const;

  std::string name_;
  std::optional<Attributes> conv_;
  Tensor bias_;
  OperandRule input_;
  // Of an input whose range is constant, for codes of int8.
  ScaleAndZero input_parameters_{};
  // A linear layer's is [in, out], in float or with a scale for each output; or else it is
  // [out, in] in tiles, and is transposed.
  std::shared_ptr<const QTensor> weight_;
  bool is_transposed_ = false;
  bool has_spare_output_ = false;
};

// `traced` is a framework's ONNX file, in which each node samebits_export.Layer stands for the
// layer of its attribute "number". Writes the model with those layers in their places.
void export_trained(const std::filesystem::path& traced, std::span<const TrainedLayer> layers,
                    const std::filesystem::path& path);

}  // namespace samebits
