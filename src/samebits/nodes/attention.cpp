// Attention(query, key, value, optional mask), in the layouts of ops/attention.h.
#include "samebits/ops/attention.h"

#include "samebits/nodes/operator.h"

namespace samebits {

namespace {

void attention_shapes(Inference& node) {
  const Dims& query = node.shape(0);
  const Dims& key = node.shape(1);
  const Dims& value = node.shape(2);
  if (query.size() != 4 || key.size() != 4 || value.size() != 4 ||
      (node.has(3) && node.rank(3) > 4)) {
    throw ValueError("query, key and value must have 4 axes, and the mask at most 4");
  }
  unify(query[3], key[3]);
  Dims scores = broadcast(Dims{query[0], query[2]}, Dims{key[0], key[2]});
  scores.insert(scores.end(), {query[1], key[1]});
  if (node.has(3)) {
    scores = broadcast(scores, node.shape(3));
  }
  unify(scores[3], value[1]);
  const Dims batch = broadcast(slice(scores, 0, 2), Dims{value[0], value[2]});
  node.output().shape = Dims{batch[0], scores[2], batch[1], value[3]};
}

void run_attention(const Call& call) {
  const Attributes& attributes = call.node.attributes;
  attention(call.context,
            {call.input(0), call.input(1), call.input(2), call.input(3),
             attributes.real("scale", 1), attributes.integer("nan_rows_are_zero", 0) != 0},
            call.output());
}

}  // namespace

std::vector<Operator> attention_operators() {
  return {{"Attention", 3, 4, float32_only, attention_shapes, run_attention,
           "scale nan_rows_are_zero", 1, true}};
}

}  // namespace samebits
