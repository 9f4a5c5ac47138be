// Softmax and layer normalisation.
#include "samebits/base/memory.h"
#include "samebits/nodes/operator.h"

namespace samebits {

namespace {

constexpr float kDefaultEpsilon = 1e-5F;

int axis_of(const Node& node, int rank) {
  return normalize_axis(node.attributes.integer("axis", -1), rank);
}

void softmax_shapes(Inference& node) {
  axis_of(node.node, node.rank(0));
  shape_of_first(node);
}

void run_softmax(const Call& call) {
  const Tensor& input = call.input(0);
  const int axis = axis_of(call.node, input.rank());
  const int64_t length = input.shape()[axis];
  const int64_t inner = input.shape().count(axis + 1, input.rank());
  call.context.pool.for_ranges(
      length == 0 ? 0 : input.count() / length, length, [&](int64_t begin, int64_t end) {
        for (int64_t line = begin; line < end; ++line) {
          const int64_t start = line / inner * length * inner + line % inner;
          const float* from = input.data<float>() + start;
          float* to = call.output().data<float>() + start;
          if (inner == 1) {
            call.context.kernels.softmax(from, length, to);
            continue;
          }
          auto* row = reinterpret_cast<float*>(thread_scratch(bytes_of(DType::kFloat32, {length})));
          for (int64_t i = 0; i < length; ++i) {
            row[i] = from[i * inner];
          }
          call.context.kernels.softmax(row, length, row);
          for (int64_t i = 0; i < length; ++i) {
            to[i * inner] = row[i];
          }
        }
      });
}

// The gain and the bias have one element for each normalised one; the reader sees to that.
void layer_norm_shapes(Inference& node) {
  const Dim size = product(slice(node.shape(0), axis_of(node.node, node.rank(0)), node.rank(0)));
  for (size_t index = 1; index < 3 && node.has(index); ++index) {
    unify(size, product(node.shape(index)));
  }
  shape_of_first(node);
}

void run_layer_norm(const Call& call) {
  const int64_t size = call.input(1).count();
  const float epsilon = call.node.attributes.real("epsilon", kDefaultEpsilon);
  call.context.pool.for_ranges(
      size == 0 ? 0 : call.output().count() / size, size, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          call.context.kernels.layer_norm(call.input(0).data<float>() + row * size, size,
                                          call.input(1).data<float>(), call.input(2).data<float>(),
                                          epsilon, call.output().data<float>() + row * size);
        }
      });
}

}  // namespace

std::vector<Operator> normalization_operators() {
  return {
      {"Softmax", 1, 1, float32_only, softmax_shapes, run_softmax, "axis"},
      {"LayerNormalization", 2, 3, float32_only, layer_norm_shapes, run_layer_norm, "axis epsilon"},
  };
}

}  // namespace samebits
