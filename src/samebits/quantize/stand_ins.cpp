#include "samebits/quantize/stand_ins.h"

#include "samebits/nodes/gather.h"
#include "samebits/nodes/linear.h"
#include "samebits/ops/hadamard.h"
#include "samebits/ops/matmul/linear.h"

namespace samebits {

namespace {

bool is_lookup(const Node& node) { return node.op == "Embedding" || node.op == "Gather"; }

}  // namespace

// The passes rename and merge nodes, but a weight's elements stay where they are.
StandIns::StandIns(const Context& context, const Graph& floats, std::span<const LayerJob> jobs,
                   LayerwiseRun& run)
    : context_(context), run_(run) {
  std::map<std::tuple<const std::byte*, bool, bool>, const LayerJob*> by_elements;
  for (const LayerJob& job : jobs) {
    if (job.rule.weight_format != nullptr && job.layer.op != "conv" && !job.rule.act_static_scale) {
      const bool is_transposed = floats.values[job.layer.weight(floats)].is_transposed;
      by_elements[{job.layer.elements, is_transposed, job.layer.op == "embedding"}] = &job;
    }
  }
  const auto job_of = [&](const Node& node, ValueId weight) {
    const Value& value = run.graph().values[weight];
    const auto found =
        by_elements.find({value.weight ? value.weight->storage().data() : value.constant.data(),
                          value.is_transposed, is_lookup(node)});
    return found != by_elements.end() ? found->second : nullptr;
  };
  for (const Node& node : run.graph().nodes) {
    if (is_lookup(node) && node.attributes.integer("axis", 0) == 0) {
      jobs_[node.outputs[0]] = job_of(node, node.input(0));
    }
    for (size_t index = 0; node.op == "Linear" && index < node.outputs.size(); ++index) {
      const LinearLayer layer = layers_of(node)[index];
      const LayerJob* job = jobs_[node.outputs[index]] = job_of(node, layer.weight);
      residuals_[job] = layer.activation == Unary::kIdentity ? layer.residual : kNoValue;
    }
  }
}

ValueId StandIns::residual_of(const LayerJob& job) const {
  return residuals_.contains(&job) ? residuals_.at(&job) : kNoValue;
}

void StandIns::supply(const Node& node,
                      FunctionRef<std::optional<size_t>(const LayerJob&)> copy_of) const {
  for (size_t output = 0; output < node.outputs.size(); ++output) {
    const auto found = jobs_.find(node.outputs[output]);
    const LayerJob* job = found != jobs_.end() ? found->second : nullptr;
    if (const auto copy = job != nullptr && job->result ? copy_of(*job) : std::nullopt) {
      is_lookup(node) ? supply_rows(node, *job, *copy * run_.batches())
                      : supply_product(node, output, *job, *copy * run_.batches());
    }
  }
}

void StandIns::supply_product(const Node& node, size_t output, const LayerJob& job,
                              size_t first) const {
  const QuantizedLayer& result = *job.result;
  const LinearLayer own = layers_of(node)[output];
  const int64_t columns = result.weight->shape()[0];
  if (own.bias != kNoValue && run_.tensor(own.bias, 0).count() != columns) {
    return;
  }
  std::vector<float> bias(result.offsets.begin(), result.offsets.end());
  bias.resize(columns);
  if (own.bias != kNoValue) {
    context_.kernels.binary(Binary::kAdd, bias.data(), 1, run_.tensor(own.bias, 0).data<float>(), 1,
                            columns, bias.data());
  }
  std::optional<InputTiles> tiles;
  if (job.rule.act_format != nullptr && job.rule.weight_format->multiplies_as_integers()) {
    tiles = {input_tile_size(job.layer, job.rule), dynamic_scaling(job.rule)};
  }
  const Linear layer(std::make_shared<PackedWeight>(context_, *result.weight, 0, tiles),
                     bias.data());
  for (size_t index = first; index < first + run_.batches(); ++index) {
    Tensor x = run_.tensor(node.input(0), index);
    // The float model's own run of this node reports a tensor that does not fit.
    const Tensor residual = own.residual != kNoValue ? run_.tensor(own.residual, index) : Tensor();
    const int64_t rows = x.count() / layer.depth();
    if (x.rank() == 0 || x.shape().back() != layer.depth() ||
        (residual && residual.count() != rows * columns)) {
      continue;
    }
    x = result.rotation ? rotated_inputs(context_, result.rotation, x) : x.clone();
    smooth_inputs(result.smoothing, x);
    Shape shape = x.shape();
    shape[shape.rank() - 1] = columns;
    Tensor y(DType::kFloat32, shape);
    const LinearTarget target{&layer, own.activation, residual.data<float>(), y.data<float>()};
    Linear::run(context_.pool, LinearRows{x.data<float>(), rows}, {&target, 1});
    run_.supply(node.outputs[output], index, y);
  }
}

void StandIns::supply_rows(const Node& node, const LayerJob& job, size_t first) const {
  const QuantizedLayer& result = *job.result;
  const PackedWeight table(context_, *result.weight, 0, std::nullopt);
  const int64_t size = table.depth();
  for (size_t index = first; index < first + run_.batches(); ++index) {
    const Tensor& ids = run_.tensor(node.input(1), index);
    Shape shape = ids.shape();
    shape.push_back(size);
    Tensor y(DType::kFloat32, shape);
    for (int64_t i = 0; i < ids.count(); ++i) {
      table.read_row(slice_at({table.columns()}, ids.reshaped({ids.count(), 1}), 0, i),
                     y.data<float>() + i * size);
    }
    turn_back(context_, result.rotation, y);
    smooth_inputs({{}, result.smoothing.gain}, y);
    run_.supply(node.outputs[0], index, y);
  }
}

}  // namespace samebits
