// Runs an If or a Loop. Each body is a Session of its own, on the threads of the outer one.
#pragma once
#include "samebits/runtime/session.h"

namespace samebits {

class Bodies {
 public:
  // The node's bodies become the sessions' graphs, so that it holds no second copy of a weight.
  Bodies(const Context& context, Node& node, std::vector<NearMiss>& near_misses);

  // `values` holds the node's inputs, and gets its outputs.
  void run(const Node& node, const Step& step, std::vector<Tensor>& values,
           uint64_t seed = 0) const;

 private:
  std::vector<Tensor> run_body(size_t index, std::span<const Tensor> inputs, uint64_t seed) const;
  std::vector<Tensor> run_loop(const Node& node, std::vector<Tensor> inputs, uint64_t seed) const;

  std::vector<std::shared_ptr<Session>> sessions_;
};

}  // namespace samebits
