// Steps that keep rows apart go through all their work one block of rows at a time. What they pass
// to each other then stays in one core's cache, and the threads wait for each other only once. The
// bytes are those of running each step on all rows.
//
// A single token is cut into slices instead, which then count as rows: a slice is some columns of a
// layer's outputs, or the heads that are made of them.
#pragma once
#include <optional>

#include "samebits/ops/conv/window.h"
#include "samebits/runtime/rows.h"

namespace samebits {

struct Plan;

// How a step of a chain finds a block of one of its tensors.
struct RowPlace {
  // The leading axes that run over the rows. With 0, each block takes the whole tensor.
  int axes = 0;
  // If only the chain reads it: its offset in a thread's memory, for each row of a block.
  std::optional<int64_t> offset = {};
  // How many of the tensor's rows one of the chain's is. Only a slice has several.
  int64_t rows_in_slice = 1;
};

// A depthwise convolution inside a chain. The steps before it make just the lines of pixels that a
// block reads, so neighbouring blocks repeat a little work, and the widest tensor is never whole.
struct InnerWindow {
  size_t step;  // among Chain::places
  Window window;
};

// The first step is a product. It may be a convolution that reads any pixels of its input.
struct Chain {
  size_t first;
  size_t end;
  // For each step that is no view: the places of its inputs, and then of its outputs.
  std::vector<std::vector<RowPlace>> places = {};
  std::optional<InnerWindow> inner = {};
  // How many slices a single token has; 0 if the chain goes by rows.
  int64_t slices = 0;
  int64_t memory_for_row = 0;
  // Blocks are made of units: of rows, or with an inner window, of its output's lines.
  int64_t unit_rows = 1;
  int64_t most_units = 0;
  // With fewer than this for each, threads do better to share out each step.
  int64_t fewest_units = 0;

  bool suits(int64_t units, int64_t threads) const;
};

// For a plan whose outputs have no places yet.
std::vector<Chain> find_chains(const Kernels& kernels, const Graph& graph, const Plan& plan,
                               std::span<const Shape> inputs);

}  // namespace samebits
