// Lets a lift be written as its formula: `x * emit("Sigmoid", {x * 1.702F})` adds three nodes.
//
// Nodes are added as C++ evaluates the formula, and their order ends up in written files. A braced
// list is evaluated from the left, but the operands of `+` and a function's arguments are not, so
// at most one of those may add nodes. The arithmetic operators refuse two temporaries for that.
#pragma once
#include "samebits/onnx/lift.h"
#include "samebits/onnx/model.h"

namespace samebits::lifts {

// A value of the graph. It is false if it stands for an input that is left out.
struct Expr {
  explicit operator bool() const { return id != kNoValue; }
  const Value* operator->() const { return &(*graph)[id]; }
  // -1 if it is not known.
  int rank() const { return graph->rank(id); }

  GraphBuilder* graph = nullptr;
  ValueId id = kNoValue;
};

using Exprs = std::vector<Expr>;
// Anything but an Expr becomes a new constant: 1.0F is float32, 1 is int64, and Ints{1} a list.
using Operand = std::variant<Expr, float, int64_t, Ints, Tensor>;
using Operands = std::vector<Operand>;

// Adds a node to the graph of its inputs, of which at least one must be an Expr.
Expr emit(std::string op, const Operands& inputs, Attributes attributes = {});
Exprs exprs_of(GraphBuilder& graph, const std::vector<ValueId>& ids);

template <typename A, typename B>
concept Ordered = (std::same_as<std::decay_t<A>, Expr> ||
                   std::same_as<std::decay_t<B>, Expr>)&&!(std::same_as<A, Expr> &&
                                                           std::same_as<B, Expr>);
// clang-format off
template <typename A, Ordered<A> B> Expr operator+(A&& a, B&& b) { return emit("Add", {a, b}); }
template <typename A, Ordered<A> B> Expr operator-(A&& a, B&& b) { return emit("Sub", {a, b}); }
template <typename A, Ordered<A> B> Expr operator*(A&& a, B&& b) { return emit("Mul", {a, b}); }
template <typename A, Ordered<A> B> Expr operator/(A&& a, B&& b) { return emit("Div", {a, b}); }
// clang-format on

inline Expr add_if_given(Expr x, Expr term) { return term ? x + term : x; }
inline Expr cast_to(Expr x, DType dtype) { return {x.graph, cast_to(*x.graph, x.id, dtype)}; }
inline Expr reshaped(Expr x, const Ints& shape) { return emit("Reshape", {x, shape}); }
inline Expr unsqueezed(Expr x, const Ints& axes) { return emit("Unsqueeze", {x, axes}); }
inline Expr transposed(Expr x, Ints order) { return emit("Transpose", {x}, {{"perm", order}}); }
inline Expr row_of(Expr x, int64_t index) { return x ? emit("Gather", {x, index}) : x; }
inline Expr join_lists(const Operands& lists) { return emit("Concat", lists, {{"axis", 0}}); }
// From [batch, tokens, heads * size] to [batch, heads, tokens, size], and back.
inline Expr heads_first(Expr x, int64_t heads) {
  return transposed(reshaped(x, {0, 0, heads, -1}), {0, 2, 1, 3});
}
inline Expr heads_joined(Expr x) { return reshaped(transposed(x, {0, 2, 1, 3}), {0, 0, -1}); }
Expr clamped(Expr x, float low, float high);
Expr filled(Expr shape, const Tensor& value);
// The indices [first, end) of an axis.
Expr sliced(Expr x, int64_t first, int64_t end, int64_t axis);
// With its first axis in reverse.
Expr backwards(Expr x);
// A list of one size.
Expr size_of_axis(Expr x, int64_t axis);
// The list 0, 1, ... below a size that is given as a list of one.
Expr positions_up_to(Expr size);
// Gives x the sizes in the lists, where 0 means 0.
Expr reshape_to(Expr x, const Operands& lists);

// The node that is being lifted.
struct Source : SourceNode {
  // An input, which is false if it is left out.
  const Expr& operator[](size_t index) const { return operands[std::min(index, inputs.size())]; }
  bool flag(std::string_view name) const { return attributes.integer(name, 0) != 0; }
  // Throws a ValueError that names the node, unless the condition holds.
  template <typename... Parts>
  void require(bool condition, const Parts&... reason) const {
    if (!condition) {
      throw ValueError("in ", label(), ", ", reason...);
    }
  }
  Expr constant(const Operand& value) const;
  // Adds a node of another operator, with those of this node's attributes that the operator reads.
  Expr emit_like(std::string other, const Exprs& arguments) const;
  // Lifts a node of another operator, which may itself be one that is written out.
  Exprs lift_as(std::string other, const Exprs& arguments, Attributes settings, size_t results = 1,
                int64_t in_opset = onnx::kNewestOpset) const;

  GraphBuilder* graph;
  // The inputs, and after them one that is left out.
  Exprs operands;
};

struct Lift {
  std::string_view op;
  size_t required_inputs;
  // One with several results gives at least those that are used, or else all that samebits has.
  std::variant<Expr (*)(const Source&), Exprs (*)(const Source&)> write;
};

std::vector<Lift> standard_lifts();
std::vector<Lift> signal_lifts();
std::vector<Lift> optimized_lifts();
std::vector<Lift> quantized_lifts();
Exprs lift_attention(const Source& node);
Expr lift_einsum(const Source& node);
Exprs lift_group_query_attention(const Source& node);
Expr lift_optimized_rotary(const Source& node);
Exprs lift_recurrent(const Source& node);
Expr lift_rotary(const Source& node);

// The rows of a table of cosines or sines.
Expr angles_at(Expr table, Expr positions);
// x is [batch, heads, tokens, size], and the angles are [batch, tokens, pairs]. What is left of a
// head after those pairs stays as it is.
Expr rotated(const Source& node, Expr x, Expr cosines, Expr sines, bool is_interleaved);

// Rewrites in place what an older opset says differently, mostly attributes that became inputs.
void upgrade_old_form(GraphBuilder& graph, SourceNode& node);

}  // namespace samebits::lifts
