// Where an operator runs. Neither member can change its result.
#pragma once
#include "samebits/base/thread_pool.h"
#include "samebits/kernels/kernels.h"

namespace samebits {

struct Context {
  const Kernels& kernels;
  ThreadPool& pool;
};

}  // namespace samebits
