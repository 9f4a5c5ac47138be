#include "samebits/onnx/portable.h"

#include <utility>

#include "samebits/nodes/control_flow.h"
#include "samebits/nodes/window_settings.h"
#include "samebits/onnx/lift_formula.h"

namespace samebits {

namespace {

using lifts::Expr;

// The dtypes for which ONNX Runtime's CPU provider has no kernel of an operator.
struct MissingKernels {
  std::vector<std::string_view> ops;
  std::vector<DType> dtypes;
  // The inputs [first, last) have the dtype.
  size_t first = 0;
  size_t last = 1;
};

// An operator that only moves elements cannot tell uint64 from int64. The others could, so for
// those uint64 has no row.
const MissingKernels* missing_kernel(const GraphBuilder& graph, const Node& node) {
  using enum DType;
  static const std::vector<MissingKernels> rows{
      {{"Max", "Min"}, {kInt16, kUInt16}, 0, 2},
      {{"Pow"}, {kInt8, kUInt8, kInt16, kUInt16, kUInt32}, 0, 2},
      {{"Where"}, {kBool, kInt16, kUInt16, kUInt64}, 1, 3},
      {{"ArgMax", "ArgMin", "TopK"}, {kInt16, kUInt16, kUInt32}},
      {{"ReduceMax", "ReduceMin", "ReduceMean", "ReduceProd", "ReduceSum"}, {kUInt32}},
      {{"NonZero"}, {kInt8, kInt16, kUInt16, kUInt32, kUInt64}},
      {{"Trilu"}, {kInt8, kUInt8, kInt16, kUInt16, kUInt32, kUInt64}},
      {{"Pad"}, {kInt16, kUInt16}, 0, 3},
  };
  const auto found = std::ranges::find_if(rows, [&](const MissingKernels& row) {
    return std::ranges::count(row.ops, node.op) > 0 &&
           std::ranges::count(row.dtypes, graph[node.input(row.first)].dtype) > 0;
  });
  return found == rows.end() ? nullptr : &*found;
}

// For an int64 x, and an integer dtype of at most 32 bits.
Expr within_range_of(DType dtype, Expr x) {
  const int64_t count = int64_t{1} << (8 * bytes_of(dtype, {}));
  const int64_t lowest = dtype == DType::kInt8 || dtype == DType::kInt16 ? -count / 2 : 0;
  return lifts::emit("Min", {lifts::emit("Max", {x, lowest}), lowest + count - 1});
}

int64_t setting(const Node& node, const char* name, size_t at, int64_t usual) {
  const Ints* given = node.attributes.find_as<Ints>(name);
  return given == nullptr || given->empty() ? usual : (*given)[at];
}

class Respelling : GraphBuilder {
 public:
  using GraphBuilder::GraphBuilder;

  void run() {
    for (Node& node : std::exchange(graph_.nodes, {})) {
      add(std::move(node));
    }
    graph_.remove_unused();
  }

 private:
  void add(Node node) {
    set_node_name(node.name + "/portable");
    if (node.op == "If" && graph_.values[node.input(0)].constant) {
      add_taken_branch(node);
      return;
    }
    // The reader drops the outputs that nothing uses, and this one is not optional.
    if (node.op == "TopK" && node.outputs.size() == 1) {
      node.outputs.push_back(graph_.add_value({DType::kInt64, {}, {}, {}}));
    }
    // Opset 21 has no int32 indices for the first two, and the checker reads none for Pad.
    if (node.op == "GatherND" || node.op == "ScatterND" ||
        (node.op == "Pad" && node.input(3) != kNoValue)) {
      ValueId& indices = node.inputs[node.op == "Pad" ? 3 : 1];
      indices = cast_to(*this, indices, DType::kInt64);
    }
    // PyTorch's exporter leaves out the last axis of a real signal, which the checker wants.
    if (node.op == "STFT" && rank(node.input(0)) == 2) {
      node.inputs[0] = lifts::unsqueezed(Expr{this, node.input(0)}, {2}).id;
    }
    if (node.op == "Resize") {
      hide_misleading_scales(node);
    }
    if (node.op == "Conv" || operator_of(node).is_pool) {
      spell_dilated_padding(node);
    }
    if (node.op == "ConvTranspose") {
      spell_lengthened_output(node);
    }
    if (const MissingKernels* missing = missing_kernel(*this, node)) {
      add_in_int64(std::move(node), *missing);
    } else if (node.op == "Mod" && is_floating(graph_.values[node.input(0)].dtype) &&
               node.attributes.integer("fmod", 0) == 0) {
      add_floored_remainder(node);
    } else if (node.attributes.integer("ceil_mode", 0) != 0) {
      add_ceiling_pool(node);
    } else {
      graph_.nodes.push_back(std::move(node));
    }
  }

