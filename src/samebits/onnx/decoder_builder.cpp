#include "samebits/onnx/decoder_builder.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "samebits/base/float_mode.h"
#include "samebits/base/scalar_math.h"
#include "samebits/files/file.h"
#include "samebits/files/safetensors.h"
#include "samebits/onnx/lift.h"
#include "samebits/onnx/model.h"
#include "samebits/onnx/onnx.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

ValueId integer_scalar(GraphBuilder& graph, int64_t value) {
  return graph.constant(Tensor::filled(DType::kInt64, {}, value));
}

ValueId size_of_axis(GraphBuilder& graph, ValueId x, int64_t axis) {
  return graph.emit("Shape", {x}, {{"start", axis}, {"end", axis + 1}});
}

constexpr int64_t kMostHeads = 1 << 16;

class Checkpoint {
 public:
  explicit Checkpoint(std::span<const std::filesystem::path> files) {
    for (const std::filesystem::path& path : files) {
      for (auto& [name, tensor] : map_safetensors(path).tensors) {
        tensors_[without_prefix(name)] = std::move(tensor);
      }
    }
  }

  bool has(const std::string& name) const { return tensors_.contains(without_prefix(name)); }

  const Tensor& stored(const std::string& name) const {
    if (!has(name) || !is_floating(tensors_.at(without_prefix(name)).dtype())) {
      throw ValueError("it has no float tensor '", name, "'");
    }
    return tensors_.at(without_prefix(name));
  }

  Tensor floats(const std::string& name, bool transposed) const {
    ThreadPool pool(1);
    Tensor tensor = stored(name);
    if (transposed) {
      tensor = Tensor(tensor.dtype(), permuted(tensor.shape(), {1, 0}));
      transpose(pool, stored(name), {1, 0}, tensor);
    }
    tensor = tensor.dtype() == DType::kFloat32 && !transposed ? tensor.clone()
                                                              : cast(pool, tensor, DType::kFloat32);
    release_pages(stored(name));
    return tensor;
  }

 private:
  // A checkpoint that was saved without its head lacks the prefix.
  static std::string without_prefix(const std::string& name) {
    return name.starts_with("model.") || name.starts_with("transformer.")
               ? name.substr(name.find('.') + 1)
               : name;
  }

  std::map<std::string, Tensor> tensors_;
};

Tensor rotary_frequencies(const DecoderSettings& settings) {
  std::vector<float> frequencies;
  for (int64_t pair = 0; pair < settings.head_size / 2; ++pair) {
    const double plain =
        1 / portable_pow(settings.rotary_base,
                         static_cast<double>(2 * pair) / static_cast<double>(settings.head_size));
    const double turns = plain * settings.trained_context / (2 * std::numbers::pi);
    const double kept = settings.fast_turns > settings.slow_turns
                            ? std::clamp((turns - settings.slow_turns) /
                                             (settings.fast_turns - settings.slow_turns),
                                         0.0, 1.0)
                            : 0;
    frequencies.push_back(static_cast<float>(kept * plain + (1 - kept) * plain / settings.stretch));
  }
  return Tensor::of(frequencies);
}

class DecoderBuilder : GraphBuilder {
 public:
  DecoderBuilder(Graph& graph, const DecoderSettings& settings, const Checkpoint& checkpoint)
      : GraphBuilder(graph), settings_(settings), checkpoint_(checkpoint) {}

  void build() {
    const ValueId ids = input("input_ids", DType::kInt64, {"batch_size", "sequence_length"});
    mask_ = causal_mask(
        ids, input("attention_mask", DType::kInt64, {"batch_size", "total_sequence_length"}));
    const ValueId positions =
        input("position_ids", DType::kInt64, {"batch_size", "sequence_length"});
    const std::string table_name = settings_.is_gpt2 ? "transformer.wte" : "model.embed_tokens";
    const ValueId table = matrix(table_name, false);
    ValueId x = named(table_name, "Gather", {table, ids});
    if (settings_.is_gpt2) {
      x = emit("Add", {x, named("transformer.wpe", "Gather",
                                {matrix("transformer.wpe", false), positions})});
    } else {
      add_angles(positions);
    }
    for (int64_t layer = 0; layer < settings_.layers; ++layer) {
      x = settings_.is_gpt2 ? gpt2_block(x, layer) : llama_block(x, layer);
    }
    x = norm(settings_.is_gpt2 ? "transformer.ln_f" : "model.norm", x);
    const ValueId head =
        settings_.ties_embeddings ? emit("Transpose", {table}) : matrix("lm_head", true);
    graph_.outputs.insert(graph_.outputs.begin(),
                          {"logits", named("lm_head", "MatMul", {x, head}),
                           std::vector<DeclaredDim>{"batch_size", "sequence_length", {}}});
  }

  Tensor load(const std::string& name) const {
    return checkpoint_.floats(name, transposed_.at(name));
  }

