#include "samebits/runtime/layerwise.h"

#include <map>
#include <utility>

#include "samebits/base/float_mode.h"
#include "samebits/files/file.h"
#include "samebits/passes/passes.h"
#include "samebits/runtime/bodies.h"

namespace samebits {

namespace {

class Walk {
 public:
  using Visit = FunctionRef<void(size_t, std::span<const Tensor>)>;

  Walk(const Context& context, Graph& graph, size_t batches, Visit visit)
      : context_(context),
        graph_(graph),
        batches_(batches),
        visit_(visit),
        uses_(graph.count_uses()) {
    for (size_t index = 0; index < graph.outputs.size(); ++index) {
      ports_.emplace(graph.outputs[index].value, index);
    }
  }

  void run(std::span<const Feeds> batches) {
    for (const Feeds& feeds : batches) {
      const std::vector<Tensor> inputs = check_feeds(graph_, feeds);
      for (size_t index = 0; index < inputs.size(); ++index) {
        live_[graph_.inputs[index].value].push_back(inputs[index]);
      }
    }
    for (const auto& [value, index] : ports_) {
      if (const Tensor& constant = graph_.values[value].constant;
          constant || live_.contains(value)) {
        visit_(index, constant ? std::vector(batches_, constant) : live_[value]);
      }
    }
    for (const Node& node : graph_.nodes) {
      run_node(node);
      for (const ValueId input : node.inputs) {
        release(input);
      }
      for (const ValueId output : node.outputs) {
        for (auto [port, end] = ports_.equal_range(output); port != end; ++port) {
          visit_(port->second, live_[output]);
          --uses_[output];
        }
        if (uses_[output] == 0) {
          live_.erase(output);
        }
      }
    }
  }

 private:
  void run_node(Node node) {
    const Prepared prepared = prepare(context_, graph_, node);
    std::vector<NearMiss> ignored;
    const Bodies bodies(context_, node, ignored);
    for (size_t batch = 0; batch < batches_; ++batch) {
      for (const ValueId input : node.inputs) {
        if (input != kNoValue) {
          values_[input] =
              live_.contains(input) ? live_[input][batch] : graph_.values[input].constant;
        }
      }
      node.bodies.empty() ? run_unplaced(context_, graph_, node, prepared.state.get(), values_)
                          : bodies.run(node, {}, values_);
      for (const ValueId output : node.outputs) {
        live_[output].push_back(std::exchange(values_[output], {}));
      }
    }
  }

  // After a value's last use, frees its tensors and takes its mapped pages out of memory.
  void release(ValueId value) {
    if (value != kNoValue && --uses_[value] == 0) {
      live_.erase(value);
      values_[value] = {};
      release_pages(std::exchange(graph_.values[value].constant, {}));
      if (const auto weight = std::exchange(graph_.values[value].weight, nullptr)) {
        release_pages(weight->storage());
        release_pages(weight->scale());
      }
    }
  }

  const Context& context_;
  Graph& graph_;
  size_t batches_;
  Visit visit_;
  std::vector<int> uses_;
  // The indices of the model's outputs, by their values.
  std::multimap<ValueId, size_t> ports_;
  // Each computed value that is still needed, with a tensor for each batch.
  std::map<ValueId, std::vector<Tensor>> live_;
  // The tensors of the batch that is being run.
  std::vector<Tensor> values_ = std::vector<Tensor>(graph_.values.size());
};

}  // namespace

void run_layerwise(const Context& context, Graph graph, std::span<const Feeds> batches,
                   FunctionRef<void(size_t, std::span<const Tensor>)> visit) {
  const StandardFloatMode mode;
  optimize(context, graph);
  Walk(context, graph, batches.size(), visit).run(batches);
}

}  // namespace samebits
