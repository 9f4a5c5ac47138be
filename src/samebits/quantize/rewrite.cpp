#include "samebits/quantize/rewrite.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "samebits/nodes/codes.h"
#include "samebits/nodes/kinds.h"
#include "samebits/nodes/linear.h"
#include "samebits/nodes/tiled.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

Tensor with_offsets(const Tensor& bias, const std::vector<double>& offsets) {
  std::vector<float> sums(offsets.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    sums[i] = static_cast<float>(offsets[i] + (bias ? bias.data<float>()[i] : 0));
  }
  return offsets.empty() ? bias : Tensor::of(sums);
}

bool is_plain_int8(const QuantizedLayer& result) {
  return &result.weight->format() == &format_of(DType::kInt8) && !result.weight->zero_point();
}

class LayerReplacer : GraphBuilder {
 public:
  LayerReplacer(const Context& context, Rewrite& rewrite, Graph& graph)
      : GraphBuilder(graph), context_(context), rewrite_(rewrite) {
    for (LayerJob& job : rewrite.jobs) {
      if (job.result) {
        jobs_[job.layer.node] = &job;
      }
      if (job.layer.table && rewrite.jobs[*job.layer.table].result == job.result) {
        tied_.insert(job.result.get());
      }
    }
  }

  void write() {
    coarsen_gelus();
    old_ = std::exchange(graph_.nodes, {});
    name_layers();
    for (size_t index = 0; index < old_.size(); ++index) {
      Node node = old_[index];
      if (rewrite_.plan.readers.contains(index)) {
        std::transform(node.inputs.begin(), node.inputs.end(), node.inputs.begin(),
                       [&](ValueId x) { return requantized(x); });
      }
      if (const auto job = jobs_.find(index); job != jobs_.end()) {
        // Some layers store a transposed copy of their codes, so the result is freed at once.
        write_layer(std::move(node), job->second->layer, job->second->rule,
                    *std::exchange(job->second->result, nullptr));
      } else {
        graph_.nodes.push_back(std::move(node));
      }
    }
    graph_.remove_unused();
  }

 private:
  // Rounding to 8 bits loses far more than the cheaper GELU does.
  void coarsen_gelus() {
    std::vector<int> other_uses = graph_.count_uses();
    for (const auto& [index, job] : jobs_) {
      const bool rounds = job->layer.op == "linear" && job->rule.act_format != nullptr &&
                          !job->rule.act_static_scale;
      other_uses[graph_.nodes[index].input(0)] -= rounds ? 1 : 0;
    }
    for (Node& node : graph_.nodes) {
      if (unary_function_of(node) == Unary::kGelu && other_uses[node.outputs[0]] == 0) {
        node = {"CoarseGelu", node.name, node.inputs, node.outputs, {}};
      }
    }
  }

  // The file must give each layer's name to its product, and not to its bias.
  void name_layers() {
    std::set<std::string_view> names;
    for (const LayerJob& job : rewrite_.jobs) {
      names.insert(job.layer.name);
    }
    for (Node& node : old_) {
      node.name += names.contains(node.name) ? '/' + node.op : "";
    }
    for (const LayerJob& job : rewrite_.jobs) {
      old_[job.layer.node].name = job.layer.name;
    }
  }

  // Calls `make` only the first time that a key is seen, and returns that result ever after.
  template <typename Make>
  ValueId once(const std::string& key, Make make) {
    const auto found = made_.find(key);
    return found != made_.end() ? found->second : made_[key] = make();
  }

