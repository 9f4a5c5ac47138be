// Runs the chains that chains.h finds.
#pragma once
#include "samebits/runtime/chains.h"

namespace samebits {

// Takes the calls of a run in order. It makes each at once, or with the rest of its chain.
class ChainRunner {
 public:
  // Starts a run. Each node's time is added to `seconds`, if that is given.
  void reset(std::vector<double>* seconds);
  // The next calls are the chain's.
  void begin(const Chain& chain);
  void run(size_t node, const Operator& op, const Call& call);
  // Whether the last call was this node's.
  bool took(size_t node) const { return last_node_ == node; }

 private:
  struct Deferred {
    size_t index;
    const Operator* op;
    const Node* node;
    const void* prepared;
    size_t first_tensor;
  };

  void run_chain(const Context& context);
  void run_block(const Context& context, int64_t begin, int64_t end, std::span<double> seconds);

  const Chain* chain_ = nullptr;
  std::vector<double>* seconds_ = nullptr;
  const std::vector<PagedSegment>* segments_ = nullptr;
  size_t last_node_ = SIZE_MAX;
  int64_t units_ = 0;
  std::vector<Deferred> calls_;
  std::vector<Tensor> tensors_;
};

}  // namespace samebits
