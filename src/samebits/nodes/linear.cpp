// Matrix products.
#include "samebits/nodes/linear.h"

#include "samebits/nodes/operator.h"
#include "samebits/ops/matmul/linear.h"
#include "samebits/ops/matmul/matmul.h"

namespace samebits {

namespace {

// The node's first inputs, and then each layer's.
enum Shared : uint8_t { kInput, kShift, kGain, kShared };
enum Slot : uint8_t { kWeight, kScale, kZeroPoint, kBias, kResidual, kSlots };

size_t input_of(size_t layer, Slot slot) { return kShared + layer * kSlots + slot; }

int64_t setting_of(const Node& node, const char* name, size_t layer) {
  return (*node.attributes.find_as<Ints>(name))[layer];
}

Unary activation_of(const Node& node, size_t layer) {
  return static_cast<Unary>(setting_of(node, "activations", layer));
}

ValueError mismatch(const Dims& a, const Dims& b) {
  return ValueError("the shapes ", a, " and ", b, " cannot be multiplied");
}

bool differ(const Dim& a, const Dim& b) { return a.is_constant() && b.is_constant() && a != b; }

void run_matmul(const Call& call) {
  matmul(call.context, call.input(0), call.input(1), call.output());
}

DType linear_dtype(const Inference& node) {
  node.expect(0, {DType::kFloat32});
  return DType::kFloat32;
}

void linear_shapes(Inference& node) {
  const Dims& input = node.shape(0);
  for (size_t layer = 0; layer < node.outputs.size(); ++layer) {
    const int64_t depth = setting_of(node.node, "depths", layer);
    const Dims weight = depth > 0 ? Dims{depth, node.shape(input_of(layer, kScale))[0]}
                                  : node.shape(input_of(layer, kWeight));
    if (input.empty() || differ(input.back(), weight[0])) {
      throw mismatch(input, weight);
    }
    Dims& shape = node.outputs[layer].shape.emplace(input);
    shape.back() = weight[1];
    if (node.has(input_of(layer, kResidual))) {
      unify(product(shape), product(node.shape(input_of(layer, kResidual))));
    }
  }
}

Prepared prepare_linear(const Call& call) {
  auto layers = std::make_shared<std::vector<Linear>>();
  std::vector<size_t> consumed;
  for (size_t layer = 0; layer < call.node.outputs.size(); ++layer) {
    const Tensor& weight = call.input(input_of(layer, kWeight));
    const auto* bias = call.input(input_of(layer, kBias)).data<float>();
    const Tensor& scale = call.input(input_of(layer, kScale));
    const InputTiles input{call.node.attributes.integer("tile_size"), scaling_of(call.node)};
    std::shared_ptr<const PackedWeight> packed;
    if (const int64_t block = setting_of(call.node, "blocks", layer); block > 0) {
      const Shape shape{scale.shape()[0], setting_of(call.node, "depths", layer)};
      const Format& format = weight.count() == shape.count()
                                 ? format_of(weight.dtype())
                                 : format_named(weight.dtype() == DType::kInt8 ? "int4" : "uint4");
      const Quantization tiled = Quantization::as_stored(format, {shape, {0, block}}, scale,
                                                         call.input(input_of(layer, kZeroPoint)));
      packed = std::make_shared<PackedWeight>(call.context, QTensor(tiled, weight), 0, input);
    } else if (weight.dtype() == DType::kInt8) {
      const Quantization by_output =
          Quantization::as_stored(format_of(DType::kInt8), {weight.shape(), {1, {}}}, scale);
      packed = std::make_shared<PackedWeight>(call.context, QTensor(by_output, weight), 1, input);
    } else {
      packed =
          std::make_shared<PackedWeight>(call.context, QTensor::of_floats(weight), 1, std::nullopt);
    }
    layers->emplace_back(packed, bias);
    consumed.insert(consumed.end(), {input_of(layer, kWeight), input_of(layer, kScale),
                                     input_of(layer, kZeroPoint), input_of(layer, kBias)});
  }
  return {layers, consumed};
}

void run_linear(const Call& call) {
  const auto& layers = *static_cast<const std::vector<Linear>*>(call.prepared);
  thread_local std::vector<LinearTarget> targets;
  targets.clear();
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    targets.push_back({&layers[layer], activation_of(call.node, layer),
                       call.input(input_of(layer, kResidual)).data<float>(),
                       call.outputs[layer]->data<float>()});
  }
  const Tensor& input = call.input(0);
  Linear::run(call.context.pool,
              {input.data<float>(), input.shape().count(0, input.rank() - 1),
               call.input(kShift).data<float>(), call.input(kGain).data<float>()},
              targets);
}

}  // namespace

