#include "samebits/quantize/layer_walk.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/calib/greedy_search.h"
#include "samebits/nodes/convolution.h"
#include "samebits/nodes/experts.h"
#include "samebits/ops/strided.h"
#include "samebits/quantize/samples.h"
#include "samebits/quantize/stand_ins.h"

namespace samebits {

namespace {

// A cure reads at most this many elements of a layer's input, in rows that are evenly spread.
constexpr int64_t kMostElements = int64_t{1} << 24;
constexpr int64_t kMostElementsForGptq = int64_t{3} << 25;
// A bias takes at most half of int32's range, which leaves room for the sums and for correction.
constexpr float kLargestBiasCode = 0x1p30F;
constexpr float kSmallestUnit = 0x1p-100F;

// Takes values whose batches have equally many rows. Gives the same rows of each as [samples,
// channels], without padded tokens and without those that are not finite in all.
std::vector<Tensor> gather_rows(const Context& context, bool is_image, int64_t most_elements,
                                const std::vector<std::span<const Tensor>>& values,
                                std::span<const Feeds> samples) {
  const auto elements_in = [](std::span<const Tensor> batches) {
    return std::transform_reduce(batches.begin(), batches.end(), int64_t{0}, std::plus<>(),
                                 [](const Tensor& batch) { return batch.count(); });
  };
  // An odd step does not keep to one column of an image.
  const int64_t step = ceil_div(elements_in(values[0]), most_elements) | 1;
  std::vector<std::shared_ptr<std::vector<float>>> kept;
  for (const std::span<const Tensor> batches : values) {
    kept.emplace_back(std::make_shared<std::vector<float>>())
        ->reserve(elements_in(batches) / step + batches[0].count());
  }
  std::vector<Tensor> rows(values.size());
  int64_t seen = 0;
  for (size_t index = 0; index < samples.size(); ++index) {
    std::ranges::transform(values, rows.begin(), [&](std::span<const Tensor> batches) {
      const Tensor& batch = batches[index];
      return is_image ? unpadded_rows(
                            transpose(context.pool, batch, channels_last_order(batch.rank())), {})
                      : unpadded_rows(batch, samples[index]);
    });
    for (int64_t row = 0; rows[0].count() > 0 && row < rows[0].shape()[0]; ++row) {
      const auto row_of = [&](const Tensor& all) {
        return std::span(all.data<float>() + row * all.shape()[1], all.shape()[1]);
      };
      const auto is_usable = [&](const Tensor& all) {
        return all.shape()[0] == rows[0].shape()[0] &&
               !std::isnan(extremes(context.kernels, row_of(all)).low);
      };
      if (seen++ % step == 0 && std::ranges::all_of(rows, is_usable)) {
        for (size_t value = 0; value < rows.size(); ++value) {
          const std::span own = row_of(rows[value]);
          kept[value]->insert(kept[value]->end(), own.begin(), own.end());
        }
      }
    }
  }
  for (size_t value = 0; value < rows.size(); ++value) {
    const int64_t size = std::max<int64_t>(rows[value].shape()[1], 1);
    rows[value] = {
        DType::kFloat32, {std::ssize(*kept[value]) / size, size}, kept[value]->data(), kept[value]};
  }
  return rows;
}

// a - b, in a's memory.
Tensor difference(const Context& context, Tensor a, const Tensor& b) {
  context.kernels.binary(Binary::kSub, a.data<float>(), 1, b.data<float>(), 1, a.count(),
                         a.data<float>());
  return a;
}

std::vector<float> least_scales(const Graph& graph, const Layer& layer, float input_scale) {
  const ValueId bias_id = graph.nodes[layer.node].input(2);
  const Tensor bias = bias_id == kNoValue ? Tensor() : graph.values[bias_id].constant;
  std::vector<float> scales(layer.rows(graph).count(), kSmallestUnit / input_scale);
  for (int64_t i = 0; i < bias.count(); ++i) {
    // The groups of a transposed convolution share their scales, so there may be more biases.
    float& scale = scales[i % std::ssize(scales)];
    scale = std::max(scale, std::abs(bias.data<float>()[i]) / kLargestBiasCode / input_scale);
  }
  return scales;
}

// The float model is run only as far as the layers' inputs, so no node has checked these samples.
void check_samples(const Node& node, const Layer& layer, const Tensor& inputs) {
  const int64_t wanted =
      node.op == "Conv" ? layer.shape[1] * node.attributes.integer("group", 1) : layer.shape[0];
  if (inputs.count() > 0 && inputs.shape()[1] != wanted) {
    throw ValueError("the data does not fit the model: it gives the layer '", layer.name, "' ",
                     inputs.shape()[1], " channels, and that takes ", wanted);
  }
}

// Layers with equal keys share one quantized weight.
std::string sharing_key(const Graph& graph, const Rewrite& rewrite, const LayerJob& job) {
  const Layer& owner = job.layer.table ? rewrite.jobs[*job.layer.table].layer : job.layer;
  const bool is_own = (job.layer.op == "conv" || job.layer.table) && job.rule.act_static_scale;
  return concat(is_own ? job.layer.name : "", ' ', graph.nodes[owner.node].op, ' ',
                owner.weight(graph), ' ', weight_recipe(job.rule));
}

class LayerWalk {
 public:
  LayerWalk(const Context& context, const Graph& graph, const Cures& cures, Rewrite& rewrite,
            const WalkOptions& options)
      : context_(context), graph_(graph), cures_(cures), rewrite_(rewrite), options_(options) {
    std::map<ValueId, int> readers;
    for (LayerJob& job : rewrite.jobs) {
      if (job.rule.weight_format != nullptr) {
        jobs_.push_back(&job);
        ++readers[job.layer.weight(graph)];
      }
      if (job.rule.act_static_scale && job.layer.op == "conv") {
        job.least_scales =
            least_scales(graph, job.layer, rewrite.grid_of(job.layer.input(graph)).scale);
      }
    }
    // A weight that several layers use is stored only once, so no one layer's input can cure it.
    for (LayerJob* job : jobs_) {
      if (job->layer.op != "embedding" && readers[job->layer.weight(graph)] == 1) {
        siblings_[job->layer.input(graph)].push_back(job);
      }
    }
  }

