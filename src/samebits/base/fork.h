// A fork copies only the thread that calls it, so whatever another thread held stays held.
#pragma once

#include <mutex>

namespace samebits {

// Counts the forks that led to this process.
int fork_generation();

// One lock for the whole process, which a fork waits for. Hold it for moments only.
std::mutex& fork_safe_mutex();

}  // namespace samebits
