// A StoredLayer, ready to run on this CPU. It gives the bytes of the nodes that LayerWriter emits.
#pragma once
#include "samebits/convert/stored_layer.h"
#include "samebits/ops/matmul/packed_weight.h"

namespace samebits {

// Each call takes float32, and writes to `memory` if that is given. A bias may be absent.
class PackedLayer {
 public:
  PackedLayer(const Context& context, StoredLayer layer);
  // Packs the layer that the bytes hold, unless someone still holds the result of doing so.
  static std::shared_ptr<const PackedLayer> open(const Context& context, const Tensor& bytes);

  const std::string& origin() const { return layer_.origin; }
  const Shape& shape() const { return layer_.shape; }

  // x is [..., inputs].
  Tensor linear(const Context& context, const Tensor& x, const Tensor& bias,
                const Tensor& memory = {}) const;
  // The rows of a table, as [ids..., inputs]. Throws ValueError for an id that has no row.
  Tensor look_up(const Context& context, const Tensor& ids, const Tensor& memory = {}) const;
  // Images are channels-last, and `steps` is that of ConvGeometry::of.
  Tensor convolve(const Context& context, const Tensor& images, std::span<const int64_t> steps,
                  const Tensor& memory = {}) const;

 private:
  void check_is_conv(bool is_wanted) const;

  // Its weight is a convolution's, in byte codes. Any other is held only in `packed_`.
  StoredLayer layer_;
  OperandRule input_;
  Rotation rotation_;
  std::shared_ptr<const PackedWeight> packed_;
};

}  // namespace samebits
