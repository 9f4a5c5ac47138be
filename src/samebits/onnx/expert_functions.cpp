// The two ends of an expert, as model-local functions. functions.h has the rules.
#include "samebits/onnx/functions.h"

namespace samebits::onnx {

namespace {

// Makes `tokens`, int64 [n, 1]: the numbers of those that chose the expert.
std::vector<Node> choosing_tokens() {
  return {
      {"Equal", {"choices", "expert"}, {"hits"}},
      cast("hits", "counted_hits", DType::kInt32),
      {"Flatten", {"counted_hits"}, {"token_hits"}, {{"axis", int64_t{-1}}}},
      constant("last_axis", Tensor::of(Ints{-1})),
      {"ReduceSum", {"token_hits", "last_axis"}, {"counts"}, {{"keepdims", int64_t{0}}}},
      {"NonZero", {"counts"}, {"found"}},
      {"Transpose", {"found"}, {"tokens"}},
  };
}

Node by_token(const char* from, const char* to) {
  return {"Flatten", {from}, {to}, {{"axis", int64_t{-1}}}};
}

}  // namespace

Function make_expert_rows() {
  Function function =
      make_function("ExpertRows", {"x", "choices", "expert"}, {"rows"}, choosing_tokens());
  append(function, {by_token("x", "all_rows"), {"GatherND", {"all_rows", "tokens"}, {"rows"}}});
  return function;
}

Function make_add_expert() {
  Function function = make_function("AddExpert", {"sums", "y", "shares", "choices", "expert"},
                                    {"new_sums"}, choosing_tokens());
  append(function,
         {
             by_token("sums", "old_rows"),
             by_token("shares", "all_shares"),
             {"Gather", {"all_shares", "expert"}, {"own_shares"}, {{"axis", int64_t{1}}}},
             {"Gather", {"own_shares", "tokens"}, {"share"}},
             {"Mul", {"y", "share"}, {"scaled"}},
             {"ScatterND",
              {"old_rows", "tokens", "scaled"},
              {"new_rows"},
              {{"reduction", std::string("add")}}},
             {"Shape", {"sums"}, {"shape"}},
             {"Reshape", {"new_rows", "shape"}, {"new_sums"}, {{"allowzero", int64_t{1}}}},
         });
  return function;
}

}  // namespace samebits::onnx
