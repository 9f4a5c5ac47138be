#include "samebits/quantize/rewrite.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "samebits/nodes/codes.h"
#include "samebits/nodes/kinds.h"
#include "samebits/nodes/linear.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

bool has_zero_points(const WeightGrids& grids) {
  const Tensor& zeros = grids.zero_point;
  return std::count(zeros.data<int8_t>(), zeros.data<int8_t>() + zeros.count(), 0) != zeros.count();
}

Tensor with_offsets(const Tensor& bias, const std::vector<double>& offsets) {
  std::vector<float> sums(offsets.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    sums[i] = static_cast<float>(offsets[i] + (bias ? bias.data<float>()[i] : 0));
  }
  return offsets.empty() ? bias : Tensor::of(sums);
}

class GraphWriter : GraphBuilder {
 public:
  GraphWriter(const Context& context, const Rewrite& rewrite, Graph& graph)
      : GraphBuilder(graph), context_(context), rewrite_(rewrite) {
    for (size_t layer = 0; layer < rewrite.layers.size(); ++layer) {
      const std::optional<size_t> table = rewrite.layers[layer].table;
      if (rewrite.results[layer]) {
        layers_[rewrite.layers[layer].node] = layer;
      }
      if (table && rewrite.results[layer] && rewrite.results[*table] == rewrite.results[layer]) {
        tied_.insert(rewrite.results[layer].get());
      }
    }
  }

  void write() {
    old_ = std::exchange(graph_.nodes, {});
    name_layers();
    for (size_t index = 0; index < old_.size(); ++index) {
      Node node = old_[index];
      const bool reads_codes = rewrite_.plan.readers.contains(index);
      if (reads_codes) {
        std::transform(node.inputs.begin(), node.inputs.end(), node.inputs.begin(),
                       [&](ValueId x) { return requantized(x); });
      }
      if (const auto layer = layers_.find(index); layer != layers_.end()) {
        set_node_name(node.name + "/quantize");
        write_layer(std::move(node), layer->second);
      } else {
        graph_.nodes.push_back(std::move(node));
      }
    }
    graph_.remove_unused();
  }

 private:
  // The file must give each layer's name to its product, and not to its bias.
  void name_layers() {
    std::set<std::string_view> names;
    for (const Layer& layer : rewrite_.layers) {
      names.insert(layer.name);
    }
    for (Node& node : old_) {
      node.name += names.contains(node.name) ? '/' + node.op : "";
    }
    for (const Layer& layer : rewrite_.layers) {
      old_[layer.node].name = layer.name;
    }
  }

  // Returns what `make` gave when it was last called with this key.
  template <typename Make>
  ValueId once(const std::string& key, Make make) {
    const auto found = made_.find(key);
    return found != made_.end() ? found->second : made_[key] = make();
  }

  const CodeGrid& grid_of(ValueId x) const { return rewrite_.grids.at(rewrite_.plan.grids.at(x)); }

  // Clamps that the grid applies anyway would only keep other runtimes from fusing.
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

  ValueId requantized(ValueId x) {
    if (!rewrite_.plan.grids.contains(x)) {
      return x;
    }
    return once(concat("codes ", x), [&] {
      const std::string name = graph_.values[x].name;
      const CodeGrid& grid = grid_of(x);
      const ValueId scale = constant(Tensor::of(grid.scale), name + ".scale");
      const ValueId zero_point = zero_point_of(*this, grid, name + ".zero_point");
      set_node_name(name + "/quantize");
      const ValueId codes =
          emit("QuantizeLinear", {without_idle_clamps(x, grid), scale, zero_point});
      return emit("DequantizeLinear", {codes, scale, zero_point});
    });
  }

  // Appends a node that takes the place of an old one.
  void finish(Node node, const Node& old) {
    node.name = old.name;
    node.outputs = old.outputs;
    graph_.nodes.push_back(std::move(node));
  }

  void write_layer(Node node, size_t index) {
    const Layer& layer = rewrite_.layers[index];
    const QuantizedLayer& result = *rewrite_.results[index];
    weight_name_ = graph_.values[node.input(layer.op == "embedding" ? 0 : 1)].name;
    if (layer.op == "embedding") {
      write_embedding(node, layer, result);
    } else if (layer.op == "conv") {
      write_convolution(std::move(node), layer, rewrite_.choices[index], result);
    } else {
      write_linear(node, layer, rewrite_.choices[index], result);
    }
  }

  template <typename Make>
  ValueId stored(const QuantizedLayer& result, const char* role, Make make) {
    return once(concat(&result, role), [&] { return constant(make(), weight_name_ + role); });
  }

  ValueId weight_value(const QuantizedLayer& result, const Tensor& codes, const Shape& shape,
                       const Granularity& granularity, bool is_transposed = false) {
    std::shared_ptr<const QTensor>& weight = weights_[{&result, granularity.axis == 0}];
    if (!weight) {
      const WeightGrids& grids = result.grids;
      weight = std::make_shared<QTensor>(
          Quantization::as_stored(*grids.type, {shape, granularity},
                                  cast(context_.pool, grids.scale, grids.type->scale_dtype),
                                  grids.zero_point),
          codes);
    }
    return GraphBuilder::weight(weight, weight_name_, is_transposed);
  }

