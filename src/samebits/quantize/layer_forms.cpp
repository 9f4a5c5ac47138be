#include "samebits/quantize/layer_forms.h"

#include <numeric>

#include "samebits/onnx/lift_formula.h"
#include "samebits/passes/passes.h"
#include "samebits/passes/pattern.h"

namespace samebits {

namespace {

using lifts::emit;
using lifts::Expr;
using lifts::Exprs;

// A layer's nodes take about as many bytes in a file as quantizing a smaller matrix would save.
constexpr int64_t kSmallestMatrix = 256;
// Other runtimes expand each layer into dozens of nodes, and take long to load very many.
constexpr int64_t kTallestStack = 1024;

bool is_float_weight(const Value& value) {
  return value.is_fixed() && value.dtype == DType::kFloat32;
}

Shape shape_of_weight(const Value& weight) { return concrete(*weight.shape).value(); }

// Why the product of a weight and `other` cannot be written as layers; empty if it can.
std::string obstacle_to_product(const Value& weight, const Value& other) {
  const Shape shape = shape_of_weight(weight);
  const int axes = shape.rank() - 2;
  if (axes < 0 || shape.count() == 0) {
    return "it is not a matrix";
  }
  if (other.is_fixed()) {
    return "it is multiplied by another constant";
  }
  if (!other.shape) {
    return "the number of axes of the tensor that it multiplies is not known";
  }
  if (shape.count(axes, shape.rank()) < kSmallestMatrix) {
    return concat("its matrices have fewer than ", kSmallestMatrix, " elements each");
  }
  return shape.count(0, axes) > kTallestStack
             ? concat("it holds more than ", kTallestStack, " matrices")
             : "";
}

Expr with_last_axes_swapped(Expr x) {
  Ints order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::reverse(order.end() - 2, order.end());
  return transposed(x, order);
}

// Gives parts of weights as values of their own, which share the weights' memory. Each is made
// once, so that the quantizer can tell which layers share a weight.
class WeightParts {
 public:
  // The weight's elements are taken as matrices of this shape, one after another.
  ValueId matrix(GraphBuilder& graph, ValueId id, const Shape& shape, int64_t index,
                 bool is_transposed) {
    const auto [made, is_new] = made_.try_emplace({id, shape[0], index, is_transposed});
    if (is_new) {
      const Value& whole = graph[id];
      const Tensor stored = whole.weight ? whole.weight->codes() : whole.constant;
      const Tensor part(stored.dtype(), whole.is_transposed ? stored.shape() : shape,
                        stored.data() + index * bytes_of(stored.dtype(), shape), stored.owner());
      made->second =
          graph.weight(std::make_shared<QTensor>(QTensor::of_floats(part)),
                       part.count() == stored.count() ? whole.name : concat(whole.name, '.', index),
                       is_transposed != whole.is_transposed);
    }
    return made->second;
  }

  bool is_empty() const { return made_.empty(); }

 private:
  std::map<std::tuple<ValueId, int64_t, int64_t, bool>, ValueId> made_;
};

// A MatMul of x and a stack, as a MatMul for each matrix. A stack on the left is taken to the
// right, since W x is the transpose of xᵀ Wᵀ.
class StackProduct {
 public:
  StackProduct(GraphBuilder& graph, WeightParts& parts, const Node& product, bool is_left)
      : graph_(graph),
        parts_(parts),
        name_(product.name),
        stack_(product.input(is_left ? 0 : 1)),
        shape_(shape_of_weight(graph[stack_])),
        is_left_(is_left) {}

  Expr multiply(Expr x) {
    const bool is_vector = x.rank() == 1;
    const bool turns = is_left_ && !is_vector;
    const Expr y = along(0, 0, with_stack_axes(turns ? with_last_axes_swapped(x) : x));
    if (is_vector) {
      return emit("Squeeze", {y, Ints{-2}});
    }
    return turns ? with_last_axes_swapped(y) : y;
  }

 private:
  Dim size_against(Expr x, int axis) const { return (*x->shape)[x.rank() - shape_.rank() + axis]; }

  // Gives x a known size against each axis of the stack. A free size may be 1 in one run and the
  // stack's own in the next.
  Expr with_stack_axes(Expr x) const {
    Ints added(std::max(shape_.rank() - x.rank(), 0));
    std::iota(added.begin(), added.end(), 0);
    x = added.empty() ? x : unsqueezed(x, added);
    Ints sizes(shape_.rank(), 1);
    for (int axis = 0; axis < shape_.rank() - 2; ++axis) {
      sizes[axis] = size_against(x, axis).is_constant() ? 1 : shape_[axis];
    }
    return emit("Expand", {x, sizes});
  }

