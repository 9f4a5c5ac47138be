// A model that is ready to run: optimised, with its weights packed for this CPU.
//
// It keeps nothing of the file, which may be replaced or deleted. Any number of threads may call
// run() at once.
#pragma once
#include <filesystem>
#include <list>

#include "samebits/base/memory.h"
#include "samebits/base/slabs.h"
#include "samebits/passes/rewriter.h"
#include "samebits/runtime/feeds.h"
#include "samebits/runtime/padding.h"

namespace samebits {

struct RunOptions {
  // Outputs with a token axis get zeros where attention_mask is 0, which need not be computed.
  bool skip_padding = false;
  // If it is given, each node's time is added to it.
  std::vector<double>* node_seconds = nullptr;
  // What random operators draw from, with their own attribute `seed`.
  uint64_t seed = 0;
  // For a graph that passes/decoding.h has paged.
  const std::vector<PagedSegment>* segments = nullptr;
};

class Session {
 public:
  Session(const std::filesystem::path& path, int64_t threads, const Kernels& kernels);
  Session(Graph graph, int64_t threads, const Kernels& kernels);
  // On threads that outlive it.
  Session(Graph graph, const Context& context);

  // No names means every output.
  std::vector<Tensor> run(const std::vector<std::string>& output_names, const Feeds& feeds,
                          const RunOptions& options = {});
  // Whether the model has the input that skip_padding needs.
  bool has_padding_mask() const { return find_padding_mask(graph_).has_value(); }

  // The optimised graph. Weights that were packed have shapes but no data.
  const Graph& graph() const { return graph_; }
  const std::vector<NearMiss>& near_misses() const { return near_misses_; }
  const Context& context() const { return context_; }

 private:
  // What one run writes to. Workspaces are reused, so a steady run's steps allocate nothing.
  struct Workspace {
    ReusedBuffer arena;
    std::vector<Tensor> values;
    std::vector<const Tensor*> inputs;
    std::vector<Tensor*> outputs;
    ChainRunner runner;
    // The plan whose steps' outputs `values` has in their places, if any.
    std::shared_ptr<const void> placed;
  };

  struct CachedPlan {
    std::vector<Shape> shapes;
    Plan plan;
    std::optional<PaddingPlan> padding;
  };

  void prepare_weights();
  std::vector<ValueId> find_outputs(const std::vector<std::string>& names) const;
  std::shared_ptr<const CachedPlan> plan_for(const std::vector<Tensor>& inputs);
  std::unique_ptr<Workspace> take_workspace();
  // Returns false if a packed run finds that padding is visible after all.
  bool run_steps(const Plan& plan, Workspace& workspace, PackedRun* packed,
                 const RunOptions& options) const;
  void run_planned(const Step& step, std::byte* arena, Workspace& workspace,
                   const RunOptions& options) const;

  ThreadPool pool_;
  Context context_;
  Graph graph_;
  std::vector<NearMiss> near_misses_;
  std::vector<std::shared_ptr<const void>> prepared_;
  SmallPages small_pages_;

  // Both under fork_safe_mutex().
  std::list<std::shared_ptr<const CachedPlan>> plans_;  // most recently used first
  std::vector<std::unique_ptr<Workspace>> idle_workspaces_;
};

}  // namespace samebits
