#include "samebits/runtime/layerwise.h"

#include <utility>

#include "samebits/base/float_mode.h"
#include "samebits/files/file.h"
#include "samebits/passes/passes.h"
#include "samebits/runtime/bodies.h"

namespace samebits {

LayerwiseRun::LayerwiseRun(const Context& context, Graph graph, std::span<const Feeds> batches,
                           size_t copies)
    : context_(context),
      graph_(std::move(graph)),
      batches_(batches.size()),
      count_(batches_ * copies) {
  const StandardFloatMode mode;
  optimize(context, graph_);
  uses_ = graph_.count_uses();
  values_.resize(graph_.values.size());
  for (size_t batch = 0; batch < batches_; ++batch) {
    const std::vector<Tensor> inputs = check_feeds(graph_, batches[batch]);
    for (size_t port = 0; port < inputs.size(); ++port) {
      for (size_t index = batch; index < count_; index += batches_) {
        supply(graph_.inputs[port].value, index, inputs[port]);
      }
    }
  }
}

const std::vector<Tensor>* LayerwiseRun::find(ValueId value) const {
  const auto found = live_.find(value);
  return found != live_.end() ? &found->second : nullptr;
}

const Tensor& LayerwiseRun::tensor(ValueId value, size_t index) const {
  const std::vector<Tensor>* tensors = find(value);
  return tensors != nullptr ? (*tensors)[index] : graph_.values[value].constant;
}

void LayerwiseRun::supply(ValueId output, size_t index, Tensor tensor) {
  live_.try_emplace(output, count_).first->second[index] = std::move(tensor);
}

void LayerwiseRun::run(FunctionRef<void(size_t, std::span<const Tensor>)> visit,
                       FunctionRef<void(const Node&)> step) {
  const StandardFloatMode mode;
  // The indices of the model's outputs, by their values.
  std::multimap<ValueId, size_t> ports;
  for (size_t index = 0; index < graph_.outputs.size(); ++index) {
    ports.emplace(graph_.outputs[index].value, index);
  }
  for (const auto& [value, index] : ports) {
    if (const Tensor& constant = graph_.values[value].constant; constant || live_.contains(value)) {
      visit(index, constant ? std::vector(count_, constant) : live_[value]);
    }
  }
  for (const Node& node : graph_.nodes) {
    step(node);
    run_node(node);
    for (const ValueId input : node.inputs) {
      release(input);
    }
    for (const ValueId output : node.outputs) {
      for (auto [port, end] = ports.equal_range(output); port != end; ++port) {
        visit(port->second, live_[output]);
        --uses_[output];
      }
      if (uses_[output] == 0) {
        live_.erase(output);
      }
    }
  }
}

bool LayerwiseRun::is_as_first_copy(const Node& node, size_t index) const {
  return index >= batches_ && std::ranges::all_of(node.inputs, [&](ValueId input) {
           const std::vector<Tensor>* tensors = find(input);
           return tensors == nullptr ||
                  (*tensors)[index].data() == (*tensors)[index % batches_].data();
         });
}

void LayerwiseRun::run_node(const Node& node) {
  // Preparing may take a node's bodies apart.
  Node own = node;
  const Prepared prepared = prepare(context_, graph_, own);
  std::vector<NearMiss> ignored;
  const Bodies bodies(context_, own, ignored);
  for (size_t index = 0; index < count_; ++index) {
    const auto is_missing = [&](ValueId output) {
      return !live_.try_emplace(output, count_).first->second[index];
    };
    const bool is_shared = is_as_first_copy(node, index);
    if (!is_shared && std::ranges::any_of(node.outputs, is_missing)) {
      for (const ValueId input : node.inputs) {
        if (input != kNoValue) {
          values_[input] = tensor(input, index);
        }
      }
      own.bodies.empty() ? run_unplaced(context_, graph_, own, prepared.state.get(), values_)
                         : bodies.run(own, {}, values_);
    }
    for (const ValueId output : node.outputs) {
      Tensor computed = std::exchange(values_[output], {});
      if (is_missing(output)) {
        live_[output][index] = is_shared ? live_[output][index % batches_] : std::move(computed);
      }
    }
  }
}

// After a value's last use, frees its tensors and takes its mapped pages out of memory.
void LayerwiseRun::release(ValueId value) {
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

void run_layerwise(const Context& context, Graph graph, std::span<const Feeds> batches,
                   FunctionRef<void(size_t, std::span<const Tensor>)> visit) {
  LayerwiseRun(context, std::move(graph), batches).run(visit, [](const Node&) {});
}

}  // namespace samebits