  void give(ValueId value, ValueId output) {
    graph_.nodes.push_back({"Identity", "", {value}, {output}, {}});
  }

  std::optional<Shape> window_sizes(ValueId id) const {
    return rank(id) < 0 ? std::nullopt : concrete(slice(*graph_.values[id].shape, 2, rank(id)));
  }

  // The other branch need not fit the shapes, and ONNX's inference would fail in it.
  void add_taken_branch(const Node& choice) {
    const size_t index = graph_.values[choice.input(0)].constant.integer_at(0) != 0 ? 0 : 1;
    const Graph& branch = *choice.bodies[index];
    std::map<ValueId, ValueId> copies{{kNoValue, kNoValue}};
    for (size_t port = 0; port < branch.inputs.size(); ++port) {
      copies[branch.inputs[port].value] = choice.input(input_offset(choice, index) + port);
    }
    const auto copy_of = [&](ValueId id) {
      return copies.contains(id)
                 ? copies[id]
                 : copies[id] = graph_.add_value(branch.values[id], branch.values[id].name);
    };
    // The branch itself has been respelled already.
    for (Node node : branch.nodes) {
      std::ranges::transform(node.inputs, node.inputs.begin(), copy_of);
      std::ranges::transform(node.outputs, node.outputs.begin(), copy_of);
      graph_.nodes.push_back(std::move(node));
    }
    for (size_t port = 0; port < choice.outputs.size(); ++port) {
      give(copy_of(branch.outputs[port].value), choice.outputs[port]);
    }
  }

  void add_in_int64(Node node, const MissingKernels& missing) {
    const DType dtype = graph_.values[node.input(missing.first)].dtype;
    for (size_t index = missing.first; index < missing.last; ++index) {
      if (node.input(index) != kNoValue) {
        node.inputs[index] = cast_to(*this, node.inputs[index], DType::kInt64);
      }
    }
    const std::vector<ValueId> outputs = node.outputs;
    std::vector<ValueId> results = emit(node, outputs.size());
    if (node.op == "Pow") {  // it saturates, and a cast would wrap
      results[0] = within_range_of(dtype, {this, results[0]}).id;
    }
    for (size_t index = 0; index < outputs.size(); ++index) {
      const bool is_element = graph_.values[outputs[index]].dtype == dtype;
      give(is_element ? cast_to(*this, results[index], dtype) : results[index], outputs[index]);
    }
  }

  // In opset 21 a remainder of floats can only take the sign of the dividend.
  void add_floored_remainder(const Node& node) {
    const Expr divisor{this, node.input(1)};
    const Expr zero = lifts::cast_to({this, scalar(0)}, divisor->dtype);
    const Expr rest = lifts::emit("Mod", {Expr{this, node.input(0)}, divisor}, {{"fmod", 1}});
    const Expr sign = lifts::emit("Sign", {divisor});
    const Expr agreement = sign * rest;
    const Expr floored =
        lifts::emit("Where", {lifts::emit("Less", {agreement, zero}), rest + divisor, rest});
    const Expr size = lifts::emit("Abs", {floored});
    give((size * sign).id, node.outputs[0]);  // a zero takes the divisor's sign too
  }

  // Runtimes multiply a size by its scale in float32, and the checker in float64, where 10 * 0.7F
  // is under 7. The checker does not look behind an Identity.
  void hide_misleading_scales(Node& resize) {
    constexpr size_t kScales = 2;
    const ValueId x = resize.input(0);
    const ValueId given = resize.input(kScales);
    const Tensor scales = given == kNoValue ? Tensor() : graph_.values[given].constant;
    if (!scales || rank(x) < 0 || rank(resize.outputs[0]) < 0) {
      return;
    }
    const Ints* axes = resize.attributes.find_as<Ints>("axes");
    for (int64_t at = 0; at < scales.count(); ++at) {
      const int axis =
          normalize_axis(axes != nullptr && !axes->empty() ? (*axes)[at] : at, rank(x));
      const Dim input = (*graph_.values[x].shape)[axis];
      const Dim output = (*graph_.values[resize.outputs[0]].shape)[axis];
      if (input.is_constant() && output.is_constant() &&
          static_cast<double>(input.value()) * scales.data<float>()[at] <
              static_cast<double>(output.value())) {
        resize.inputs[kScales] = graph_.add_value({DType::kFloat32, {}, {}, {}});
        give(given, resize.inputs[kScales]);
        return;
      }
    }
  }

