// Weights: float32 constants of a graph that stay as small as they are stored.
//
// A weight is a value with ValueInfo::weight. Products and lookups pack it in its own format. When
// any other node reads it, the passes also give the value its `constant`, in float32.
#pragma once
#include "samebits/graph/graph.h"
#include "samebits/ops/matmul/packed_weight.h"

namespace samebits {

// The value with its `weight` set. A float32 constant becomes a weight of the format float32.
ValueInfo weight_of(const ValueInfo& value);

// The elements of a constant or of a weight.
Tensor elements_of(const Context& context, const ValueInfo& value);

// Whether each index of this axis of a weight has scales of its own, or all share one. A product
// needs that of its outputs, and a lookup of its rows.
bool has_scales_by(const ValueInfo& weight, int axis);

// A tensor with the same format and shapes and no data, which describes a weight once it is packed.
std::shared_ptr<const QTensor> without_data(const QTensor& weight);

// Packs a graph's weights while its nodes are prepared, each one once however many nodes read it.
class WeightCache {
 public:
  WeightCache(const Context& context, const Graph& graph) : context_(context), graph_(graph) {}

  const Value& operator[](ValueId id) const { return graph_.values[id]; }
  // For a matrix of [in, out].
  std::shared_ptr<const PackedWeight> matrix(ValueId id, const std::optional<InputTiles>& input);
  // For a table of [rows, size]: its packed form if a product is tied to it, and else null.
  std::shared_ptr<const PackedWeight> tied_table(ValueId id);
  // A copy that no other node shares.
  std::shared_ptr<const PackedWeight> pack(ValueId id, int output_axis,
                                           const std::optional<InputTiles>& input) const;

 private:
  struct Packed {
    int output_axis;
    std::optional<InputTiles> input;
    std::shared_ptr<const PackedWeight> weight;
  };

  const Context& context_;
  const Graph& graph_;
  std::multimap<const QTensor*, Packed> packed_;
};

}  // namespace samebits
