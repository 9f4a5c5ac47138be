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
    const Expr last = cast_to(node[kLastPositions], DType::kInt64);
    counts_ = reshape_to(last, {size_of_axis(node[kQuery], 0), Ints{1}}) + 1;
    // The cache grows by the new tokens at most. A count that needs more, or is not positive, gets
    // a row outside the cache, which is an error.
    const Expr held = node[kPastKey] ? size_of_axis(node[kPastKey], 2) : node.constant(Ints{0});
    capacity_ = emit("Min", {emit("Max", {total_, held}), held + tokens_});
    // A prompt that is padded has fewer tokens than the query has rows, and no past.
    const Expr past = emit("Max", {counts_ - tokens_, 0});
    const Expr first = emit("Where", {emit("Greater", {counts_, 0}), past, capacity_});
    positions_ = first + positions_up_to(tokens_);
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

  // With zeros after x, up to the cache's capacity.
  Expr lengthened(Expr x, int64_t axis) const {
    const Expr pads = join_lists({Ints{0}, capacity_ - size_of_axis(x, axis)});
    return emit("Pad", {x, pads, 0.0F, Ints{axis}});
  }

  Expr appended(Expr past, Expr fresh) const {
    const Expr room = lengthened(past ? past : sliced(fresh, 0, 0, 2), 2);
    // The new tokens' sizes are known, where those of the past may not be.
    const Expr cache = reshape_to(
        room, {size_of_axis(fresh, 0), Ints{shared_heads_}, capacity_, size_of_axis(fresh, 3)});
    const Expr rows = emit("Expand", {unsqueezed(positions_, {1, 3}), emit("Shape", {fresh})});
    return emit("ScatterElements", {cache, rows, fresh}, {{"axis", 2}});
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
    const Expr shown = node_[kBias] ? lengthened(node_[kBias], 3) : node_.constant(0.0F);
    return emit("Where", {visible, shown, -std::numeric_limits<float>::infinity()});
  }

  const Source& node_;
  int64_t heads_;
  int64_t shared_heads_;
  int64_t window_;
  bool is_causal_;
  // Lists of one size: the query's rows, the longest sequence, and the rows of the present cache.
  Expr tokens_;
  Expr total_;
  Expr capacity_;
  // [batch, 1]: each sample's tokens, past and new. [batch, tokens]: the new ones' rows.
  Expr counts_;
  Expr positions_;
};

}  // namespace

Exprs lift_group_query_attention(const Source& node) { return GroupQuery(node).attend(); }

}  // namespace samebits::lifts
