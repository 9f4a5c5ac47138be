// Surviving fork(). The child has only the thread that called fork(), so a lock that another thread
// held at that moment would stay locked in the child for ever.
#pragma once

#include <mutex>

namespace samebits {

// Counts the forks that led to this process.
int fork_generation();

// One lock for the whole process. fork() waits until the lock is free, so hold it only briefly.
std::mutex& fork_safe_mutex();

}  // namespace samebits
