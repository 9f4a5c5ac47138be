// ONNX Runtime's GroupQueryAttention, as standard attention over a cache that the new tokens are
// scattered into. Each sample's tokens start at row 0 of the cache, and padding follows them.
#include <limits>

#include "samebits/base/checked.h"
#include "samebits/onnx/lift_formula.h"

namespace samebits::lifts {

namespace {

class GroupQuery {
 public:
  explicit GroupQuery(const Source& node)
      : node_(node),
        heads_(node.attributes.integer("num_heads")),
        shared_heads_(node.attributes.integer("kv_num_heads")),
        window_(node.attributes.integer("local_window_size", -1)),
        is_causal_(node.attributes.integer("causal", 1) != 0) {
    check_attributes();
    check_inputs();
    tokens_ = size_of_axis(node[kQuery], 1);
    total_ = reshaped(cast_to(node[kTotal], DType::kInt64), {1});
    held_ = node[kPastKey] ? size_of_axis(node[kPastKey], 2) : node.constant(Ints{0});
    // The cache grows by the new tokens at most.
    capacity_ = emit("Min", {emit("Max", {total_, held_}), held_ + tokens_});
    counts_ = checked_last_rows() + 1;
    // A prompt that is padded has fewer tokens than the query has rows, and no past.
    const Expr past = emit("Max", {counts_ - tokens_, 0});
    positions_ = past + positions_up_to(tokens_);
  }

  Exprs attend() const {
    Exprs parts = query_key_value();
    for (const Input part : {kQuery, kKey}) {
      parts[part] = with_positions(normalised(parts[part], part));
    }
    const Expr keys = appended(node_[kPastKey], parts[kKey]);
    const Expr values = appended(node_[kPastValue], parts[kValue]);
    Attributes settings{{"softcap", node_.attributes.real("softcap", 0)}};
    if (const float scale = node_.attributes.real("scale", 0); scale != 0) {
      settings["scale"] = scale;
    }
    constexpr int64_t kOpsetWithWholeMasks = 23;
    const Exprs results = node_.lift_as("Attention", {parts[kQuery], keys, values, mask()},
                                        settings, 1, kOpsetWithWholeMasks);
    return {heads_joined(results[0]), keys, values};
  }

 private:
  enum Input : uint8_t {
    kQuery,
    kKey,
    kValue,
    kPastKey,
    kPastValue,
    kLastPositions,
    kTotal,
    kCosines,
    kSines,
    kPositions,
    kBias,
    kHeadSink,
    kKeyScale,
    kValueScale,
    kQueryGain,
    kKeyGain,
    kQueryCounts
  };

  // ONNX Runtime adds attributes to this operator without raising its version.
  void check_attributes() const {
    constexpr std::string_view kFollowed =
        " causal do_rotary k_norm_epsilon kv_num_heads local_window_size num_heads q_norm_epsilon"
        " qk_norm_epsilon rotary_interleaved scale softcap ";
    const auto is_off = [&](const std::string& name) {
      if (name == "k_quant_type" || name == "v_quant_type") {
        return node_.attributes.text(name, "") == "NONE";
      }
      return (name == "kv_cache_bit_width" || name == "qk_output" ||
              name == "sliding_window_cache" || name == "smooth_softmax") &&
             node_.attributes.integer(name) <= 0;
    };
    for (const auto& [name, value] : node_.attributes) {
      node_.require(kFollowed.find(' ' + name + ' ') != std::string_view::npos || is_off(name),
                    "the attribute ", name, " is not supported");
    }
    node_.require(shared_heads_ > 0 && heads_ > 0 && heads_ % shared_heads_ == 0, "num_heads is ",
                  heads_, " and kv_num_heads is ", shared_heads_,
                  "; both must be positive, and the second must divide the first");
    node_.require(window_ == -1 || (window_ > 0 && is_causal_), "local_window_size is ", window_,
                  "; it must be -1, or positive in causal attention");
  }

  void check_inputs() const {
    for (const auto& [input, name] : {std::pair(kHeadSink, "head_sink"),
                                      {kKeyScale, "k_scale"},
                                      {kValueScale, "v_scale"},
                                      {kQueryCounts, "query_seqlens"}}) {
      node_.require(!node_[input], "the input ", name, " is not supported");
    }
    node_.require(node_.inputs.size() <= kQueryCounts, "inputs after the 16th are not supported");
    node_.require(node_[kLastPositions] && node_[kTotal],
                  "seqlens_k and total_sequence_length must be given");
    for (const auto& [first, names] : {std::pair(kKey, "key and value"),
                                       {kPastKey, "past_key and past_value"},
                                       {kCosines, "cos_cache and sin_cache"},
                                       {kQueryGain, "q_norm_weight and k_norm_weight"}}) {
      node_.require(!node_[first] == !node_[first + 1], names, " must be given together");
    }
    node_.require(!node_.flag("do_rotary") || node_[kCosines], "do_rotary needs cos_cache");
  }