  // ONNX Runtime cannot work out the padding of a dilated window. Without a stride, that padding is
  // the same for every size.
  void spell_dilated_padding(Node& node) const {
    const Ints* dilations = node.attributes.find_as<Ints>("dilations");
    const Ints* strides = node.attributes.find_as<Ints>("strides");
    const Ints* declared = node.attributes.find_as<Ints>("kernel_shape");
    const auto is_above_1 = [](int64_t step) { return step > 1; };
    if (!node.attributes.text("auto_pad", "").starts_with("SAME") || dilations == nullptr ||
        std::ranges::none_of(*dilations, is_above_1)) {
      return;
    }
    const std::optional<Shape> kernel =
        node.op == "Conv" ? window_sizes(node.input(1)) : std::nullopt;
    const bool is_strided = strides != nullptr && std::ranges::any_of(*strides, is_above_1);
    const std::optional<Shape> sizes = is_strided
                                           ? window_sizes(node.input(0))
                                           : Shape::filled(static_cast<int>(dilations->size()), 1);
    if (!sizes || (!kernel && declared == nullptr)) {
      return;
    }
    const Window window =
        WindowSettings(node.attributes, kernel ? *kernel : Shape(*declared), false)
            .window(1, *sizes);
    Ints pads;
    for (const auto side : {&WindowAxis::pad_before, &WindowAxis::pad_after}) {
      for (const WindowAxis& axis : std::span(window.axes).last(sizes->rank())) {
        pads.push_back(axis.*side);
      }
    }
    node.attributes["pads"] = pads;
    node.attributes.erase("auto_pad");
    node.attributes.erase("ceil_mode");
  }

  // auto_pad promises the input's size times the stride. ONNX Runtime and the checker only cut to
  // that size, so a kernel that is shorter than its stride needs output_padding to reach it.
  void spell_lengthened_output(Node& node) const {
    const Ints* sizes = node.attributes.find_as<Ints>("output_shape");
    const std::optional<Shape> kernel = window_sizes(node.input(1));
    if (!node.attributes.text("auto_pad", "").starts_with("SAME") || !kernel ||
        (sizes != nullptr && !sizes->empty())) {
      return;
    }
    Ints padding;
    for (int at = 0; at < kernel->rank(); ++at) {
      const int64_t extent = ((*kernel)[at] - 1) * setting(node, "dilations", at, 1) + 1;
      padding.push_back(std::max(setting(node, "output_padding", at, 0),
                                 setting(node, "strides", at, 1) - extent));
    }
    if (std::ranges::any_of(padding, [](int64_t pixels) { return pixels > 0; })) {
      node.attributes["output_padding"] = padding;
    }
  }

  // No runtime makes a window that starts in the padding at the end, but the shape rule of opset 21
  // counts it. A Slice, which cuts nothing, puts the inferred shape right.
  void add_ceiling_pool(const Node& pool) {
    Ints axes;
    Ints ends;
    const int window_rank = std::min(rank(pool.input(0)), rank(pool.outputs[0])) - 2;
    for (int at = 0; at < window_rank; ++at) {
      const Dim& input = (*graph_.values[pool.input(0)].shape)[2 + at];
      const Dim& output = (*graph_.values[pool.outputs[0]].shape)[2 + at];
      if (!input.is_constant() || !output.is_constant()) {
        continue;
      }
      const int64_t covered =
          (output.value() - 1) * setting(pool, "strides", at, 1) +
          (setting(pool, "kernel_shape", at, 1) - 1) * setting(pool, "dilations", at, 1) + 1;
      if (covered < input.value() + setting(pool, "pads", at, 0) +
                        setting(pool, "pads", window_rank + at, 0)) {
        axes.push_back(2 + at);
        ends.push_back(output.value());
      }
    }
    if (axes.empty()) {
      graph_.nodes.push_back(pool);
      return;
    }
    const std::vector<ValueId> results = emit(pool, pool.outputs.size());
    for (size_t index = 0; index < results.size(); ++index) {
      give(lifts::emit("Slice", {Expr{this, results[index]}, Ints(axes.size(), 0), ends, axes}).id,
           pool.outputs[index]);
    }
  }
};

}  // namespace

void make_portable(Graph& graph) {
  change_bodies(graph, [](Graph& body) { make_portable(body); });
  Respelling(graph).run();
}

}  // namespace samebits
