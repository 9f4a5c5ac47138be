// The nodes of a mixture of experts.
//
// In a file, and for the quantizer, each expert is ordinary layers between two nodes:
//
//   rows = ExpertRows(x, choices, expert)                  the rows of the tokens that chose it
//   sums = AddExpert(sums, y, shares, choices, expert)     adds share * y to those tokens
//
// passes/experts.cpp makes one Experts node of them all, which ops/matmul/experts.h runs.
#pragma once
#include "samebits/nodes/linear.h"

namespace samebits {

// The constants of ops/matmul/experts.h's InputCures.
struct CureValues {
  bool operator==(const CureValues&) const = default;

  ValueId shift = kNoValue;
  ValueId rotation_gain = kNoValue;
  ValueId rotation_signs = kNoValue;
  ValueId gain = kNoValue;
};

struct ExpertLayer {
  ValueId weight;
  ValueId bias;
  std::optional<InputTiles> tiles;
};

struct ExpertValues {
  CureValues before_gate;
  CureValues before_down;
  std::array<ExpertLayer, 3> layers;  // gate, up and down
};

// The first inputs of an Experts node.
struct ExpertsInput {
  enum : uint8_t { kX, kSums, kShares, kChoices, kCount };
};

Node make_experts_node(std::string name, const std::array<ValueId, ExpertsInput::kCount>& routing,
                       Unary activation, const std::vector<ExpertValues>& experts);
ExpertValues expert_of(const Node& experts, size_t number);
size_t count_experts(const Node& experts);
bool is_expert_weight(const Node& node, size_t input);

// The input of an ExpertRows or AddExpert node that has the tokens' choices; else kNoValue.
ValueId choices_of(const Node& node);

}  // namespace samebits