 private:
  ValueId input(const std::string& name, DType dtype, const std::vector<DeclaredDim>& declared) {
    Dims shape;
    for (const DeclaredDim& dim : declared) {
      shape.push_back(std::holds_alternative<int64_t>(dim)
                          ? Dim(std::get<int64_t>(dim))
                          : Dim::named(std::get<std::string>(dim)));
    }
    graph_.inputs.push_back({name, graph_.add_value({dtype, shape, {}, {}}, name), declared});
    return graph_.inputs.back().value;
  }

  ValueId named(const std::string& name, const char* op, std::vector<ValueId> inputs,
                Attributes attributes = {}) {
    return emit({op, name, std::move(inputs), {}, std::move(attributes)}, 1).front();
  }

  // It has no data until the file is written.
  ValueId matrix(const std::string& module, bool transposed) {
    const std::string name = module + ".weight";
    const Shape& shape = checkpoint_.stored(name).shape();
    if (shape.rank() != 2 || shape.count() == 0) {
      throw ValueError("the tensor '", name, "' has shape ", shape, "; it must be a matrix");
    }
    transposed_[name] = transposed;
    return constant(Tensor(DType::kFloat32, transposed ? permuted(shape, {1, 0}) : shape, nullptr),
                    name);
  }

  ValueId vector(const std::string& name) {
    return constant(checkpoint_.floats(name, false), name);
  }

  ValueId linear(const std::string& module, ValueId x) {
    const ValueId y = named(module, "MatMul", {x, matrix(module, !settings_.is_gpt2)});
    return checkpoint_.has(module + ".bias")
               ? named(module + "/bias", "Add", {y, vector(module + ".bias")})
               : y;
  }

  ValueId norm(const std::string& module, ValueId x) {
    const Attributes attributes{{"epsilon", settings_.epsilon}};
    if (settings_.is_gpt2) {
      return named(module, "LayerNormalization",
                   {x, vector(module + ".weight"), vector(module + ".bias")}, attributes);
    }
    return lift(*this,
                {{"RMSNormalization", "", {x, vector(module + ".weight")}, {}, attributes},
                 onnx::kNewestOpset,
                 1})[0];
  }

  ValueId activated(ValueId x) {
    if (settings_.activation == "silu") {
      return emit("Mul", {x, emit("Sigmoid", {x})});
    }
    return settings_.activation == "relu"
               ? emit("Relu", {x})
               : emit("Gelu", {x},
                      {{"approximate",
                        std::string(settings_.activation == "gelu" ? "none" : "tanh")}});
  }

  ValueId causal_mask(ValueId ids, ValueId mask) {
    const auto count_up = [&](ValueId x) {
      return emit("Range", {integer_scalar(*this, 0), emit("Squeeze", {size_of_axis(*this, x, 1)}),
                            integer_scalar(*this, 1)});
    };
    const ValueId past = emit("Sub", {size_of_axis(*this, mask, 1), size_of_axis(*this, ids, 1)});
    const ValueId queries = emit("Unsqueeze", {emit("Add", {count_up(ids), past}), integers({1})});
    const ValueId real = emit("Unsqueeze", {cast_to(*this, mask, DType::kBool), integers({1, 2})});
    const ValueId visible = emit("And", {emit("LessOrEqual", {count_up(mask), queries}), real});
    return emit("Where", {visible, scalar(0), scalar(std::numeric_limits<float>::lowest())});
  }

  void add_angles(ValueId positions) {
    const ValueId column =
        emit("Unsqueeze", {cast_to(*this, positions, DType::kFloat32), integers({1, 3})});
    const ValueId angles =
        emit("Mul", {column, constant(rotary_frequencies(settings_), "rotary_frequencies")});
    const auto twice = [&](ValueId half) {
      return emit("Concat", {half, half}, {{"axis", int64_t{-1}}});
    };
    cosines_ = twice(emit("Cos", {angles}));
    sines_ = twice(emit("Sin", {angles}));
  }

  ValueId rotated(ValueId x) {
    const auto part = [&](int64_t start, int64_t end) {
      return emit("Slice", {x, integers({start}), integers({end}), integers({-1})});
    };
    const int64_t half = settings_.head_size / 2;
    const ValueId turned = emit("Concat", {emit("Neg", {part(half, 2 * half)}), part(0, half)},
                                {{"axis", int64_t{-1}}});
    return emit("Add", {emit("Mul", {x, cosines_}), emit("Mul", {turned, sines_})});
  }

  ValueId swapped(ValueId x) { return emit("Transpose", {x}, {{"perm", Ints{0, 2, 1, 3}}}); }

  // Some models normalise each head, and have weights for that.
  ValueId split_heads(ValueId x, int64_t heads, const std::string& head_norm = "") {
    unify((*this)[x].shape->back(), heads * settings_.head_size);
    x = emit("Reshape", {x, integers({0, 0, heads, settings_.head_size})});
    return swapped(checkpoint_.has(head_norm + ".weight") ? norm(head_norm, x) : x);
  }

