// Attention(query, key, value, optional mask) and Rotary(x, cosines, sines), in the layouts of
// ops/attention/attention.h. PagedAttention(query, key, value) is causal, and keeps its keys and
// values in the pages of the run's segments. With the attribute code_bits, both are in integers.
//
// IsLongContext(positions [batch, tokens], limit) says for each token whether its sequence has more
// than `limit` tokens. LongRoPE chooses its frequencies by that.
#include "samebits/nodes/attention.h"

#include "samebits/ops/attention/attention.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

DType attention_dtype(const Inference& node) {
  for (size_t index = 0; index < node.input_count(); ++index) {
    node.expect(index, {DType::kFloat32});
  }
  if (node.node.attributes.contains("is_capped") &&
      node.node.attributes.real("inner_scale", 0) == 0) {
    throw ValueError("its inner_scale is 0; it must be another number");
  }
  return DType::kFloat32;
}

void attention_shapes(Inference& node) {
  const Dims& query = node.shape(0);
  Dims key = node.shape(1);
  Dims value = node.shape(2);
  if (query.size() != 4 || key.size() != 4 || value.size() != 4 ||
      (node.has(3) && node.rank(3) > 4)) {
    throw ValueError("query, key and value must have 4 axes, and the mask at most 4");
  }
  unify(query[3], key[3]);
  const int64_t group = node.node.attributes.integer("group", 1);
  if (group < 1) {
    throw ValueError("group is ", group, "; it must be at least 1");
  }
  if (group > 1) {
    key[2] = unify(query[2], key[2] * group);
    value[2] = unify(query[2], value[2] * group);
  }
  Dims scores = broadcast(Dims{query[0], query[2]}, Dims{key[0], key[2]});
  scores.insert(scores.end(), {query[1], key[1]});
  if (node.has(3)) {
    scores = broadcast(scores, node.shape(3));
  }
  unify(scores[3], value[1]);
  const Dims batch = broadcast(slice(scores, 0, 2), Dims{value[0], value[2]});
  node.output().shape = Dims{batch[0], scores[2], batch[1], value[3]};
}

AttentionInputs inputs_of(const Call& call) {
  const Attributes& attributes = call.node.attributes;
  return {call.input(0),
          call.input(1),
          call.input(2),
          call.input(3),
          attributes.real("scale", 1),
          attributes.integer("nan_rows_are_zero", 0) != 0,
          attributes.integer("group", 1),
          attributes.real("inner_scale", 0),
          static_cast<int>(attributes.integer("code_bits", 0))};
}

void run_attention(const Call& call) { attention(call.context, inputs_of(call), call.output()); }

void paged_attention_shapes(Inference& node) {
  const CacheLayer layer = cache_layer_of(node.node);
  const Dim tokens = unify(unify(node.shape(0)[1], node.shape(1)[1]), node.shape(2)[1]);
  const Dim heads = layer.heads * node.node.attributes.integer("group");
  const std::array<Dims, 3> wanted{{{1, tokens, heads, layer.key_size},
                                    {1, tokens, layer.heads, layer.key_size},
                                    {1, tokens, layer.heads, layer.value_size}}};
  for (size_t input = 0; input < wanted.size(); ++input) {
    for (size_t axis = 0; axis < 4; ++axis) {
      unify(node.shape(input)[axis], wanted[input][axis]);
    }
  }
  node.output().shape = Dims{node.shape(0)[0], node.shape(0)[1], heads, layer.value_size};
}

void run_paged_attention(const Call& call) {
  if (call.segments == nullptr) {  // a plan computes ahead what follows from shapes alone
    throw ValueError("its queries, keys and values do not depend on the tokens");
  }
  CacheLayer layer = cache_layer_of(call.node);
  layer.heads = call.input(1).shape()[2];
  layer.offset += call.slices.start(layer.heads) * layer.head_bytes();
  paged_attention(call.context, inputs_of(call), layer, *call.segments, call.output());
}

// Each key has one product with the query, and one with the values.
double attention_multiply_adds(std::span<const Shape> inputs, const Shape& output) {
  const Shape& keys = inputs[1];
  return static_cast<double>(keys[1] * (keys[3] + output[3])) / static_cast<double>(output[3]);
}

