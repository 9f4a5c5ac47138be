// Matrix products.
#include "samebits/nodes/linear.h"

#include "samebits/base/interrupt.h"
#include "samebits/nodes/calibrated_tiles.h"
#include "samebits/nodes/operator.h"
#include "samebits/ops/matmul/linear.h"
#include "samebits/ops/matmul/matmul.h"
#include "samebits/train/operand.h"

namespace samebits {

namespace {

// The node's first inputs, and then each layer's.
enum Shared : uint8_t { kInput, kShift, kGain, kShared };
enum Slot : uint8_t { kWeight, kBias, kResidual, kSlots };

size_t slot_of(size_t layer, Slot slot) { return kShared + layer * kSlots + slot; }

Unary activation_of(const Node& node, size_t layer) {
  return static_cast<Unary>((*node.attributes.find_as<Ints>("activations"))[layer]);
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
    const Dims& weight = node.shape(slot_of(layer, kWeight));
    if (input.empty() || differ(input.back(), weight[0])) {
      throw mismatch(input, weight);
    }
    Dims& shape = node.outputs[layer].shape.emplace(input);
    shape.back() = weight[1];
    if (node.has(slot_of(layer, kResidual))) {
      unify(product(shape), product(node.shape(slot_of(layer, kResidual))));
    }
  }
}

std::optional<OperandRule> input_rule_of(const Node& linear) {
  const LinearInput input = input_of(linear);
  return input.settings && input.tiles
             ? std::optional(rounding_rule(input.method, input.settings, input.tiles->tile_size))
             : std::nullopt;
}

struct PreparedLinear {
  std::optional<OperandRule> input_rule;
  std::vector<Linear> layers = {};
};

Prepared prepare_linear(const Call& call) {
  auto prepared = std::make_shared<PreparedLinear>(PreparedLinear{input_rule_of(call.node)});
  std::vector<size_t> consumed;
  for (size_t layer = 0; layer < call.node.outputs.size(); ++layer) {
    prepared->layers.emplace_back(
        call.weights->matrix(call.node.inputs[slot_of(layer, kWeight)], input_of(call.node).tiles),
        call.input(slot_of(layer, kBias)).data<float>());
    consumed.insert(consumed.end(), {slot_of(layer, kWeight), slot_of(layer, kBias)});
  }
  return {prepared, consumed};
}

void run_linear(const Call& call) {
  const auto& [input_rule, layers] = *static_cast<const PreparedLinear*>(call.prepared);
  thread_local Reentrant<std::vector<LinearTarget>> reused;
  std::vector<LinearTarget>& targets = reused.get();
  targets.clear();
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    const int64_t columns = call.outputs[layer]->shape().back();
    targets.push_back({&layers[layer],
                       activation_of(call.node, layer),
                       call.input(slot_of(layer, kResidual)).data<float>(),
                       call.outputs[layer]->data<float>(),
                       {{call.slices.start(columns), columns}}});
  }
  const Tensor& input = call.input(0);
  if (input_rule) {
    Linear::run(call.context.pool, quantize_operand(call.context, input, *input_rule).values,
                targets);
    return;
  }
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
  for (const LinearLayer& layer : layers) {
    inputs.insert(inputs.end(), {layer.weight, layer.bias, layer.residual});
    activations.push_back(static_cast<int64_t>(layer.activation));
  }
  Node node{"Linear", std::move(name), inputs, {}, {{"activations", activations}}};
  if (input.tiles) {
    node.attributes["scaling"] = static_cast<int64_t>(input.tiles->scaling);
    node.attributes["tile_size"] = input.tiles->tile_size;
  }
  if (input.settings) {
    node.attributes.insert({{"method", input.method}, {"settings", input.settings}});
  }
  return node;
}

LinearInput input_of(const Node& linear) {
  LinearInput input{linear.inputs[kInput], {}, linear.inputs[kShift], linear.inputs[kGain]};
  if (linear.attributes.contains("tile_size")) {
    input.tiles = {linear.attributes.integer("tile_size"), scaling_of(linear)};
  }
  if (const auto* settings = linear.attributes.find_as<Tensor>("settings")) {
    input.method = linear.attributes.text("method", "");
    input.settings = *settings;
  }
  return input;
}

size_t residual_slot(size_t layer) { return slot_of(layer, kResidual); }

bool mixes_rows(const Node& linear) {
  const std::optional<OperandRule> rule = input_rule_of(linear);
  return rule && !rule->channelwise;
}

RowScaling scaling_of(const Node& node) {
  return static_cast<RowScaling>(node.attributes.integer("scaling", 0));
}

std::vector<LinearLayer> layers_of(const Node& linear) {
  std::vector<LinearLayer> layers;
  for (size_t layer = 0; layer < linear.outputs.size(); ++layer) {
    const auto at = [&](Slot slot) { return linear.inputs[slot_of(layer, slot)]; };
    layers.push_back({at(kWeight), at(kBias), at(kResidual), activation_of(linear, layer)});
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
