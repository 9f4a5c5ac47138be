// Runs numbered tasks on a fixed set of threads.
//
// No result may depend on which thread ran a task, or on how many there were. The pool relies on
// that: when it is already busy, the caller simply runs its tasks alone. Workers start on first
// use, inherit the caller's affinity and are never pinned; they spin briefly between jobs and then
// sleep. A forked child starts workers of its own.
#pragma once
#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "samebits/base/function_ref.h"

namespace samebits {

inline constexpr int kMaxThreads = 1024;

// SAMEBITS_THREADS if it is set, else the CPUs that the process may use.
int default_thread_count();

// The threads of an OpenMP runtime that the process has anyway, such as PyTorch's. They spin for
// milliseconds after each job, and so would take the cores from a pool's own workers.
struct ThreadLender {
  // GOMP_parallel and omp_get_max_threads.
  void (*run)(void (*body)(void*), void* argument, unsigned threads, unsigned flags) = nullptr;
  int (*threads)() = nullptr;
};

// While it exists, the jobs of its thread run on the lender's threads, if those are as many as the
// pool's.
class BorrowingScope {
 public:
  explicit BorrowingScope(const ThreadLender& lender);
  ~BorrowingScope();
  BorrowingScope(const BorrowingScope&) = delete;
  BorrowingScope& operator=(const BorrowingScope&) = delete;

 private:
  ThreadLender former_;
};

// While it exists, its thread runs alone the jobs that it would share, and times their tasks. That
// shows how a run would spread over cores that the machine does not have.
class JobLog {
 public:
  JobLog();
  ~JobLog();
  JobLog(const JobLog&) = delete;
  JobLog& operator=(const JobLog&) = delete;

  // Each task's seconds, for each job. A job ends in a barrier.
  std::vector<std::vector<double>> jobs;

 private:
  JobLog* former_;
};

class ThreadPool {
 public:
  explicit ThreadPool(int64_t threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return threads_; }

  // Calls task(0) ... task(count - 1). If tasks throw, the lowest-numbered one's exception is
  // rethrown, so that even an error message does not depend on the threads.
  void run(int64_t count, FunctionRef<void(int64_t)> task);

  // Calls body(begin, end) on ranges that cover [0, count). `item_cost` is the work for one item,
  // in elements; a job too small to repay waking a worker stays on the caller.
  void for_ranges(int64_t count, int64_t item_cost, FunctionRef<void(int64_t, int64_t)> body);

 private:
  class Crew;
  static constexpr int kIdle = -1;

  Crew& crew();
  void abandon_crew_after_fork();

  int threads_;
  // The fork_generation() of the running job, so that a child can tell a job of its parent's.
  std::atomic<int> busy_in_ = kIdle;
  std::unique_ptr<Crew> crew_;
};

}  // namespace samebits