void matmul_shapes(Inference& node) {
  const Dims& a = node.shape(0);
  const Dims& b = node.shape(1);
  if (a.empty() || b.empty() || differ(a.back(), b[b.size() == 1 ? 0 : b.size() - 2])) {
    throw mismatch(a, b);
  }
  Dims& shape = node.output().shape.emplace(broadcast(slice(a, 0, std::max(node.rank(0) - 2, 0)),
                                                      slice(b, 0, std::max(node.rank(1) - 2, 0))));
  if (a.size() > 1) {
    shape.push_back(a[a.size() - 2]);
  }
  if (b.size() > 1) {
    shape.push_back(b.back());
  }
}

Node make_linear_node(std::string name, const LinearInput& input,
                      const std::vector<LinearLayer>& layers) {
  std::vector<ValueId> inputs{input.value, input.shift, input.gain};
  Ints activations;
  Ints depths;
  Ints blocks;
  for (const LinearLayer& layer : layers) {
    inputs.insert(inputs.end(),
                  {layer.weight, layer.scale, layer.zero_point, layer.bias, layer.residual});
    activations.push_back(static_cast<int64_t>(layer.activation));
    depths.push_back(layer.depth);
    blocks.push_back(layer.block);
  }
  return {"Linear",
          std::move(name),
          inputs,
          {},
          {{"scaling", static_cast<int64_t>(input.scaling)},
           {"tile_size", input.tile_size},
           {"activations", activations},
           {"depths", depths},
           {"blocks", blocks}}};
}

LinearInput input_of(const Node& linear) {
  return {linear.inputs[kInput], scaling_of(linear), linear.attributes.integer("tile_size"),
          linear.inputs[kShift], linear.inputs[kGain]};
}

int weight_bits(const Graph& graph, const LinearLayer& layer) {
  const Value& weight = graph.values[layer.weight];
  if (layer.block > 0 &&
      product(*weight.shape) != graph.values[layer.scale].shape->front() * layer.depth) {
    return 4;
  }
  return static_cast<int>(8 * size_of(weight.dtype));
}

RowScaling scaling_of(const Node& linear) {
  return static_cast<RowScaling>(linear.attributes.integer("scaling"));
}

std::vector<LinearLayer> layers_of(const Node& linear) {
  std::vector<LinearLayer> layers;
  for (size_t layer = 0; layer < linear.outputs.size(); ++layer) {
    const auto at = [&](Slot slot) { return linear.inputs[input_of(layer, slot)]; };
    layers.push_back({at(kWeight), at(kScale), at(kZeroPoint), setting_of(linear, "depths", layer),
                      setting_of(linear, "blocks", layer), at(kBias), at(kResidual),
                      activation_of(linear, layer)});
  }
  return layers;
}

void add_linear_operators(OperatorTable& table) {
  table.add("MatMul", 2, 2, float32_only, matmul_shapes, run_matmul,
            {.weight_input = 1, .multiply_adds = last_axis_of_first, .is_layer = true});
  table.add("Linear", 1, kAnyNumber, linear_dtype, linear_shapes, run_linear,
            {.max_outputs = kAnyNumber,
             .fused = true,
             .prepare = prepare_linear,
             .per_token = PerToken::kLinear,
             .multiply_adds = last_axis_of_first,
             .is_layer = true,
             .quantizes_dynamically = true});
}

}  // namespace samebits
