// Writes a language model's ONNX graph from its safetensors weights, with Optimum's names for the
// inputs and outputs and the checkpoint's names for the layers.
#pragma once
#include <filesystem>
#include <span>
#include <string>

namespace samebits {

// What the weights' shapes do not say.
struct DecoderSettings {
  // Learned positions, layer norm and one projection for query, key and value; otherwise Llama's
  // way.
  bool is_gpt2 = false;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_size = 0;
  float epsilon = 0;
  // silu, relu, gelu or gelu_tanh
  std::string activation;
  bool ties_embeddings = false;
  bool scales_scores = true;
  bool scales_scores_by_layer = false;

  double rotary_base = 0;
  // Positions are stretched by this factor: all of them, or, as in Llama 3, only in the waves that
  // turn fewer than `slow_turns` times over `trained_context`, fading out until `fast_turns`.
  double stretch = 1;
  double trained_context = 0;
  double slow_turns = 0;
  double fast_turns = 0;
};

// The weights go to a second file, one at a time. Throws ModelError if they do not fit the
// settings.
void write_decoder(const DecoderSettings& settings, std::span<const std::filesystem::path> weights,
                   const std::filesystem::path& output);

}  // namespace samebits