  // Looks seqlens_k up among the cache's rows, in nodes whose name shows in the error.
  Expr checked_last_rows() const {
    node_.graph->set_node_name(node_.name.empty() ? "seqlens_k" : node_.name + "/seqlens_k");
    const Expr given = cast_to(node_[kLastPositions], DType::kInt64);
    const Expr last = reshape_to(given, {size_of_axis(node_[kQuery], 0), Ints{1}});
    // Gather would count a negative row from the end.
    const Expr index = emit("Where", {emit("Less", {last, 0}), last - capacity_, last});
    const Expr rows = emit("Gather", {positions_up_to(capacity_), index});
    node_.graph->set_node_name(node_.name);
    return rows;
  }

  // Each as [batch, heads, tokens, size].
  Exprs query_key_value() const {
    if (node_[kKey]) {
      return {heads_first(node_[kQuery], heads_), heads_first(node_[kKey], shared_heads_),
              heads_first(node_[kValue], shared_heads_)};
    }
    const int64_t first_value = checked_add(heads_, shared_heads_);
    const int64_t all = checked_add(first_value, shared_heads_);
    const Expr packed = heads_first(node_[kQuery], all);
    return {sliced(packed, 0, heads_, 1), sliced(packed, heads_, first_value, 1),
            sliced(packed, first_value, all, 1)};
  }

  Expr normalised(Expr x, Input part) const {
    const Expr gain = node_[part == kQuery ? kQueryGain : kKeyGain];
    const float epsilon =
        node_.attributes.real(part == kQuery ? "q_norm_epsilon" : "k_norm_epsilon",
                              node_.attributes.real("qk_norm_epsilon", 1e-6F));
    return gain ? node_.lift_as("RMSNormalization", {x, gain}, {{"epsilon", epsilon}})[0] : x;
  }

  Expr with_positions(Expr x) const {
    if (!node_.flag("do_rotary")) {
      return x;
    }
    Expr positions = positions_;
    if (const Expr given = node_[kPositions]) {
      // The first prompt counts on from the first of the given positions.
      const Expr first = sliced(reshaped(given, {-1}), 0, 1, 0);
      positions = emit("Where", {emit("Equal", {total_, tokens_}), first + positions_, given});
    }
    const Expr cosines = angles_at(node_[kCosines], positions);
    return rotated(node_, x, cosines, angles_at(node_[kSines], positions),
                   node_.flag("rotary_interleaved"));
  }

  Expr appended(Expr past, Expr fresh) const {
    const auto shape_with = [&](Expr length) {
      return Operands{size_of_axis(fresh, 0), Ints{shared_heads_}, length, size_of_axis(fresh, 3)};
    };
    const Expr zeros =
        filled(join_lists(shape_with(capacity_ - held_)), Tensor::zeros(fresh->dtype, {1}));
    // Concat refuses a past with other sizes, and Reshape then makes the sizes known.
    const Expr room = past ? emit("Concat", {past, zeros}, {{"axis", 2}}) : zeros;
    const Expr cache = reshape_to(room, shape_with(capacity_));
    const Expr rows = emit("Expand", {unsqueezed(positions_, {1, 3}), emit("Shape", {fresh})});
    return emit("ScatterElements", {cache, rows, fresh}, {{"axis", 2}});
  }

  // A bias that is not as long as the longest sequence does not fit the mask afterwards.
  Expr lengthened_bias() const {
    return emit("Pad", {node_[kBias], join_lists({Ints{0}, capacity_ - total_}), 0.0F, Ints{3}});
  }

  Expr mask() const {
    const Expr keys = positions_up_to(capacity_);
    const Expr queries = unsqueezed(positions_, {1, 3});
    Expr visible = emit("Less", {keys, unsqueezed(counts_, {1, 3})});
    if (is_causal_) {
      visible = emit("And", {visible, emit("LessOrEqual", {keys, queries})});
    }
    if (window_ > 0) {
      visible = emit("And", {visible, emit("Greater", {keys, queries - window_})});
    }
    const Expr shown = node_[kBias] ? lengthened_bias() : node_.constant(0.0F);
    return emit("Where", {visible, shown, -std::numeric_limits<float>::infinity()});
  }

  const Source& node_;
  int64_t heads_;
  int64_t shared_heads_;
  int64_t window_;
  bool is_causal_;
  // Lists of one size: the query's rows, the longest sequence, and the cache's rows before and
  // after.
  Expr tokens_;
  Expr total_;
  Expr held_;
  Expr capacity_;
  // [batch, 1]: each sample's tokens, past and new. [batch, tokens]: the new ones' rows.
  Expr counts_;
  Expr positions_;
};

}  // namespace

Exprs lift_group_query_attention(const Source& node) { return GroupQuery(node).attend(); }

}  // namespace samebits::lifts
