#include "samebits/runtime/session.h"

#include <chrono>
#include <numeric>
#include <utility>

#include "samebits/base/float_mode.h"
#include "samebits/base/fork.h"
#include "samebits/base/interrupt.h"
#include "samebits/files/file.h"
#include "samebits/nodes/weights.h"
#include "samebits/passes/passes.h"
#include "samebits/runtime/bodies.h"

namespace samebits {

namespace {

constexpr size_t kMostCachedPlans = 64;

// The value keeps its shape and its format. Pages of a mapped file leave the process's memory even
// if another graph still holds them.
void drop_data(Value& value) {
  release_pages(value.weight ? value.weight->storage() : value.constant);
  value.constant = {};
  if (value.weight) {
    value.weight = without_data(*value.weight);
  }
}

}  // namespace

Session::Session(Graph graph, int64_t threads, const Kernels& kernels)
    : pool_(threads),
      context_{kernels, pool_},
      graph_(std::move(graph)),
      near_misses_(optimize(context_, graph_)) {
  prepare_weights();
}

Session::Session(Graph graph, const Context& context)
    : pool_(1),
      context_(context),
      graph_(std::move(graph)),
      near_misses_(optimize(context_, graph_)) {
  prepare_weights();
}

void Session::prepare_weights() {
  const SlabScope slabs(&small_pages_);
  WeightCache weights(context_, graph_);
  std::vector<int> uses = graph_.count_uses();
  // A lookup comes last, since it reads its table in a product's layout if the two are tied.
  std::vector<size_t> order(graph_.nodes.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_partition(order.begin(), order.end(),
                        [&](size_t index) { return !operator_of(graph_.nodes[index]).selects; });
  prepared_.resize(order.size());
  for (const size_t index : order) {
    Node& node = graph_.nodes[index];
    Prepared prepared = prepare(context_, graph_, node, &weights);
    prepared_[index] = node.bodies.empty() ? std::move(prepared.state)
                                           : std::make_shared<Bodies>(context_, node, near_misses_);
    for (const size_t slot : prepared.consumed) {
      if (const ValueId input = node.inputs[slot]; input != kNoValue && --uses[input] == 0) {
        drop_data(graph_.values[input]);
      }
    }
    for (auto& [name, attribute] : node.attributes) {
      if (auto* tensor = std::get_if<Tensor>(&attribute)) {
        *tensor = tensor->clone();
      }
    }
  }
  // A mapped file that someone overwrites would change the weights, or crash the process.
  for (Value& value : graph_.values) {
    Tensor own = value.constant ? value.constant.clone() : Tensor();
    drop_data(value);
    value.constant = std::move(own);
  }
}

std::vector<ValueId> Session::find_outputs(const std::vector<std::string>& names) const {
  std::vector<ValueId> values;
  for (size_t index = 0; names.empty() && index < graph_.outputs.size(); ++index) {
    values.push_back(graph_.outputs[index].value);
  }
  for (const std::string& name : names) {
    const auto port = std::ranges::find(graph_.outputs, name, &Port::name);
    if (port == graph_.outputs.end()) {
      throw ValueError("the model has no output '", name, "'; its outputs are ",
                       port_names(graph_.outputs));
    }
    values.push_back(port->value);
  }
  return values;
}

std::shared_ptr<const Session::CachedPlan> Session::plan_for(const std::vector<Tensor>& inputs) {
  std::vector<Shape> shapes;
  for (const Tensor& input : inputs) {
    shapes.push_back(input.shape());
  }
  {
    const std::lock_guard lock(fork_safe_mutex());
    const auto cached = std::find_if(plans_.begin(), plans_.end(),
                                     [&](const auto& entry) { return entry->shapes == shapes; });
    if (cached != plans_.end()) {
      plans_.splice(plans_.begin(), plans_, cached);
      return *cached;
    }
  }
  const auto plan = std::make_shared<CachedPlan>();
  plan->shapes = shapes;
  try {
    plan->plan = make_plan(context_, graph_, shapes);
    if (const std::optional<size_t> mask = find_padding_mask(graph_);
        mask && shapes[*mask].count() > 0) {
      plan->padding.emplace(graph_, plan->plan, shapes, *mask);
    }
  } catch (const ValueError& error) {
    throw ValueError("inputs of shape ", join(shapes), " do not fit the model: ", error.what());
  }
  const std::lock_guard lock(fork_safe_mutex());
  plans_.push_front(plan);
  if (plans_.size() > kMostCachedPlans) {
    plans_.pop_back();
  }
  return plan;
}

std::unique_ptr<Session::Workspace> Session::take_workspace() {
  const std::lock_guard lock(fork_safe_mutex());
  if (!idle_workspaces_.empty()) {
    std::unique_ptr<Workspace> workspace = std::move(idle_workspaces_.back());
    idle_workspaces_.pop_back();
    return workspace;
  }
  auto workspace = std::make_unique<Workspace>();
  for (const Value& value : graph_.values) {
    workspace->values.push_back(value.constant);
  }
  return workspace;
}

void Session::run_planned(const Step& step, std::byte* arena, Workspace& workspace,
                          const RunOptions& options) const {
  const Node& node = graph_.nodes[step.node];
  std::vector<Tensor>& values = workspace.values;
  if (step.op->is_view()) {
    if (!workspace.placed || values[node.outputs[0]].data() != values[node.inputs[0]].data()) {
      values[node.outputs[0]] = values[node.inputs[0]].reshaped(step.outputs[0].shape);
    }
    return;
  }
  workspace.inputs.clear();
  workspace.outputs.clear();
  for (const ValueId input : node.inputs) {
    workspace.inputs.push_back(input == kNoValue ? nullptr : &values[input]);
  }
  for (size_t index = 0; index < node.outputs.size(); ++index) {
    const Placement& place = step.outputs[index];
    if (!workspace.placed) {
      values[node.outputs[index]] = Tensor(place.dtype, place.shape, arena + place.offset);
    }
    workspace.outputs.push_back(&values[node.outputs[index]]);
  }
  workspace.runner.run(step.node, *step.op,
                       {context_, node, workspace.inputs, workspace.outputs,
                        prepared_[step.node].get(), nullptr, options.seed, options.segments});
}

bool Session::run_steps(const Plan& plan, Workspace& workspace, PackedRun* packed,
                        const RunOptions& options) const {
  std::vector<double>* node_seconds = options.node_seconds;
  using Clock = std::chrono::steady_clock;
  using Outcome = PackedRun::Outcome;
  std::byte* arena = workspace.arena.reserve(plan.arena_bytes);
  if (node_seconds != nullptr) {
    node_seconds->resize(graph_.nodes.size());
  }
  workspace.runner.reset(node_seconds);
  auto chain = plan.chains.begin();
  for (size_t index = 0; index < plan.steps.size(); ++index) {
    if (chain != plan.chains.end() && chain->first == index) {
      if (packed == nullptr || packed->plan().keeps_whole(plan, *chain)) {
        workspace.runner.begin(*chain);
      }
      ++chain;
    }
    const Step& step = plan.steps[index];
    const Node& node = graph_.nodes[step.node];
    const void* prepared = prepared_[step.node].get();
    const Clock::time_point start = node_seconds != nullptr ? Clock::now() : Clock::time_point();
    const Outcome outcome =
        packed != nullptr ? packed->run(context_, index, step, prepared, arena, workspace.runner)
                          : Outcome::kRunAsUsual;
    if (outcome == Outcome::kPaddingIsVisible) {
      return false;
    }
    if (outcome == Outcome::kRunAsUsual) {
      if (!node.bodies.empty()) {
        static_cast<const Bodies*>(prepared)->run(node, step, workspace.values, options.seed);
      } else if (step.outputs.empty()) {
        run_unplaced(context_, graph_, node, prepared, workspace.values, options.seed,
                     options.segments);
      } else {
        run_planned(step, arena, workspace, options);
      }
    }
    // The runner times the steps that it takes.
    if (node_seconds != nullptr && !workspace.runner.took(step.node)) {
      (*node_seconds)[step.node] += std::chrono::duration<double>(Clock::now() - start).count();
    }
  }
  return true;
}

std::vector<Tensor> Session::run(const std::vector<std::string>& output_names, const Feeds& feeds,
                                 const RunOptions& options) {
  const StandardFloatMode mode;
  poll_interrupt();  // a loop's body may have no node
  const std::vector<ValueId> wanted = find_outputs(output_names);
  const std::vector<Tensor> inputs = check_feeds(graph_, feeds);
  const std::shared_ptr<const CachedPlan> cached = plan_for(inputs);
  const auto& [shapes, plan, padding] = *cached;

  small_pages_.note_use();
  std::unique_ptr<Workspace> workspace = take_workspace();
  for (size_t index = 0; index < inputs.size(); ++index) {
    workspace->values[graph_.inputs[index].value] =
        Tensor(inputs[index].dtype(), inputs[index].shape(), inputs[index].data());
  }
  std::optional<PackedRun> packed;
  if (padding && padding->allows(wanted, options.skip_padding)) {
    packed.emplace(*padding, workspace->values);
  }
  const bool has_padding = packed && packed->has_padding();
  if (has_padding || workspace->placed != cached) {
    workspace->placed.reset();
    for (const auto& [id, tensor] : plan.known) {
      workspace->values[id] = tensor;
    }
  }
  if (!has_padding || !run_steps(plan, *workspace, &*packed, options)) {
    packed.reset();
    run_steps(plan, *workspace, nullptr, options);
    workspace->placed = cached;
  }
  std::vector<Tensor> results;
  for (const ValueId output : wanted) {
    const Tensor unpacked = packed ? packed->unpack(output) : Tensor();
    results.push_back(unpacked ? unpacked : workspace->values[output].clone());
    if (padding && options.skip_padding) {
      padding->zero_padding(output, workspace->values, results.back());
    }
  }
  const std::lock_guard lock(fork_safe_mutex());
  idle_workspaces_.push_back(std::move(workspace));
  return results;
}

}  // namespace samebits