void rotary_shapes(Inference& node) {
  if (node.rank(0) != 4 || node.rank(1) != 4 || node.rank(2) != 4) {
    throw ValueError("the input, the cosines and the sines must have 4 axes");
  }
  for (int axis = 0; axis < 4; ++axis) {
    unify(node.shape(1)[axis], node.shape(2)[axis]);
  }
  const Dim size = unify(node.shape(0).back(), node.shape(1).back());
  if (size.is_constant() && size.value() % 2 != 0) {
    throw ValueError("a head has size ", size, "; it must be even");
  }
  node.output().shape = broadcast(node.shape(0), node.shape(1));
}

void run_rotary(const Call& call) {
  const int64_t size = call.output().shape().back();
  const Shape vectors = call.output().shape().slice(0, 3);
  const auto strides = [&](size_t index) {
    return broadcast_strides(call.input(index).shape(), 4).slice(0, 3);
  };
  for_each_strided_run(
      call.context.pool, vectors, {strides(0), strides(1)}, [&](const StridedRun& run) {
        for (int64_t i = 0; i < run.count; ++i) {
          const int64_t angle = run.offset[1] + i * run.step[1];
          call.context.kernels.rotate(call.input(0).data<float>() + run.offset[0] + i * run.step[0],
                                      call.input(1).data<float>() + angle,
                                      call.input(2).data<float>() + angle, size / 2,
                                      call.output().data<float>() + (run.first + i) * size);
        }
      });
}

DType long_context_dtype(const Inference& node) {
  node.expect(0, {DType::kInt64});
  node.expect(1, {DType::kInt64});
  const Tensor& limit = node.input(1).constant;
  if (!limit || limit.rank() != 0 || limit.integer_at(0) < 1) {
    throw ValueError("its limit must be one positive constant");
  }
  return DType::kBool;
}

void long_context_shapes(Inference& node) {
  if (node.rank(0) != 2) {
    throw ValueError("the positions have shape ", node.shape(0), "; they must be [batch, tokens]");
  }
  shape_of_first(node);
}

// A run may hold only a piece of a sequence, so the segments know better than the positions.
void run_long_context(const Call& call) {
  auto* next = call.output().data<uint8_t>();
  const uint8_t* end = next + call.output().count();
  if (call.segments != nullptr) {
    for (const PagedSegment& segment : *call.segments) {
      next =
          std::fill_n(next, std::min<int64_t>(segment.count, end - next), segment.is_long ? 1 : 0);
    }
  }
  while (next < end) {
    const int64_t* row = call.input(0).data<int64_t>() + (next - call.output().data<uint8_t>());
    const int64_t count = std::min<int64_t>(call.output().shape()[1], end - next);
    next = std::fill_n(next, count,
                       *std::max_element(row, row + count) >= call.input(1).integer_at(0) ? 1 : 0);
  }
}

}  // namespace

CacheLayer cache_layer_of(const Node& paged_attention) {
  const Ints& fields = *paged_attention.attributes.find_as<Ints>("cache");
  return {fields[0],
          fields[1],
          fields[2],
          fields[3] != 0,
          fields[4],
          fields[5],
          paged_attention.attributes.contains("code_bits")};
}

void set_cache_layer(Attributes& attributes, const CacheLayer& layer) {
  attributes["cache"] = Ints{layer.heads,           layer.key_size, layer.value_size,
                             layer.is_int8 ? 1 : 0, layer.offset,   layer.window};
}

bool run_packed_attention(const Call& call, std::span<const TokenSpan> spans,
                          int64_t padded_length) {
  return packed_attention(call.context, inputs_of(call), spans, padded_length, call.output());
}

void add_attention_operators(OperatorTable& table) {
  table.add(
      "Attention", 3, 4, attention_dtype, attention_shapes, run_attention,
      {.fused = true, .per_token = PerToken::kAttention, .multiply_adds = attention_multiply_adds});
  table.add("PagedAttention", 3, 3, attention_dtype, paged_attention_shapes, run_paged_attention,
            {.fused = true, .keeps_heads_apart = true});
  table.add("Rotary", 3, 3, float32_only, rotary_shapes, run_rotary,
            {.fused = true, .per_token = PerToken::kRotary});
  table.add("IsLongContext", 2, 2, long_context_dtype, long_context_shapes, run_long_context,
            {.fused = true});
}

}  // namespace samebits
