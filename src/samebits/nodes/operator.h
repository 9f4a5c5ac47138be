// What an operator is: a rule for its dtype, a rule for its shapes, and a way to run it.
//
// The same rules run on symbolic shapes at load and on concrete ones when a run is planned. They
// reject whatever does not fit, so `run` trusts its tensors' dtypes and shapes, though not their
// values.
#pragma once
#include <span>
#include <unordered_map>

#include "samebits/graph/graph.h"
#include "samebits/ops/context.h"

namespace samebits {

class GraphBuilder;
class WeightCache;
struct PagedSegment;

// A node as its dtype and shape rules see it: what is known of its inputs, and outputs to describe.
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
  // Nothing if the number of elements is unknown too.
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

// `count` of the equal slices of a single token's columns or heads, from slice `first` on. By
// default there is one slice, the whole.
struct Slices {
  // The number of their first column or head, if they have `held` columns or heads.
  int64_t start(int64_t held) const { return held / count * first; }

  int64_t first = 0;
  int64_t count = 1;
};

// A node as `run` and `prepare` see it.
struct Call {
  // An empty Tensor if the input is left out.
  const Tensor& input(size_t index) const;
  Tensor& output() const { return *outputs.front(); }

  const Context& context;
  const Node& node;
  std::span<const Tensor* const> inputs;
  std::span<Tensor* const> outputs;
  // While running: the state that `prepare` made.
  const void* prepared;
  // While preparing: the packed weights that nodes share.
  WeightCache* weights = nullptr;
  // While running: what random operators draw from. Each iteration of a loop has its own.
  uint64_t seed = 0;
  // While running: the sequences that a flat run's tokens belong to, for PagedAttention.
  const std::vector<PagedSegment>* segments = nullptr;
  // While running a convolution: the output may hold only some of the pixels, from this one on.
  int64_t first_row = 0;
  // And a depthwise one's images, though of the whole shape, may start with this pixel.
  int64_t first_input_row = 0;
  // While running a linear layer or PagedAttention: what the outputs hold of their token.
  Slices slices = {};
};

// What an operator makes of its constant inputs at load.
struct Prepared {
  std::shared_ptr<const void> state;
  // The inputs that `state` replaces, which `run` will not read.
  std::vector<size_t> consumed;
};

inline constexpr size_t kAnyNumber = SIZE_MAX;

// How an operator that is neither element-wise nor a view keeps the tokens of a batch apart, which
// lets a run leave the padded ones out, or take a block at a time. kCodes is element-wise on codes.
enum class PerToken : uint8_t { kNo, kLinear, kNorm, kAttention, kRotary, kCodes };

// What the rest of the core asks about an operator. A row names the fields that it sets.
struct OperatorProperties {
  // The attributes that a file may give it, separated by spaces.
  std::string_view attributes = {};
  size_t max_outputs = 1;
  // The dtypes of the outputs after the first, where they differ from the first's.
  std::vector<DType> further_dtypes = {};
  // Made by a pass or from a samebits function; ONNX has no such operator.
  bool fused = false;
  Prepared (*prepare)(const Call& call) = nullptr;
  // The input that may be a stored weight (ValueInfo::weight), which this operator's fused form
  // packs without widening it.
  std::optional<size_t> weight_input = {};

  // Its output also depends on the run's seed, so it is never computed ahead of a run.
  bool is_random = false;
  // Each element of the output depends only on the inputs' elements that broadcast to it.
  bool is_elementwise = false;
  // The kernels' function that it applies, which can also go into a product's epilogue.
  std::optional<Unary> kernel_function = {};
  // Whether each element of a node's output is one of its first input's, or 0. Views need none.
  bool (*moves_elements)(const GraphBuilder& graph, const Node& node) = nullptr;
  // It picks from its inputs, and so reads no more bytes of one than it writes.
  bool selects = false;
  PerToken per_token = PerToken::kNo;
  // Its operands are [1, tokens, heads, size], and it can run on Call::slices of the heads.
  bool keeps_heads_apart = false;
  // For a product: how many multiply-adds make one element of the output.
  double (*multiply_adds)(std::span<const Shape> inputs, const Shape& output) = nullptr;

  bool is_pool = false;
  bool is_convolution = false;
  // Its inputs and attributes are those that nodes/convolution.h describes.
  bool is_fused_convolution = false;
  // In a file, it stands for a layer: it multiplies by a weight, or looks rows up in one.
  bool is_layer = false;

  // It is one of ONNX's operators that make or read codes.
  bool is_quantized = false;
  // It takes a layer's input to codes or back again.
  bool converts_input = false;
  // It quantizes its input by a range that it measures in each run.
  bool quantizes_dynamically = false;
  // Passes can run it on codes: of all its inputs, or of the one whose elements it averages.
  bool combines_codes = false;
  bool averages_codes = false;
};

struct Operator : OperatorProperties {
  // A view's output is its first input's bytes, so there is nothing to run.
  bool is_view() const { return run == nullptr; }

  std::string_view name;
  size_t min_inputs;
  size_t max_inputs;
  DType (*dtype)(const Inference& node);
  void (*shapes)(Inference& node);
  // Not called if every output is empty.
  void (*run)(const Call& call);
};

// Each file of operators adds its rows to this; see registry.cpp.
struct OperatorTable {
  void add(std::string_view name, size_t min_inputs, size_t max_inputs,
           DType (*dtype)(const Inference&), void (*shapes)(Inference&), void (*run)(const Call&),
           const OperatorProperties& properties = {});

  std::unordered_map<std::string_view, Operator> rows;
};

// Null if there is none.
const Operator* find_operator(std::string_view name);
const Operator& operator_of(const Node& node);
// In no particular order.
std::vector<const Operator*> all_operators();

// Checks a node and describes its outputs. An input that is left out is null. Errors are
// ValueErrors that name the node.
std::vector<ValueInfo> infer_outputs(const Node& node, std::span<const ValueInfo* const> inputs);

// Calls `run`, and adds the node's name to its errors.
void run_operator(const Operator& op, const Call& call);

// What the node's operator makes of its constant inputs, if anything. Nodes that are prepared with
// one cache share their packed weights.
Prepared prepare(const Context& context, const Graph& graph, const Node& node,
                 WeightCache* shared = nullptr);

// Runs a node whose inputs are all constants, into tensors of its own.
std::vector<Tensor> evaluate(const Context& context, const Node& node,
                             std::span<const ValueInfo* const> inputs,
                             const void* prepared = nullptr, uint64_t seed = 0,
                             const std::vector<PagedSegment>* segments = nullptr);

// The tensor that a value must be, if its elements are all known; else an empty Tensor.
Tensor tensor_from_elements(const ValueInfo& info);

// Rules that several operators share.
DType dtype_of_first(const Inference& node);
DType float32_only(const Inference& node);
void shape_of_first(Inference& node);
inline bool always(const GraphBuilder& /*graph*/, const Node& /*node*/) { return true; }
// For a product over its first input's last axis.
double last_axis_of_first(std::span<const Shape> inputs, const Shape& output);
inline OperatorProperties elementwise(std::string_view attributes = {}) {
  return {.attributes = attributes, .is_elementwise = true};
}
// Marks each of `axes`. Throws ValueError if one is repeated or out of range.
std::array<bool, kMaxRank> mark_axes(std::span<const int64_t> axes, int64_t rank);
Dims unknown_dims(int64_t rank);

}  // namespace samebits