  // The products with the matrices whose indices before `axis` make the number `index`.
  Expr along(int axis, int64_t index, Expr x) {
    if (axis == shape_.rank() - 2) {
      const ValueId matrix =
          parts_.matrix(graph_, stack_, shape_.slice(axis, axis + 2), index, is_left_);
      const bool is_numbered = !name_.empty() && shape_.count(0, axis) > 1;
      const Node layer{
          "MatMul", is_numbered ? concat(name_, '.', index) : name_, {x.id, matrix}, {}, {}};
      return {&graph_, graph_.emit(layer, 1).front()};
    }
    const int64_t count = shape_[axis];
    const int64_t from_end = axis - shape_.rank();
    const Node split{"Split", "", {x.id}, {}, {{"axis", from_end}, {"num_outputs", count}}};
    const Exprs inputs = count == 1 || size_against(x, axis) == 1
                             ? Exprs(count, x)
                             : lifts::exprs_of(graph_, graph_.emit(split, count));
    lifts::Operands results;
    for (int64_t at = 0; at < count; ++at) {
      results.emplace_back(along(axis + 1, index * count + at, inputs[at]));
    }
    return emit("Concat", results, {{"axis", from_end}});
  }

  GraphBuilder& graph_;
  WeightParts& parts_;
  std::string name_;
  ValueId stack_;
  Shape shape_;
  bool is_left_;
};

Pattern float_weight() {
  return any("weight").where([](Rewriter& graph, ValueId x) { return is_float_weight(graph[x]); });
}

RewriteRule split_stack(WeightParts& parts) {
  return either_order("MatMul", "x", float_weight()).rewrite([&parts](Rewriter& graph, Match& m) {
    const bool is_left = m.root().input(0) == m["weight"];
    if ((!is_left && graph.rank(m["weight"]) == 2) ||
        !obstacle_to_product(graph[m["weight"]], graph[m["x"]]).empty()) {
      return kNoValue;
    }
    return StackProduct(graph, parts, m.root(), is_left).multiply({&graph, m["x"]}).id;
  });
}

// For torch.bmm, models expand a weight to the batch. MatMul broadcasts, so the other operand can
// be expanded instead, which mostly changes nothing.
RewriteRule expand_other_operand(bool& has_fired) {
  const Pattern expanded = op("Expand", {float_weight(), "sizes"}).as("expanded");
  return either_order("MatMul", "x", expanded).rewrite([&has_fired](Rewriter& graph, Match& m) {
    const Value& weight = graph[m["weight"]];
    if (graph.rank(m["x"]) < 2 || !obstacle_to_product(weight, graph[m["x"]]).empty() ||
        std::count(weight.shape->end() - 2, weight.shape->end(), 1) > 0) {
      return kNoValue;
    }
    const Expr sizes = lifts::join_lists({sliced(Expr{&graph, m["sizes"]}, 0, -2, 0), Ints{1, 1}});
    std::vector operands{graph.emit("Expand", {m["x"], sizes.id}), m["weight"]};
    if (m.root().input(0) == m["expanded"]) {
      std::swap(operands[0], operands[1]);
    }
    has_fired = true;
    return graph.emit("MatMul", operands);
  });
}

// Picking matrices from a stack, as a router picks experts, is looking up each of their rows.
RewriteRule look_rows_up(WeightParts& parts) {
  return op("Gather", {float_weight(), "ids"}).rewrite([&parts](Rewriter& graph, Match& m) {
    const Shape shape = shape_of_weight(graph[m["weight"]]);
    if (shape.rank() < 3 || shape.count() < kLargeWeight ||
        normalize_axis(m.root().attributes.integer("axis", 0), shape.rank()) != 0) {
      return kNoValue;
    }
    Tensor rows(DType::kInt64, shape.slice(1, shape.rank() - 1));
    std::iota(rows.data<int64_t>(), rows.data<int64_t>() + rows.count(), 0);
    Ints added(rows.rank());
    std::iota(added.begin(), added.end(), -rows.rank());
    // An index that is out of range stays so, and cannot overflow into the table below.
    const Expr given = cast_to(Expr{&graph, m["ids"]}, DType::kInt64);
    const Expr ids =
        unsqueezed(emit("Min", {emit("Max", {given, -shape[0] - 1}), shape[0]}), added);
    const ValueId table =
        parts.matrix(graph, m["weight"], {shape[0] * rows.count(), shape.back()}, 0, false);
    return graph.emit("Gather", {table, (ids * rows.count() + rows).id});
  });
}

}  // namespace

void expose_layers(const Context& context, Graph& graph) {
  WeightParts parts;
  bool has_expanded = false;
  Rewriter::apply(
      context, graph,
      std::array{expand_other_operand(has_expanded), split_stack(parts), look_rows_up(parts)});
  if (has_expanded || !parts.is_empty()) {
    simplify(context, graph);
  }
}

std::string why_no_layer(const Graph& graph, const Node& node, ValueId weight) {
  const Value& value = graph.values[weight];
  if (value.dtype != DType::kFloat32) {
    return concat("it is ", value.dtype);
  }
  const std::string obstacle =
      node.op == "MatMul"
          ? obstacle_to_product(value, graph.values[node.input(node.input(0) == weight ? 1 : 0)])
          : "";
  return obstacle.empty() ? "it is not a matrix of a product, a filter, or a table of rows"
                          : obstacle;
}

}  // namespace samebits
