// From a float Graph to a quantized one.
#pragma once
#include "samebits/quantize/bit_budget.h"
#include "samebits/quantize/layer_losses.h"
#include "samebits/quantize/samples.h"

namespace samebits {

struct QuantizedGraph {
  Graph graph;
  // For each layer, the names of the cures that it got.
  std::vector<std::vector<std::string>> cures = {};
  // For each layer, the size of its weight with its scales.
  std::vector<int64_t> weight_bytes = {};
};

enum class Attention : uint8_t { kFloat32, kInt16 };

// Call choose(); then observe() for each batch, if needs_ranges(); then quantize(). The three may
// be repeated with other rules.
class Quantizer {
 public:
  // Throws ModelError, which calls the model `name`, if it is quantized already or has nothing to
  // quantize.
  Quantizer(const Context& context, Graph graph, std::string_view name,
            Attention attention = Attention::kFloat32);

  const std::vector<Layer>& layers() const { return layers_; }
  int64_t weight_count() const { return count_weights(layers_); }
  // Takes a rule for each layer, and throws as fit_rule() does.
  void choose(const Context& context, std::vector<Rule> rules);

  // Throws ValueError unless the model is a language model with a cache.
  void use_int8_cache();

  bool needs_ranges() const { return ranges_ != nullptr; }
  void observe(const Feeds& feeds);

  // The cures learn from `samples`, which may be empty.
  QuantizedGraph quantize(const Context& context, std::span<const Feeds> samples = {},
                          const Cures& cures = {}, const WalkOptions& options = {});

  // In place of quantize(), for a file that is no graph: each layer's result, or null if it stays
  // in float. The graph has no static layer and no bodies.
  std::vector<std::shared_ptr<const QuantizedLayer>> quantize_weights(
      const Context& context, std::span<const Feeds> samples, const Cures& cures,
      const WalkOptions& options);

  BitBudget bit_budget(std::vector<Rule> rules, const std::vector<bool>& is_fixed) const {
    return {floats_, layers_, std::move(rules), is_fixed};
  }
  // In place of quantize(): each layer's loss under its rule, as measure_losses() gives it. Static
  // layers stay in float. Progress goes through the layers twice.
  std::vector<double> layer_losses(const Context& context, std::span<const Feeds> samples,
                                   const Cures& cures, const Probes& probes,
                                   const OnProgress& progress);

 private:
  // Quantizes the outermost graph's layers, without the static ones.
  Rewrite walk(const Context& context, std::span<const Feeds> samples, const Cures& cures,
               const WalkOptions& options);

  Graph floats_;
  std::vector<Layer> layers_;
  std::vector<Rule> rules_;
  bool has_int8_cache_ = false;
  StaticPlan plan_;
  std::unique_ptr<RangeCollector> ranges_;
};

}  // namespace samebits
