#include "samebits/runtime/bodies.h"

#include "samebits/base/limits.h"
#include "samebits/nodes/control_flow.h"
#include "samebits/nodes/random.h"

namespace samebits {

namespace {

// The loops inside a loop share its count, or nesting would multiply the limit. Bodies run on the
// thread that runs their node.
class IterationCount {
 public:
  IterationCount() {
    if (open_loops++ == 0) {
      iterations = 0;
    }
  }
  ~IterationCount() { --open_loops; }
  IterationCount(const IterationCount&) = delete;
  IterationCount& operator=(const IterationCount&) = delete;

  void add() {
    if (++iterations > iteration_limit()) {
      throw ValueError("it has not ended after ", iteration_limit(),
                       " iterations; SAMEBITS_MAX_ITERATIONS allows more");
    }
  }

 private:
  static inline thread_local int open_loops = 0;
  static inline thread_local int64_t iterations = 0;
};

int64_t single_integer(const Tensor& tensor, const char* what) {
  if (tensor.count() != 1) {
    throw ValueError("the ", std::string(what), " has shape ", tensor.shape(),
                     "; it must hold one element");
  }
  return tensor.integer_at(0);
}

// The slices along a new first axis. With none, `slice` says what one would have been like.
Tensor stacked(const std::vector<Tensor>& slices, const ValueInfo& slice) {
  Shape shape{std::ssize(slices)};
  for (const Dim& dim :
       slices.empty() ? slice.shape.value_or(Dims{}) : dims_of(slices[0].shape())) {
    shape.push_back(dim.is_constant() ? dim.value() : 0);
  }
  Tensor whole(slice.dtype, shape);
  std::byte* to = whole.data();
  for (const Tensor& each : slices) {
    if (each.shape() != slices[0].shape()) {
      throw ValueError("the iterations give the shapes ", slices[0].shape(), " and ", each.shape(),
                       ", which cannot be stacked");
    }
    to = std::copy_n(each.data(), each.bytes(), to);
  }
  return whole;
}

}  // namespace

Bodies::Bodies(const Context& context, Node& node, std::vector<NearMiss>& near_misses) {
  for (std::shared_ptr<const Graph>& body : node.bodies) {
    const auto session = sessions_.emplace_back(std::make_shared<Session>(*body, context));
    near_misses.insert(near_misses.end(), session->near_misses().begin(),
                       session->near_misses().end());
    body = {session, &session->graph()};
  }
}

std::vector<Tensor> Bodies::run_body(size_t index, std::span<const Tensor> inputs,
                                     uint64_t seed) const {
  const std::vector<Port>& ports = sessions_[index]->graph().inputs;
  Feeds feeds;
  for (size_t port = 0; port < ports.size(); ++port) {
    feeds.emplace(ports[port].name, inputs[port]);
  }
  return sessions_[index]->run({}, feeds, {.seed = seed});
}

std::vector<Tensor> Bodies::run_loop(const Node& node, std::vector<Tensor> inputs,
                                     uint64_t seed) const {
  const Graph& body = *node.bodies[0];
  const size_t carried = carried_count(node);
  const int64_t count = inputs[0] ? single_integer(inputs[0], "count") : INT64_MAX;
  const bool is_conditional = static_cast<bool>(inputs[1]);
  bool condition = !is_conditional || single_integer(inputs[1], "condition") != 0;
  const auto shape_of = [&](size_t port) {
    return *concrete(*body.values[body.inputs[port].value].shape);
  };
  std::vector<std::vector<Tensor>> slices(node.outputs.size() - carried);
  IterationCount iterations;
  for (int64_t iteration = 0; iteration < count && (condition || !is_conditional); ++iteration) {
    iterations.add();
    inputs[0] = Tensor::filled(DType::kInt64, shape_of(0), iteration);
    inputs[1] = Tensor::filled<uint8_t>(DType::kBool, shape_of(1), condition ? 1 : 0);
    const std::vector<Tensor> results = run_body(0, inputs, split_seed(seed, iteration));
    condition = single_integer(results[0], "condition") != 0;
    std::copy_n(&results[1], carried, inputs.begin() + kFirstCarried);
    for (size_t index = 0; index < slices.size(); ++index) {
      slices[index].push_back(results[1 + carried + index]);
    }
  }
  std::vector<Tensor> outputs;
  for (size_t index = 0; index < node.outputs.size(); ++index) {
    // With no iteration a carried value is still the input, whose place in the arena is reused.
    outputs.push_back(index < carried ? inputs[kFirstCarried + index].clone()
                                      : stacked(slices[index - carried],
                                                body.values[body.outputs[1 + index].value]));
  }
  return outputs;
}

void Bodies::run(const Node& node, const Step& step, std::vector<Tensor>& values,
                 uint64_t seed) const {
  std::vector<Tensor> inputs;
  for (const ValueId input : node.inputs) {
    inputs.push_back(input == kNoValue ? Tensor() : values[input]);
  }
  try {
    std::vector<Tensor> outputs;
    if (node.op == "If") {
      const size_t branch = single_integer(inputs[0], "condition") != 0 ? 0 : 1;
      outputs = run_body(branch, std::span(inputs).subspan(input_offset(node, branch)), seed);
    } else {
      outputs = run_loop(node, std::move(inputs), seed);
    }
    for (size_t index = 0; index < outputs.size(); ++index) {
      // The plan knows an empty stack's other sizes better, and the steps after this one trust it.
      values[node.outputs[index]] = step.outputs.empty()
                                        ? outputs[index]
                                        : outputs[index].reshaped(step.outputs[index].shape);
    }
  } catch (const Error& error) {
    throw ValueError(error.in_node(node.label()));
  }
}

}  // namespace samebits