  void run(std::span<const Feeds> samples) {
    report_progress();
    if (!samples.empty() && !siblings_.empty() &&
        (cures_.smoothing || cures_.bias_correction || cures_.feedback_for_int4 ||
         cures_.feedback_for_int8)) {
      cure(samples);
    }
    // Layers that read one tensor share a rotation, with samples or without.
    for (auto [input, group] : siblings_) {
      std::erase_if(group, [](const LayerJob* job) {
        return job->result || !job->rule.rotate.value_or(false);
      });
      if (!group.empty()) {
        quantize(group, [] { return LayerSamples(); });
      }
    }
    for (LayerJob* job : jobs_) {
      finish_without_samples(job);
    }
  }

 private:
  void cure(std::span<const Feeds> samples) {
    const bool runs_both = !options_.isolates_layers && takes_any_gptq(jobs_);
    // A table that shares its result with a head has to wait for that head.
    for (LayerJob* job : jobs_) {
      const auto is_tied = [&](const LayerJob* other) {
        return other->layer.table && &rewrite_.jobs[*other->layer.table] == job;
      };
      if (runs_both && job->layer.op == "embedding" && std::ranges::none_of(jobs_, is_tied)) {
        finish_without_samples(job);
      }
    }
    LayerwiseRun run(context_, with_outputs(graph_, siblings_), samples, runs_both ? 2 : 1);
    const StandIns stand_ins(context_, graph_, rewrite_.jobs, run);
    const auto cure_readers = [&](size_t output, std::span<const Tensor> tensors) {
      const auto& readers = std::next(siblings_.begin(), static_cast<int64_t>(output))->second;
      for (const bool is_rotated : {false, true}) {
        std::vector<LayerJob*> group;
        std::ranges::copy_if(readers, std::back_inserter(group), [&](const LayerJob* job) {
          return job->rule.rotate.value_or(false) == is_rotated;
        });
        const auto images = std::ranges::count_if(
            group, [](const LayerJob* job) { return job->layer.op == "conv"; });
        if (group.empty() || (images > 0 && images < std::ssize(group))) {
          continue;
        }
        const std::vector<Tensor>* residuals =
            group.size() == 1 ? run.find(stand_ins.residual_of(*group[0])) : nullptr;
        quantize(group, [&] { return samples_for(group, tensors, residuals, samples); });
      }
    };
    run.run(cure_readers, [&](const Node& node) {
      // An expert must get the same tokens in both models, for their rows to correspond.
      const ValueId choices = runs_both ? choices_of(node) : kNoValue;
      for (size_t batch = 0; run.find(choices) != nullptr && batch < samples.size(); ++batch) {
        run.supply(choices, samples.size() + batch, run.tensor(choices, batch));
      }
      stand_ins.supply(node, [&](const LayerJob&) {
        return runs_both ? std::optional<size_t>(1) : std::nullopt;
      });
    });
  }

