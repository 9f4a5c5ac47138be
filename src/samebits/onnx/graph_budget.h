// A few bytes of a file can stand for a large node, and a function can be called many times. So the
// reader counts what a graph takes in memory while it builds it.
#pragma once

#include "samebits/onnx/model.h"

namespace samebits::onnx {

// Each method throws ValueError once a limit of base/limits.h is passed.
class GraphBudget {
 public:
  void spend(size_t bytes);
  // Its subgraphs' nodes are counted when they are read.
  void spend_on(const Node& node);
  // What each call of it copies, beside its nodes.
  void spend_on(const Function& function);
  void spend_on(const Attributes& attributes);

 private:
  void spend_on(const std::vector<std::string>& names);

  int64_t bytes_ = 0;
  int64_t nodes_ = 0;
};

}  // namespace samebits::onnx
