// Limits on what a model's file may ask for, so that a damaged file cannot exhaust the machine.
// Each limit is far above what real models need; docs/limits.md lists them.
#pragma once

#include <cstdint>

namespace samebits {

// The elements of one tensor, with each empty axis counted as 1, so that strides cannot overflow.
inline constexpr int64_t kMostElements = int64_t{1} << 40;

// How deep subgraphs and function calls may nest, counted together.
inline constexpr int kDeepestNesting = 16;

inline constexpr int64_t kMostNodes = 250'000;

// What a graph's names, nodes and attributes take in memory, without its weights.
inline constexpr int64_t kMostGraphBytes = int64_t{256} << 20;

// The bytes that all of the process's tensors may take together: SAMEBITS_MEMORY_MB, or else the
// memory of the machine or container. The variable is read once.
int64_t memory_limit();

// The most iterations of a Loop node, including those of the loops inside it:
// SAMEBITS_MAX_ITERATIONS, or else a million. The variable is read once.
int64_t iteration_limit();

// Reads an environment variable that must be from 1 to `largest`. Returns 0 if it is not set.
int64_t number_from_environment(const char* name, int64_t largest);

}  // namespace samebits