  // Skips the clamps before x that quantizing applies anyway; they keep other runtimes from fusing.
  ValueId without_idle_clamps(ValueId x, const CodeGrid& grid) {
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      if (node->outputs[0] != x) {
        continue;
      }
      const std::optional<Clamp> clamp = clamp_of(*this, *node);
      if (!clamp || grid.after(clamp->bounds).lowest != 0 ||
          grid.after(clamp->bounds).highest != UINT8_MAX) {
        break;
      }
      x = clamp->input;
    }
    return x;
  }

  // x after a QuantizeLinear and a DequantizeLinear, if the static plan quantizes it.
  ValueId requantized(ValueId x) {
    if (!rewrite_.plan.grids.contains(x)) {
      return x;
    }
    return once(concat("codes ", x), [&] {
      const std::string name = graph_.values[x].name;
      const CodeGrid& grid = rewrite_.grid_of(x);
      const ValueId scale = constant(Tensor::of(grid.scale), name + ".scale");
      const ValueId zero_point = zero_point_of(*this, grid, name + ".zero_point");
      set_node_name(name + "/quantize");
      const ValueId codes =
          emit("QuantizeLinear", {without_idle_clamps(x, grid), scale, zero_point});
      return emit("DequantizeLinear", {codes, scale, zero_point});
    });
  }

  // Appends a node that takes the place of an old one.
  void finish(const Node& node, const Node& old) {
    graph_.nodes.push_back({node.op, old.name, node.inputs, old.outputs, node.attributes});
  }

  void write_layer(Node node, const Layer& layer, const Rule& rule, const QuantizedLayer& result) {
    set_node_name(node.name + "/quantize");
    weight_name_ = graph_.values[node.input(layer.op == "embedding" ? 0 : 1)].name;
    if (layer.op == "embedding") {
      write_embedding(node, layer, result);
    } else if (layer.op == "conv") {
      write_convolution(std::move(node), layer, rule, result);
    } else {
      write_linear(node, layer, rule, result);
    }
  }

  // The result's weight, which is one tile wide, as a tensor of the layer's own shape with a scale
  // for each index of `axis`.
  ValueId by_channel(const QuantizedLayer& result, Shape shape, int64_t axis) {
    return once(concat(&result, "by axis ", axis), [&] {
      const QTensor& rows = *result.weight;
      const Quantization quantization = Quantization::as_stored(rows.format(), {shape, {axis, {}}},
                                                                rows.scale(), rows.zero_point());
      std::swap(shape[0], shape[axis]);
      const Tensor codes = rows.codes().reshaped(shape);
      return weight(std::make_shared<QTensor>(
                        quantization, axis == 0 ? codes : swap_first_axes(context_.pool, codes)),
                    weight_name_);
    });
  }

  // Whether the file stores a scale for each output, and not tiles. Tied layers take tiles, since
  // that is the one form which both a lookup and a product can read.
  bool is_by_channel(const QuantizedLayer& result) const {
    const Format& format = result.weight->format();
    return format.is_integer() && format.group_size == 0 &&
           result.weight->scale().shape()[1] == 1 && !tied_.contains(&result);
  }

  // The node that rotates x, or that turns a rotated table's rows back.
  Node hadamard_node(ValueId x, const Layer& layer, const Rotation& rotation) {
    const std::string name = concat(layer.name, kSmoothingSuffix);
    const auto shared = [&](const std::vector<float>& vector, const char* role) {
      const std::string_view bytes(reinterpret_cast<const char*>(vector.data()),
                                   vector.size() * sizeof(float));
      return once(concat(role, bytes), [&] { return constant(Tensor::of(vector), name + role); });
    };
    return {"Hadamard",
            name,
            {x, shared(rotation.gain, ".gain"), shared(rotation.signs, ".signs")},
            {},
            {{"transposed", int64_t{layer.op == "embedding" ? 1 : 0}}}};
  }

  void write_embedding(const Node& node, const Layer& layer, const QuantizedLayer& result) {
    Node lookup = is_by_channel(result) && is_plain_int8(result)
                      ? Node{"Embedding",
                             node.name,
                             {by_channel(result, layer.shape, 0), node.input(1)},
                             {},
                             {}}
                      : Node{"Gather",
                             node.name,
                             {weight(result.weight, weight_name_), node.input(1)},
                             {},
                             {}};
    if (result.rotation) {
      graph_.nodes.push_back(hadamard_node(emit(lookup, 1).front(), layer, result.rotation));
      graph_.nodes.back().outputs = node.outputs;
      return;
    }
    if (result.smoothing.gain.empty()) {
      finish(lookup, node);
      return;
    }
    // The table's columns were divided by the gain of the layer that is tied to it.
    const ValueId gain = once(concat(&result, "gain"), [&] {
      return constant(Tensor::of(result.smoothing.gain), weight_name_ + ".gain");
    });
    const std::string name = concat(node.name, kSmoothingSuffix);
    graph_.nodes.push_back({"Mul", name, {emit(lookup, 1).front(), gain}, node.outputs, {}});
  }

  // One step of smoothing, Sub or Mul. Layers that read the same tensor share it.
  ValueId smoothed(ValueId x, const Layer& layer, const char* op, const std::vector<float>& by) {
    const std::string name = concat(layer.name, '/', op, kSmoothingSuffix);
    return by.empty() ? x : once(concat(op, x), [&] {
      return emit({op, name, {x, constant(Tensor::of(by), name)}, {}, {}}, 1).front();
    });
  }

  Node linear_node(ValueId x, const Layer& layer, const Rule& rule, const QuantizedLayer& result) {
    const bool is_dynamic = rule.act_format != nullptr && !rule.act_static_scale;
    if (is_by_channel(result) && !is_dynamic) {
      return {"MatMul", "", {x, by_channel(result, layer.shape, 1)}, {}, {}};
    }
    if (is_by_channel(result) && is_plain_int8(result)) {
      return make_linear_node("", {x, InputTiles{0, dynamic_scaling(rule)}},
                              {{by_channel(result, layer.shape, 1)}});
    }
    if (is_dynamic) {
      x = emit_round_tiles(*this, x, input_tile_size(layer, rule), dynamic_scaling(rule));
    }
    return {"MatMul", "", {x, weight(result.weight, weight_name_, true)}, {}, {}};
  }

  void write_linear(const Node& node, const Layer& layer, const Rule& rule,
                    const QuantizedLayer& result) {
    ValueId x = smoothed(node.input(0), layer, "Sub", result.smoothing.shift);
    if (result.rotation) {
      const Node rotate = hadamard_node(x, layer, result.rotation);
      x = once(concat("Hadamard ", x, ' ', rotate.input(1)),
               [&] { return emit(rotate, 1).front(); });
    }
    Node product =
        linear_node(smoothed(x, layer, "Mul", result.smoothing.gain), layer, rule, result);
    if (!result.offsets.empty() && !layer.bias_node) {
      product.name = node.name;
      const ValueId bias = constant(with_offsets({}, result.offsets), node.name + ".bias");
      graph_.nodes.push_back(
          {"Add", node.name + "/bias", {emit(product, 1).front(), bias}, node.outputs, {}});
      return;
    }
    finish(product, node);
    if (!result.offsets.empty()) {
      std::vector<ValueId>& operands = old_[layer.bias_node.value()].inputs;
      ValueId& bias = operands[operands[0] == node.outputs[0] ? 1 : 0];
      bias = constant(with_offsets(graph_.values[bias].constant, result.offsets),
                      graph_.values[bias].name);
    }
  }

  ValueId int32_bias(const Tensor& bias, float input_scale, const Tensor& weight_scales) {
    Tensor codes(DType::kInt32, bias.shape());
    Tensor units(DType::kFloat32, bias.shape());
    for (int64_t i = 0; i < bias.count(); ++i) {
      units.data<float>()[i] = input_scale * weight_scales.data<float>()[i % weight_scales.count()];
      codes.data<int32_t>()[i] =
          convert<int32_t>(std::nearbyint(bias.data<float>()[i] * (1 / units.data<float>()[i])));
    }
    return emit(
        "DequantizeLinear",
        {constant(codes, weight_name_ + ".bias"), constant(units, weight_name_ + ".bias_scale"),
         constant(Tensor::zeros(DType::kInt32, bias.shape()), weight_name_ + ".bias_zero_point")},
        {{"axis", int64_t{0}}});
  }

  void write_convolution(Node node, const Layer& layer, const Rule& rule,
                         const QuantizedLayer& result) {
    const Tensor bias =
        with_offsets(node.input(2) == kNoValue ? Tensor() : graph_.values[node.input(2)].constant,
                     result.offsets);
    node.inputs = {node.input(0),
                   by_channel(result, layer.shape, node.op == "ConvTranspose" ? 1 : 0)};
    if (bias && rule.act_static_scale) {
      node.inputs.push_back(int32_bias(bias, rewrite_.grid_of(old_[layer.node].input(0)).scale,
                                       result.weight->scale()));
    } else if (bias) {
      node.inputs.push_back(constant(bias, weight_name_ + ".bias"));
    }
    if (rule.act_format != nullptr && !rule.act_static_scale) {
      node.inputs[0] = emit_quantized_samples(*this, node.input(0), dynamic_scaling(rule));
    }
    graph_.nodes.push_back(std::move(node));
  }

  const Context& context_;
  const Rewrite& rewrite_;
  std::vector<Node> old_;
  std::map<size_t, LayerJob*> jobs_;
  std::set<const QuantizedLayer*> tied_;
  std::map<std::string, ValueId> made_;
  std::string weight_name_;
};

}  // namespace

void rewrite_graph(const Context& context, Rewrite rewrite, Graph& graph) {
  LayerReplacer(context, rewrite, graph).write();
}

}  // namespace samebits