  bool takes_any_gptq(std::span<LayerJob* const> group) const {
    return std::ranges::any_of(group,
                               [&](const LayerJob* job) { return takes_gptq(*job, cures_); });
  }

  // The tensors are the float model's batches, followed by the quantized model's if that is run.
  LayerSamples samples_for(std::span<LayerJob* const> group, std::span<const Tensor> inputs,
                           const std::vector<Tensor>* residuals,
                           std::span<const Feeds> samples) const {
    const size_t count = samples.size();
    const bool has_gptq = takes_any_gptq(group);
    std::vector values{inputs.last(count)};
    if (has_gptq && inputs.size() > count) {
      values.push_back(inputs.first(count));
      if (residuals != nullptr) {
        values.insert(values.end(),
                      {std::span(*residuals).last(count), std::span(*residuals).first(count)});
      }
    }
    const std::vector<Tensor> rows =
        gather_rows(context_, group[0]->layer.op == "conv",
                    has_gptq ? kMostElementsForGptq : kMostElements, values, samples);
    return {rows[0], rows.size() > 1 ? difference(context_, rows[1], rows[0]) : Tensor(),
            rows.size() > 2 ? difference(context_, rows[3], rows[2]) : Tensor()};
  }

  void finish_without_samples(LayerJob* job) {
    const auto found = shared_.find(sharing_key(graph_, rewrite_, *job));
    if (found == shared_.end()) {
      quantize({job}, [] { return LayerSamples(); });
    } else if (!job->result) {
      job->result = found->second;
      report_progress();
    }
  }

  void quantize(const std::vector<LayerJob*>& group, FunctionRef<LayerSamples()> gather) {
    for (LayerJob* job : group) {
      job->result = options_.journal.read(*job);
    }
    if (std::ranges::any_of(group, [](const LayerJob* job) { return !job->result; })) {
      LayerSamples samples = gather();
      for (const LayerJob* job : group) {
        check_samples(graph_.nodes[job->layer.node], job->layer, samples.inputs);
      }
      try {
        quantize_layers(context_, graph_, group, std::move(samples), cures_);
      } catch (const ValueError& error) {
        throw ValueError("cannot quantize the layer '", group[0]->layer.name, "': ", error.what());
      }
      for (const LayerJob* job : group) {
        options_.journal.write(*job);
      }
    }
    for (const LayerJob* job : group) {
      shared_.emplace(sharing_key(graph_, rewrite_, *job), job->result);
    }
    report_progress();
  }

  void report_progress() const {
    if (options_.progress) {
      options_.progress(
          std::ranges::count_if(jobs_, [](const LayerJob* job) { return job->result != nullptr; }),
          std::ssize(jobs_));
    }
  }

  const Context& context_;
  const Graph& graph_;
  const Cures& cures_;
  Rewrite& rewrite_;
  const WalkOptions& options_;
  std::vector<LayerJob*> jobs_;
  // The layers to cure, by their input.
  std::map<ValueId, std::vector<LayerJob*>> siblings_;
  // By sharing_key().
  std::map<std::string, std::shared_ptr<const QuantizedLayer>> shared_;
};

}  // namespace

void quantize_each_layer(const Context& context, const Graph& graph, std::span<const Feeds> samples,
                         const Cures& cures, Rewrite& rewrite, const WalkOptions& options) {
  LayerWalk(context, graph, cures, rewrite, options).run(samples);
}

}  // namespace samebits
