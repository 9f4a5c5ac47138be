// A layer of a PyTorch or JAX model whose weight has been replaced by codes. It computes
//
//   y = round(prepare(x)) weight' + offsets + bias
//
// where prepare(x) is a rotation, or (x - shift) * gain. The bias stays with the framework, so that
// it can be trained. Read as a table, the layer gives the rows of its weight, turned back.
#pragma once
#include "samebits/formats/qtensor.h"
#include "samebits/train/operand_rule.h"

namespace samebits {

struct StoredLayer {
  int64_t outputs() const { return shape[0]; }
  int64_t depth() const { return shape.count(1, shape.rank()); }
  bool is_conv() const { return shape.rank() > 2; }
  // A linear layer's has a tile size, though maybe the whole row's.
  OperandRule input_rule() const;
  Rotation rotation() const;

  // The user's rule, as text that only Python reads.
  std::string origin;
  // Only what concerns the input is read.
  Rule rule;
  // [outputs, inputs], or a convolution's [outputs, taps..., channels].
  Shape shape;
  // [outputs, depth], in tiles. It is float32 if the rule quantizes only the input.
  std::shared_ptr<const QTensor> weight;
  // Any of these float32 vectors may be absent. With `signs`, `gain` is part of a rotation.
  Tensor act_range = {};
  Tensor shift = {};
  Tensor gain = {};
  Tensor signs = {};
  Tensor offsets = {};
};

// The kernels quantize an input by themselves, and faster, if its rule is one of these two.
std::optional<RowScaling> kernel_scaling(const OperandRule& rule);

// A layer as one run of bytes, which a framework holds as a tensor. docs/formats.md defines them.
Tensor layer_to_bytes(const StoredLayer& layer);
// Both ignore any bytes after the layer's own, and throw ValueError if those are no layer. The
// second reads only the first few, which tell the layer from any other.
StoredLayer layer_from_bytes(const Tensor& bytes);
std::string layer_identity(const Tensor& bytes);

// float32, of the layer's shape: the weight that a float layer would have in its place.
Tensor float_weight(const Context& context, const StoredLayer& layer);
// What that float layer would add to its bias.
Tensor float_offsets(const Context& context, const StoredLayer& layer);
// [rows, outputs] times float_weight(), which is never whole in memory. It is for a linear layer.
Tensor input_gradient(const Context& context, const StoredLayer& layer, const Tensor& gradient,
                      const Tensor& memory = {});

// The linear layer x -> layer(x * inputs) * outputs, with the same codes. `outputs` may be absent.
StoredLayer rescaled(const Context& context, StoredLayer layer, const Tensor& inputs,
                     const Tensor& outputs);

}  // namespace samebits
