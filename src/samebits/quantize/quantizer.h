// From a float Graph to a quantized one.
#pragma once
#include "samebits/quantize/rewrite.h"
#include "samebits/quantize/samples.h"

namespace samebits {

struct QuantizedGraph {
  Graph graph;
  // For each layer, the names of the cures that it got.
  std::vector<std::vector<std::string>> cures = {};
};

// Call choose(); then observe() for each batch, if needs_ranges(); then quantize(). The three may
// be repeated with other rules.
class Quantizer {
 public:
  // Throws ModelError, which calls the model `name`, if it is quantized already or has nothing to
  // quantize.
  Quantizer(const Context& context, Graph graph, std::string_view name);

  const std::vector<Layer>& layers() const { return layers_; }
  // Takes a rule for each layer, and throws as fit_rule() does.
  void choose(const Context& context, std::vector<Rule> rules);

  bool needs_ranges() const { return ranges_ != nullptr; }
  void observe(const Feeds& feeds);

  // The cures learn from `samples`, which may be empty.
  QuantizedGraph quantize(const Context& context, std::span<const Feeds> samples = {},
                          const Cures& cures = {});

 private:
  Graph floats_;
  std::vector<Layer> layers_;
  std::vector<Rule> rules_;
  StaticPlan plan_;
  std::unique_ptr<RangeCollector> ranges_;
};

}  // namespace samebits
