// Rotary position embeddings, written out in the form that the rotary pass fuses.
#include "samebits/onnx/lift_formula.h"

namespace samebits::lifts {

namespace {

int64_t rotated_pairs(const Source& node, Expr cosines) {
  const Dim pairs = cosines.rank() > 0 ? cosines->shape->back() : Dim::unknown();
  node.require(pairs.is_constant() && pairs.value() > 0 && pairs.value() <= INT32_MAX,
               "the last axis of cos_cache must have a known size");
  return pairs.value();
}

Expr side_by_side(const Operands& parts) { return emit("Concat", parts, {{"axis", -1}}); }

Expr turn_halves(Expr x, Expr cosines, Expr sines, int64_t pairs) {
  const Expr turned =
      side_by_side({emit("Neg", {sliced(x, pairs, INT64_MAX, -1)}), sliced(x, 0, pairs, -1)});
  const Expr kept = x * side_by_side({cosines, cosines});
  return kept + turned * side_by_side({sines, sines});
}

// Swaps the two factors of the last axis, of which `first` is the slower one.
Expr regrouped(Expr x, int64_t first, int64_t second) {
  return reshaped(transposed(reshaped(x, {0, 0, 0, first, second}), {0, 1, 2, 4, 3}),
                  {0, 0, 0, first * second});
}

// The input has 4 axes, or else its heads side by side.
Expr rotate_input(const Source& node, Expr cosines, Expr sines, bool can_count_heads) {
  const Expr x = node[0];
  const int64_t heads = node.attributes.integer("num_heads", 0);
  node.require(x.rank() == 4 || x.rank() == 3, "the input must be known to have 3 or 4 axes");
  node.require(x.rank() == 4 || heads > 0 || can_count_heads,
               "an input with 3 axes needs num_heads");
  const int64_t size = 2 * rotated_pairs(node, cosines);
  const int64_t stated = node.attributes.integer("rotary_embedding_dim", 0);
  const Expr by_head = x.rank() == 4 ? x
                       : heads > 0   ? heads_first(x, heads)
                                     : transposed(reshaped(x, {0, 0, -1, size}), {0, 2, 1, 3});
  const Dim wanted = stated != 0 ? stated : by_head->shape->back();
  node.require(!wanted.is_constant() || wanted == size, "it rotates ", wanted,
               " elements of a head, and its cosines are for ", size);
  const Expr y = rotated(node, by_head, cosines, sines, node.flag("interleaved"));
  return x.rank() == 4 ? y : heads_joined(y);
}

}  // namespace

// With Gather the table would count as an embedding, and be quantized.
Expr angles_at(Expr table, Expr positions) {
  return emit("GatherND", {table, unsqueezed(positions, {-1})});
}

Expr rotated(const Source& node, Expr x, Expr cosines, Expr sines, bool is_interleaved) {
  const int64_t pairs = rotated_pairs(node, cosines);
  const bool is_whole = x.rank() == 4 && x->shape->back() == 2 * pairs;
  Expr y = is_whole ? x : sliced(x, 0, 2 * pairs, -1);
  y = is_interleaved ? regrouped(y, pairs, 2) : y;
  cosines = unsqueezed(cosines, {1});
  y = turn_halves(y, cosines, unsqueezed(sines, {1}), pairs);
  y = is_interleaved ? regrouped(y, 2, pairs) : y;
  return is_whole ? y : side_by_side({y, sliced(x, 2 * pairs, INT64_MAX, -1)});
}

Expr lift_rotary(const Source& node) {
  enum Input : uint8_t { kCosines = 1, kSines, kPositions };
  const auto angles = [&](Input table) {
    return node[kPositions] ? angles_at(node[table], node[kPositions]) : node[table];
  };
  const Expr cosines = angles(kCosines);
  return rotate_input(node, cosines, angles(kSines), false);
}

Expr lift_optimized_rotary(const Source& node) {
  enum Input : uint8_t { kInput, kPositions, kCosines, kSines };
  node.require(!node.flag("is_packed_batching"), "is_packed_batching is not supported");
  node.require(node.attributes.real("scale", 1) == 1, "a scale other than 1 is not supported");
  Expr positions = node[kPositions];
  node.require(positions.rank() >= 0, "the number of axes of position_ids must be known");
  if (positions.rank() < 2) {  // the position of the first token
    const Expr first = reshaped(positions, {1, 1});
    positions = first + positions_up_to(size_of_axis(node[kInput], -2));
  }
  const Expr cosines = angles_at(node[kCosines], positions);
  return rotate_input(node, cosines, angles_at(node[kSines], positions), true);
}

}  // namespace samebits::lifts
