#include "samebits/quantize/layer_losses.h"

#include <cmath>
#include <numeric>

#include "samebits/quantize/differences.h"
#include "samebits/quantize/samples.h"
#include "samebits/quantize/stand_ins.h"

namespace samebits {

namespace {

// Each run takes this many layers. It costs one more run of the float model, and their memory.
constexpr size_t kLayersAtOnce = 16;

double loss_between(const Context& context, const Probes& probes, std::span<const Tensor> expected,
                    std::span<const Tensor> actual) {
  Difference difference;
  std::vector<double> divergences;
  for (size_t batch = 0; batch < expected.size(); ++batch) {
    if (expected[batch].dtype() != DType::kFloat32 || expected[batch].count() == 0 ||
        expected[batch].shape() != actual[batch].shape()) {
      continue;
    }
    const Tensor exact = unpadded_rows(expected[batch], probes.batches[batch]);
    const Tensor rounded = unpadded_rows(actual[batch], probes.batches[batch]);
    if (probes.are_logits) {
      std::ranges::copy(kl_divergences(context, exact, rounded), std::back_inserter(divergences));
    } else {
      difference.add(exact, rounded);
    }
  }
  const double loss = probes.are_logits
                          ? std::accumulate(divergences.begin(), divergences.end(), 0.0) /
                                static_cast<double>(divergences.size())
                          : difference.noise / difference.signal / 2;
  return std::isfinite(loss) ? std::max(loss, 0.0) : 0;
}

}  // namespace

std::vector<double> measure_losses(const Context& context, const Graph& graph,
                                   std::span<const LayerJob> jobs, const Probes& probes,
                                   const OnProgress& progress) {
  Graph judged = graph;
  std::erase_if(judged.outputs, [&](const Port& port) {
    return std::ranges::count(probes.outputs, port.name) == 0;
  });
  // The first job of each result.
  std::vector<size_t> owners;
  for (size_t index = 0; index < jobs.size(); ++index) {
    const auto first = std::ranges::find(jobs, jobs[index].result, &LayerJob::result);
    if (jobs[index].result && jobs[index].layer.op != "conv" && &*first == &jobs[index]) {
      owners.push_back(index);
    }
  }
  std::vector<double> losses(jobs.size());
  const size_t batches = probes.batches.size();
  const size_t runs = batches == 0 ? 0 : (owners.size() + kLayersAtOnce - 1) / kLayersAtOnce;
  // An early layer takes longer than a late one, so each run takes layers from all depths.
  for (size_t number = 0; number < runs; ++number) {
    if (progress) {
      progress(static_cast<int64_t>(number), static_cast<int64_t>(runs));
    }
    std::vector<size_t> own;
    std::map<const QuantizedLayer*, size_t> copies;
    for (size_t at = number; at < owners.size(); at += runs) {
      own.push_back(owners[at]);
      copies[jobs[owners[at]].result.get()] = own.size();
    }
    LayerwiseRun run(context, judged, probes.batches, 1 + own.size());
    const StandIns stand_ins(context, graph, jobs, run);
    const auto add_losses = [&](size_t, std::span<const Tensor> tensors) {
      for (size_t copy = 1; copy <= own.size(); ++copy) {
        losses[own[copy - 1]] += loss_between(context, probes, tensors.first(batches),
                                              tensors.subspan(copy * batches, batches));
      }
    };
    run.run(add_losses, [&](const Node& node) {
      stand_ins.supply(node, [&](const LayerJob& job) {
        const auto found = copies.find(job.result.get());
        return found != copies.end() ? std::optional(found->second) : std::nullopt;
      });
    });
  }
  return losses;
}

}  // namespace samebits
