// What a file may ask for. Each is far above what real models need; docs/limits.md lists them.
#pragma once

#include <cstdint>

namespace samebits {

// Of one tensor, with each empty axis counted as 1. Sums and strides of sizes then cannot overflow.
inline constexpr int64_t kMostElements = int64_t{1} << 40;

// Of subgraphs and function calls together.
inline constexpr int kDeepestNesting = 16;

inline constexpr int64_t kMostNodes = 250'000;

// What a graph's names, nodes and attributes take in memory, without its weights.
inline constexpr int64_t kMostGraphBytes = int64_t{256} << 20;

// The bytes that all of the process's tensors may take together: SAMEBITS_MEMORY_MB, or else the
// memory of the machine or container. Like the next, it is read once.
int64_t memory_limit();

// The iterations of a Loop, with those of the loops inside it: SAMEBITS_MAX_ITERATIONS, or a
// million.
int64_t iteration_limit();

// A variable of the environment that must be from 1 to `largest`; 0 if it is not set.
int64_t number_from_environment(const char* name, int64_t largest);

}  // namespace samebits
