#include "samebits/quantize/quantizer.h"

#include <algorithm>
#include <utility>

#include "samebits/base/float_mode.h"
#include "samebits/nodes/kinds.h"
#include "samebits/passes/passes.h"
#include "samebits/quantize/cache.h"
#include "samebits/quantize/layer_walk.h"

namespace samebits {

namespace {

bool is_quantized(const Graph& graph) {
  return std::any_of(graph.nodes.begin(), graph.nodes.end(), is_quantized_operator) ||
         std::any_of(graph.values.begin(), graph.values.end(), [](const Value& value) {
           return value.weight && !value.weight->format().is_plain();
         });
}

}  // namespace

Quantizer::Quantizer(const Context& context, Graph graph, std::string_view name,
                     Attention attention)
    : floats_(std::move(graph)) {
  const StandardFloatMode mode;
  for_each_graph(floats_, [&](const Graph& own, size_t) {
    if (is_quantized(own)) {
      throw ModelError("'", name,
                       "' is already quantized; run it as it is, or quantize the float model");
    }
  });
  simplify(context, floats_);
  if (attention == Attention::kInt16) {
    make_attention_integer(context, floats_);
  }
  layers_ = find_layers(context, floats_);
  std::string reasons;
  for (const Layer& layer : layers_) {
    if (layer.refusal.empty()) {
      return;
    }
    reasons += concat("; '", layer.name, "' stays in float because ", layer.refusal);
  }
  throw ModelError("'", name, "' has no linear layer, convolution or embedding table to quantize",
                   reasons);
}

void Quantizer::choose(const Context& context, std::vector<Rule> rules) {
  if (rules.size() != layers_.size()) {
    throw ValueError("there are ", rules.size(), " rules for ", layers_.size(), " layers");
  }
  std::map<size_t, ObserverSettings> static_nodes;
  for (size_t index = 0; index < layers_.size(); ++index) {
    const Rule& rule = rules[index] = fit_rule(layers_[index], rules[index]);
    if (rule.act_static_scale) {
      static_nodes.insert({layers_[index].node, {rule.act_format, {}, rule.act_method}});
    }
  }
  rules_ = std::move(rules);
  plan_ = plan_static(floats_, static_nodes);
  ranges_ = plan_.observed.empty()
                ? nullptr
                : std::make_unique<RangeCollector>(context, floats_, plan_.observed);
}

void Quantizer::observe(const Feeds& feeds) {
  if (ranges_) {
    ranges_->observe(feeds);
  }
}

QuantizedGraph Quantizer::quantize(const Context& context, std::span<const Feeds> samples,
                                   const Cures& cures, const WalkOptions& options) {
  const StandardFloatMode mode;
  const std::vector<Rule> rules = std::exchange(rules_, {});
  if (std::none_of(rules.begin(), rules.end(),
                   [](const Rule& rule) { return rule.weight_format != nullptr; })) {
    throw ValueError("every layer is left in float, so there is nothing to quantize");
  }
  Rewrite outermost{.plan = std::exchange(plan_, {})};
  for (const auto& [value, settings] : outermost.plan.observed) {
    outermost.grids[value] = ranges_->grid_of(value);
  }
  ranges_.reset();
  QuantizedGraph quantized{floats_};
  for_each_graph(quantized.graph, [&](Graph& own, size_t number) {
    // Only the outermost graph has static layers and samples.
    Rewrite rewrite = std::exchange(outermost, {});
    for (size_t index = 0; index < layers_.size(); ++index) {
      if (layers_[index].graph == number) {
        rewrite.jobs.push_back({layers_[index], rules[index]});
      }
    }
    quantize_each_layer(context, own, std::exchange(samples, {}), cures, rewrite,
                        number == 0 ? options : WalkOptions());
    for (const LayerJob& job : rewrite.jobs) {
      quantized.weight_bytes.push_back(job.result
                                           ? job.result->weight->stored_bytes()
                                           : job.layer.shape.count() * job.layer.float_bytes);
      // A table may share its tied head's result, but the cures are the head's.
      std::vector<std::string>& own_cures =
          quantized.cures.emplace_back(job.result ? job.result->cures : std::vector<std::string>());
      std::erase_if(own_cures, [&](const std::string& cure) {
        return job.layer.op == "embedding" && cure != "rotate";
      });
    }
    rewrite_graph(context, std::move(rewrite), own);
  });
  if (has_int8_cache_) {
    round_cache(quantized.graph);
  }
  return quantized;
}

void Quantizer::use_int8_cache() {
  if (!can_round_cache(floats_)) {
    throw ValueError(
        "cache is int8, which needs a language model that appends to float32 past_key_values "
        "inputs with Concat; leave it at float32");
  }
  has_int8_cache_ = true;
}

Rewrite Quantizer::walk(const Context& context, std::span<const Feeds> samples, const Cures& cures,
                        const WalkOptions& options) {
  std::ranges::replace_if(rules_, &Rule::act_static_scale, Rule());
  Rewrite rewrite;
  for (size_t index = 0; index < rules_.size() && layers_[index].graph == 0; ++index) {
    rewrite.jobs.push_back({layers_[index], rules_[index]});
  }
  quantize_each_layer(context, floats_, samples, cures, rewrite, options);
  return rewrite;
}

std::vector<std::shared_ptr<const QuantizedLayer>> Quantizer::quantize_weights(
    const Context& context, std::span<const Feeds> samples, const Cures& cures,
    const WalkOptions& options) {
  const StandardFloatMode mode;
  std::vector<std::shared_ptr<const QuantizedLayer>> results;
  for (const Rewrite done = walk(context, samples, cures, options);
       const LayerJob& job : done.jobs) {
    results.push_back(job.result);
  }
  return results;
}

std::vector<double> Quantizer::layer_losses(const Context& context, std::span<const Feeds> samples,
                                            const Cures& cures, const Probes& probes,
                                            const OnProgress& progress) {
  const StandardFloatMode mode;
  const int64_t layers = std::ranges::count(layers_, size_t{0}, &Layer::graph);
  const auto half = [&](int64_t number) {
    return [&, number](int64_t done, int64_t total) {
      progress(number * layers + done * layers / std::max<int64_t>(total, 1), 2 * layers);
    };
  };
  const Rewrite rewrite =
      walk(context, samples, cures, {.progress = half(0), .isolates_layers = true});
  std::vector<double> losses = measure_losses(context, floats_, rewrite.jobs, probes, half(1));
  losses.resize(layers_.size());
  return losses;
}

}  // namespace samebits
