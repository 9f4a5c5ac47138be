#include "samebits/nodes/experts.h"

#include <algorithm>

#include "samebits/nodes/operator.h"
#include "samebits/ops/matmul/experts.h"

namespace samebits {

namespace {

// An expert's inputs are its two CureValues, and then each layer's weight and bias.
constexpr size_t kCureSlots = 4;
constexpr size_t kLayers = 3;
constexpr size_t kExpertSlots = 2 * kCureSlots + 2 * kLayers;
constexpr int64_t kNoTiles = -1;

// The last two inputs are the choices and the expert's number.
DType one_expert_dtype(const Inference& node) {
  const size_t choices = node.input_count() - 2;
  for (size_t index = 0; index < node.input_count(); ++index) {
    node.expect(index, {index < choices ? DType::kFloat32 : DType::kInt64});
  }
  const Tensor& number = node.input(choices + 1).constant;
  if (!number || number.rank() != 0 || number.integer_at(0) < 0 ||
      number.integer_at(0) > INT32_MAX) {
    throw ValueError("its expert must be one constant, from 0 to ", INT32_MAX);
  }
  return DType::kFloat32;
}

// Each of these inputs has a row for each token.
void unify_tokens(const Inference& node, std::initializer_list<size_t> inputs) {
  const Dims& first = node.shape(*inputs.begin());
  for (const size_t index : inputs) {
    const Dims& own = node.shape(index);
    if (own.empty() || own.size() != first.size()) {
      throw ValueError("the shapes ", first, " and ", own, " must have a row for each token");
    }
    for (size_t axis = 0; axis + 1 < own.size(); ++axis) {
      unify(first[axis], own[axis]);
    }
  }
}

std::vector<int64_t> tokens_that_chose(const Tensor& choices, int64_t expert) {
  std::vector<int64_t> tokens;
  const int64_t each = choices.shape().back();
  for (int64_t at = 0; at < choices.count(); ++at) {
    if (choices.data<int64_t>()[at] == expert && (tokens.empty() || tokens.back() != at / each)) {
      tokens.push_back(at / each);
    }
  }
  return tokens;
}

void expert_rows_shapes(Inference& node) {
  unify_tokens(node, {0, 1});
  const Tensor& choices = node.input(1).constant;
  const int64_t expert = node.input(2).constant.integer_at(0);
  node.output().shape =
      Dims{choices ? Dim(std::ssize(tokens_that_chose(choices, expert))) : Dim::unknown(),
           node.shape(0).back()};
}

void run_expert_rows(const Call& call) {
  const int64_t size = call.output().shape().back();
  auto* to = call.output().data<float>();
  for (const int64_t token : tokens_that_chose(call.input(1), call.input(2).integer_at(0))) {
    to = std::copy_n(call.input(0).data<float>() + token * size, size, to);
  }
}

void add_expert_shapes(Inference& node) {
  unify_tokens(node, {0, 2, 3});
  if (node.rank(1) != 2) {
    throw ValueError("an expert's result has shape ", node.shape(1), "; it must be a matrix");
  }
  unify(node.shape(0).back(), node.shape(1).back());
  shape_of_first(node);
}

void run_add_expert(const Call& call) {
  const int64_t expert = call.input(4).integer_at(0);
  const int64_t experts = call.input(2).shape().back();
  const int64_t size = call.output().shape().back();
  const std::vector<int64_t> tokens = tokens_that_chose(call.input(3), expert);
  if (expert >= experts || std::ssize(tokens) != call.input(1).shape()[0]) {
    throw ValueError("expert ", expert, " of ", experts, " gives ", call.input(1).shape()[0],
                     " rows for ", tokens.size(), " tokens");
  }
  std::copy_n(call.input(0).data<float>(), call.output().count(), call.output().data<float>());
  std::vector<float> scaled(size);
  for (const auto* y = call.input(1).data<float>(); const int64_t token : tokens) {
    float* sum = call.output().data<float>() + token * size;
    call.context.kernels.binary(Binary::kMul, y, 1,
                                call.input(2).data<float>() + token * experts + expert, 0, size,
                                scaled.data());
    call.context.kernels.binary(Binary::kAdd, sum, 1, scaled.data(), 1, size, sum);
    y += size;
  }
}

void experts_shapes(Inference& node) {
  using In = ExpertsInput;
  unify_tokens(node, {In::kSums, In::kX, In::kShares, In::kChoices});
  const Dim size = node.shape(In::kCount + 2 * kCureSlots)[0];
  unify(unify(node.shape(In::kX).back(), node.shape(In::kSums).back()), size);
  unify(node.shape(In::kShares).back(), static_cast<int64_t>(count_experts(node.node)));
  node.output().shape = node.shape(In::kSums);
}

Prepared prepare_experts(const Call& call) {
  const auto vector_of = [&](ValueId id) {
    const Tensor& values = id == kNoValue ? Tensor() : (*call.weights)[id].constant;
    return values ? std::vector(values.data<float>(), values.data<float>() + values.count())
                  : std::vector<float>();
  };
  const auto cures_of = [&](const CureValues& own) {
    return InputCures{vector_of(own.shift),
                      {vector_of(own.rotation_gain), vector_of(own.rotation_signs)},
                      vector_of(own.gain)};
  };
  const auto layer_of = [&](const ExpertLayer& own) {
    return Linear(call.weights->matrix(own.weight, own.tiles),
                  own.bias == kNoValue ? nullptr : vector_of(own.bias).data());
  };
  auto experts = std::make_shared<std::vector<Expert>>();
  for (size_t number = 0; number < count_experts(call.node); ++number) {
    const auto [before_gate, before_down, layers] = expert_of(call.node, number);
    experts->push_back({cures_of(before_gate), cures_of(before_down), layer_of(layers[0]),
                        layer_of(layers[1]), layer_of(layers[2])});
  }
  Prepared prepared{experts, {}};
  for (size_t slot = ExpertsInput::kCount; slot < call.node.inputs.size(); ++slot) {
    prepared.consumed.push_back(slot);
  }
  return prepared;
}

void run_experts(const Call& call) {
  mix_experts(call.context, *static_cast<const std::vector<Expert>*>(call.prepared),
              static_cast<Unary>(call.node.attributes.integer("activation")),
              {call.input(0), call.input(1), call.input(2), call.input(3)}, call.output());
}

double experts_multiply_adds(std::span<const Shape> inputs, const Shape& /*output*/) {
  const int64_t inner = inputs[ExpertsInput::kCount + 2 * kCureSlots][1];
  return static_cast<double>(inputs[ExpertsInput::kChoices].back() * inner * int64_t{kLayers});
}

}  // namespace

Node make_experts_node(std::string name, const std::array<ValueId, ExpertsInput::kCount>& routing,
                       Unary activation, const std::vector<ExpertValues>& experts) {
  std::vector<ValueId> inputs(routing.begin(), routing.end());
  Ints tile_sizes;
  Ints scalings;
  for (const ExpertValues& expert : experts) {
    for (const CureValues& own : {expert.before_gate, expert.before_down}) {
      inputs.insert(inputs.end(), {own.shift, own.rotation_gain, own.rotation_signs, own.gain});
    }
    for (const auto& [weight, bias, tiles] : expert.layers) {
      inputs.insert(inputs.end(), {weight, bias});
      tile_sizes.push_back(tiles ? tiles->tile_size : kNoTiles);
      scalings.push_back(static_cast<int64_t>(tiles.value_or(InputTiles()).scaling));
    }
  }
  return {"Experts",
          std::move(name),
          inputs,
          {},
          {{"activation", static_cast<int64_t>(activation)},
           {"tile_sizes", tile_sizes},
           {"scalings", scalings}}};
}

size_t count_experts(const Node& experts) {
  return (experts.inputs.size() - ExpertsInput::kCount) / kExpertSlots;
}

ExpertValues expert_of(const Node& experts, size_t number) {
  const ValueId* own = &experts.inputs[ExpertsInput::kCount + number * kExpertSlots];
  ExpertValues expert{{own[0], own[1], own[2], own[3]}, {own[4], own[5], own[6], own[7]}, {}};
  for (size_t layer = 0; layer < kLayers; ++layer) {
    const auto setting = [&](const char* name) {
      return (*experts.attributes.find_as<Ints>(name))[number * kLayers + layer];
    };
    const InputTiles tiles{setting("tile_sizes"), static_cast<RowScaling>(setting("scalings"))};
    expert.layers[layer] = {own[2 * (kCureSlots + layer)], own[2 * (kCureSlots + layer) + 1],
                            tiles.tile_size == kNoTiles ? std::nullopt : std::optional(tiles)};
  }
  return expert;
}

bool is_expert_weight(const Node& node, size_t input) {
  const size_t slot = (input - ExpertsInput::kCount) % kExpertSlots;
  return node.op == "Experts" && input >= ExpertsInput::kCount && slot >= 2 * kCureSlots &&
         slot % 2 == 0;
}

ValueId choices_of(const Node& node) {
  return node.op == "ExpertRows" || node.op == "AddExpert" ? node.inputs[node.inputs.size() - 2]
                                                           : kNoValue;
}

void add_expert_operators(OperatorTable& table) {
  table.add("ExpertRows", 3, 3, one_expert_dtype, expert_rows_shapes, run_expert_rows,
            {.fused = true});
  table.add("AddExpert", 5, 5, one_expert_dtype, add_expert_shapes, run_add_expert,
            {.fused = true});
  table.add("Experts", ExpertsInput::kCount, kAnyNumber, dtype_of_first, experts_shapes,
            run_experts,
            {.fused = true, .prepare = prepare_experts, .multiply_adds = experts_multiply_adds});
}

}  // namespace samebits
