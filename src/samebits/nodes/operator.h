// What an operator is: a rule for its dtype, a rule for its shapes, and a way to run it.
//
// The same rules run on symbolic shapes at load and on concrete ones when a run is planned. They
// reject whatever does not fit, so `run` trusts its tensors' dtypes and shapes, though not their
// values.
#pragma once
#include <span>

#include "samebits/graph/graph.h"
#include "samebits/ops/context.h"

namespace samebits {

class Inference {
 public:
  Inference(const Node& node, std::span<const ValueInfo* const> inputs)
      : node(node), outputs(node.outputs.size()), inputs_(inputs) {}

  size_t input_count() const { return inputs_.size(); }
  bool has(size_t index) const { return index < inputs_.size() && inputs_[index] != nullptr; }
  // Throws ValueError if the input is left out.
  const ValueInfo& input(size_t index) const;
  // A shape rule is called only when every input's rank is known.
  const Dims& shape(size_t index) const { return *input(index).shape; }
  int rank(size_t index) const { return static_cast<int>(shape(index).size()); }
  // The elements of an input that holds sizes or axes, with unknown dims where they are not known.
  // Nothing if not even their number is.
  std::optional<Dims> elements(size_t index) const;
  // The same, if all are constants.
  std::optional<Ints> integers(size_t index) const;
  // Throws TypeError unless the input is left out or has one of these dtypes.
  void expect(size_t index, std::initializer_list<DType> allowed) const;
  ValueInfo& output() { return outputs.front(); }

  const Node& node;
  std::vector<ValueInfo> outputs;

 private:
  std::span<const ValueInfo* const> inputs_;
};

struct Call {
  // An empty Tensor if the input is left out.
  const Tensor& input(size_t index) const;
  Tensor& output() const { return *outputs.front(); }

  const Context& context;
  const Node& node;
  std::span<const Tensor* const> inputs;
  std::span<Tensor* const> outputs;
  const void* prepared;
};

// What an operator makes of its constant inputs at load.
struct Prepared {
  std::shared_ptr<const void> state;
  // The inputs that `state` replaces, which `run` will not read.
  std::vector<size_t> consumed;
};

inline constexpr size_t kAnyNumber = SIZE_MAX;

struct Operator {
  std::string_view name;
  size_t min_inputs;
  size_t max_inputs;
  DType (*dtype)(const Inference& node);
  void (*shapes)(Inference& node);
  // Null for a view, whose output is its first input's bytes.
  void (*run)(const Call& call);
  // The attributes that it reads, separated by spaces.
  std::string_view attributes = {};
  size_t max_outputs = 1;
  // Made by a pass or from a samebits function; ONNX has no such operator.
  bool fused = false;
  Prepared (*prepare)(const Call& call) = nullptr;
  // The dtypes of the outputs after the first, where they differ from it.
  std::vector<DType> further_dtypes = {};
  // Each element of the output depends only on the inputs' elements that broadcast to it.
  bool is_elementwise = false;
};

// Null if there is none.
const Operator* find_operator(std::string_view name);
const Operator& operator_of(const Node& node);
std::vector<const Operator*> all_operators();

// Checks a node and describes its outputs. An input that is left out is null. Errors are
// ValueErrors that name the node.
std::vector<ValueInfo> infer_outputs(const Node& node, std::span<const ValueInfo* const> inputs);

// Calls `run`, and adds the node's name to its errors.
void run_operator(const Operator& op, const Call& call);

// What the node's operator makes of its constant inputs, if anything.
Prepared prepare(const Context& context, const Graph& graph, const Node& node);

// Runs a node whose inputs are all constants, into tensors of its own.
std::vector<Tensor> evaluate(const Context& context, const Node& node,
                             std::span<const ValueInfo* const> inputs,
                             const void* prepared = nullptr);

// The tensor that a value must be, if its elements are all known; else an empty Tensor.
Tensor tensor_from_elements(const ValueInfo& info);

// Rules that several operators share.
DType dtype_of_first(const Inference& node);
DType float32_only(const Inference& node);
void shape_of_first(Inference& node);
// Marks each of `axes`. Throws ValueError if one is repeated or out of range.
std::array<bool, kMaxRank> mark_axes(std::span<const int64_t> axes, int64_t rank);
Dims unknown_dims(int64_t rank);

}  // namespace samebits