  // Appends to the past, and repeats each head for the queries that share it.
  ValueId with_past(ValueId x, int64_t layer, const char* kind) {
    const ValueId past =
        input(concat("past_key_values.", layer, '.', kind), DType::kFloat32,
              {"batch_size", settings_.key_heads, "past_sequence_length", settings_.head_size});
    x = emit("Concat", {past, x}, {{"axis", int64_t{2}}});
    graph_.outputs.push_back(
        {concat("present.", layer, '.', kind), x,
         std::vector<DeclaredDim>{"batch_size", {}, "total_sequence_length", {}}});
    if (settings_.heads == settings_.key_heads) {
      return x;
    }
    x = emit("Expand", {emit("Unsqueeze", {x, integers({2})}),
                        integers({settings_.heads / settings_.key_heads, 1, 1})});
    return emit("Reshape", {x, integers({0, settings_.heads, -1, settings_.head_size})});
  }

  ValueId attend(ValueId query, ValueId key, ValueId value, int64_t layer) {
    key = emit("Transpose", {with_past(key, layer, "key")}, {{"perm", Ints{0, 1, 3, 2}}});
    value = with_past(value, layer, "value");
    const float scale =
        (settings_.scales_scores ? 1 / std::sqrt(static_cast<float>(settings_.head_size)) : 1) /
        static_cast<float>(settings_.scales_scores_by_layer ? layer + 1 : 1);
    const ValueId scores = emit("Mul", {emit("MatMul", {query, key}), scalar(scale)});
    const ValueId weights =
        named(concat("attention.", layer), "Softmax", {emit("Add", {scores, mask_})});
    return emit("Reshape", {swapped(emit("MatMul", {weights, value})),
                            integers({0, 0, settings_.heads * settings_.head_size})});
  }

  ValueId gpt2_block(ValueId x, int64_t layer) {
    const std::string block = concat("transformer.h.", layer, '.');
    const ValueId joined = linear(block + "attn.c_attn", norm(block + "ln_1", x));
    std::vector<ValueId> parts =
        emit({"Split", "", {joined}, {}, {{"axis", int64_t{-1}}, {"num_outputs", int64_t{3}}}}, 3);
    for (ValueId& part : parts) {
      part = split_heads(part, settings_.heads);
    }
    x = emit("Add",
             {x, linear(block + "attn.c_proj", attend(parts[0], parts[1], parts[2], layer))});
    const ValueId inner = activated(linear(block + "mlp.c_fc", norm(block + "ln_2", x)));
    return emit("Add", {x, linear(block + "mlp.c_proj", inner)});
  }

  ValueId llama_block(ValueId x, int64_t layer) {
    const std::string block = concat("model.layers.", layer, '.');
    const std::string attention = block + "self_attn.";
    ValueId normal = norm(block + "input_layernorm", x);
    const ValueId query = rotated(
        split_heads(linear(attention + "q_proj", normal), settings_.heads, attention + "q_norm"));
    const ValueId key = rotated(split_heads(linear(attention + "k_proj", normal),
                                            settings_.key_heads, attention + "k_norm"));
    const ValueId value = split_heads(linear(attention + "v_proj", normal), settings_.key_heads);
    x = emit("Add", {x, linear(attention + "o_proj", attend(query, key, value, layer))});
    normal = norm(block + "post_attention_layernorm", x);
    const ValueId gate = activated(linear(block + "mlp.gate_proj", normal));
    const ValueId inner = emit("Mul", {gate, linear(block + "mlp.up_proj", normal)});
    return emit("Add", {x, linear(block + "mlp.down_proj", inner)});
  }

  const DecoderSettings& settings_;
  const Checkpoint& checkpoint_;
  std::map<std::string, bool> transposed_;
  ValueId mask_ = kNoValue;
  ValueId cosines_ = kNoValue;
  ValueId sines_ = kNoValue;
};

}  // namespace

void write_decoder(const DecoderSettings& settings, std::span<const std::filesystem::path> weights,
                   const std::filesystem::path& output) {
  const StandardFloatMode mode;
  try {
    if (std::min({settings.key_heads, settings.heads, settings.head_size}) < 1 ||
        std::max(settings.heads, settings.head_size) > kMostHeads ||
        settings.heads % settings.key_heads != 0) {
      throw ValueError("its ", settings.heads, " heads of ", settings.head_size, " cannot share ",
                       settings.key_heads, " heads of keys");
    }
    const Checkpoint checkpoint(weights);
    Graph graph;
    DecoderBuilder builder(graph, settings, checkpoint);
    builder.build();
    write_onnx(graph, output, onnx::kLargestFile,
               [&](const std::string& name) { return builder.load(name); });
  } catch (const FileError&) {
    throw;
  } catch (const Error& error) {
    throw ModelError("the checkpoint does not fit its config.json: ", error.what());
  }
}

}  // namespace samebits