  bool is_plain(const QuantizedLayer& result) const {
    return !result.is_nibbles() && result.grids.tiles() == 1 && !has_zero_points(result.grids) &&
           !tied_.contains(&result);
  }

  void write_embedding(const Node& node, const Layer& layer, const QuantizedLayer& result) {
    if (is_plain(result)) {
      finish({"Embedding",
              "",
              {weight_value(result, result.codes, layer.shape, {0, {}}), node.input(1)},
              {},
              {}},
             node);
      return;
    }
    Node lookup{"Gather",
                node.name,
                {weight_value(result, result.codes, layer.shape, {0, result.grids.tile_size}),
                 node.input(1)},
                {},
                {}};
    if (result.smoothing.gain.empty()) {
      finish(lookup, node);
      return;
    }
    const ValueId gain = stored(result, ".gain", [&] { return Tensor::of(result.smoothing.gain); });
    graph_.nodes.push_back({"Mul",
                            concat(node.name, kSmoothingSuffix),
                            {emit(lookup, 1).front(), gain},
                            node.outputs,
                            {}});
  }

  ValueId smoothed(ValueId x, const std::string& name, const Smoothing& smoothing) {
    for (const auto& [op, vector] :
         {std::pair("Sub", &smoothing.shift), std::pair("Mul", &smoothing.gain)}) {
      if (!vector->empty()) {
        const Node step{op, concat(name, '/', op, kSmoothingSuffix), {x, kNoValue}, {}, {}};
        x = once(concat(op, x), [&, values = vector] {
          Node own = step;
          own.inputs[1] = constant(Tensor::of(*values), own.name);
          return emit(own, 1).front();
        });
      }
    }
    return x;
  }

  Node linear_node(ValueId x, const Layer& layer, const LayerChoice& choice,
                   const QuantizedLayer& result) {
    const auto matrix = [&] {
      return weight_value(result, swap_first_axes(context_, result.codes), layer.shape, {1, {}});
    };
    const bool is_dynamic = choice.activations == Activations::kDynamic;
    if (is_dynamic && is_plain(result)) {
      return make_linear_node("", {x, InputTiles{0, choice.scaling()}}, {{matrix()}});
    }
    if (!is_dynamic && !result.is_nibbles() && result.grids.tiles() == 1 &&
        !tied_.contains(&result)) {
      return {"MatMul", "", {x, matrix()}, {}, {}};
    }
    if (is_dynamic) {
      const int64_t tile_size = result.is_nibbles() ? kInt4Group : result.grids.tile_size;
      x = emit("RoundTiles", {x, integers({tile_size})},
               {{"scaling", static_cast<int64_t>(choice.scaling())}});
    }
    return {"MatMul",
            "",
            {x, weight_value(result, result.codes, {layer.shape[1], layer.shape[0]},
                             {0, result.grids.tile_size}, true)},
            {},
            {}};
  }

  void write_linear(const Node& node, const Layer& layer, const LayerChoice& choice,
                    const QuantizedLayer& result) {
    Node product =
        linear_node(smoothed(node.input(0), node.name, result.smoothing), layer, choice, result);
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

  void write_convolution(Node node, const Layer& layer, const LayerChoice& choice,
                         const QuantizedLayer& result) {
    const bool is_transposed = node.op == "ConvTranspose";
    const Tensor codes = [&] {
      Shape shape = layer.shape;
      std::swap(shape[0], shape[is_transposed ? 1 : 0]);
      return is_transposed ? swap_first_axes(context_, result.codes.reshaped(shape))
                           : result.codes.reshaped(shape);
    }();
    const Tensor bias =
        with_offsets(node.input(2) == kNoValue ? Tensor() : graph_.values[node.input(2)].constant,
                     result.offsets);
    node.inputs = {node.input(0),
                   weight_value(result, codes, layer.shape, {is_transposed ? 1 : 0, {}})};
    if (bias && choice.activations == Activations::kStatic) {
      node.inputs.push_back(
          int32_bias(bias, grid_of(old_[layer.node].input(0)).scale, result.grids.scale));
    } else if (bias) {
      node.inputs.push_back(constant(bias, weight_name_ + ".bias"));
    }
    if (choice.activations == Activations::kDynamic) {
      const Node quantize{"QuantizeSamples",
                          "",
                          {node.input(0)},
                          {},
                          {{"scaling", static_cast<int64_t>(choice.scaling())}}};
      node.inputs[0] = emit("DequantizeLinear", emit(quantize, 3), {{"axis", int64_t{0}}});
    }
    graph_.nodes.push_back(std::move(node));
  }

  const Context& context_;
  const Rewrite& rewrite_;
  std::vector<Node> old_;
  std::map<size_t, size_t> layers_;
  std::set<const QuantizedLayer*> tied_;
  std::map<std::string, ValueId> made_;
  std::map<std::pair<const QuantizedLayer*, bool>, std::shared_ptr<const QTensor>> weights_;
  std::string weight_name_;
};

}  // namespace

void rewrite_graph(const Context& context, const Rewrite& rewrite, Graph& graph) {
  GraphWriter(context, rewrite, graph).write();
}

}  // namespace samebits
