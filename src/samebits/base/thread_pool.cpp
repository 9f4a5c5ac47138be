#include "samebits/base/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "samebits/base/checked.h"
#include "samebits/base/cpu.h"
#include "samebits/base/float_mode.h"
#include "samebits/base/fork.h"
#include "samebits/base/interrupt.h"
#include "samebits/base/limits.h"

namespace samebits {

namespace {

constexpr std::chrono::microseconds kSpinTime{300};
constexpr size_t kCacheLine = 64;
constexpr int kSpinsPerYield = 64;
constexpr int64_t kMinTaskCost = 16384;
// Nothing interrupts a task, so none may take long.
constexpr int64_t kMaxTaskCost = int64_t{1} << 25;
constexpr int64_t kTasksPerThread = 4;

thread_local ThreadLender own_lender;
thread_local JobLog* own_log = nullptr;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

// Yields now and then, so that a thread with real work gets the core when there are too few.
template <typename Condition>
bool spin_until(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kSpinsPerYield; ++spin) {
      if (condition()) {
        return true;
      }
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

void run_logged(JobLog& log, int64_t count, FunctionRef<void(int64_t)> task) {
  std::vector<double> seconds;
  for (int64_t index = 0; index < count; ++index) {
    const auto start = std::chrono::steady_clock::now();
    task(index);
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  log.jobs.push_back(std::move(seconds));
}

}  // namespace

// A condition variable whose waiters spin before they sleep. While they are still spinning, ring()
// costs no system call.
class Bell {
 public:
  template <typename Condition>
  void wait(Condition condition) {
    if (spin_until(condition)) {
      return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, condition);
    --sleepers_;
  }

  void ring() {
    if (sleepers_ > 0) {
      const std::lock_guard lock(mutex_);
      changed_.notify_all();
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_ = 0;
};

class ThreadPool::Crew {
 public:
  explicit Crew(int workers) : shares_(workers + 1) {
    workers_.reserve(workers);
    try {
      for (int i = 0; i < workers; ++i) {
        workers_.emplace_back([this, i] { serve(i + 1); });
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The system allows no more threads. Fewer give the same bits.
    }
  }

  ~Crew() {
    stopping_ = true;
    work_bell_.ring();
    for (std::thread& worker : workers_) {
      worker.join();
    }
  }

  bool predates_fork() const { return generation_ != fork_generation(); }

  // `borrowed` of the lender's threads take part too.
  std::exception_ptr run(int64_t count, const FunctionRef<void(int64_t)>& task, int borrowed = 0) {
    task_ = &task;
    count_ = count;
    failed_index_ = count;
    unfinished_ = count;
    for (size_t share = 0; share < shares_.size(); ++share) {
      shares_[share].unclaimed = end_of(share) - start_of(share);
    }
    ++jobs_;
    work_bell_.ring();
    if (borrowed > 0) {
      const auto help = [](void* crew) {
        const StandardFloatMode mode;
        static_cast<Crew*>(crew)->drain(0);
      };
      own_lender.run(help, this, borrowed, 0);
    }
    drain(0);
    done_bell_.wait([this] { return unfinished_ == 0; });
    return std::exchange(failure_, nullptr);
  }

 private:
  // Each thread starts with the same part of every job, and so with the rows or weights that its
  // cache holds from the last one.
  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> unclaimed = 0;
  };

  int64_t start_of(size_t share) const {
    return ceil_div(count_ * static_cast<int64_t>(share), std::ssize(shares_));
  }
  int64_t end_of(size_t share) const { return start_of(share + 1); }

  void serve(size_t share) {
    const StandardFloatMode mode;
    for (uint64_t seen = 0; !stopping_;) {
      work_bell_.wait([&] { return jobs_ != seen || stopping_; });
      seen = jobs_;
      drain(share);
    }
  }

  // Runs the tasks of one share, and then what is left of the others. task_ and count_ are read
  // only after a claim, when run() is sure to be waiting for that task.
  void drain(size_t own) {
    int64_t done = 0;
    for (size_t step = 0; step < shares_.size(); ++step) {
      const size_t share = (own + step) % shares_.size();
      std::atomic<int64_t>& unclaimed = shares_[share].unclaimed;
      for (int64_t left = unclaimed; left > 0; left = unclaimed) {
        if (unclaimed.compare_exchange_weak(left, left - 1)) {
          execute(end_of(share) - left);
          ++done;
        }
      }
    }
    if (done > 0 && unfinished_.fetch_sub(done) == done) {
      done_bell_.ring();
    }
  }

  void execute(int64_t index) {
    if (index > failed_index_) {
      return;
    }
    try {
      poll_interrupt();
      (*task_)(index);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      if (index < failed_index_) {
        failure_ = std::current_exception();
        failed_index_ = index;
      }
    }
  }

  const int generation_ = fork_generation();
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const FunctionRef<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<uint64_t> jobs_ = 0;
  alignas(kCacheLine) std::atomic<int64_t> unfinished_ = 0;
  alignas(kCacheLine) std::atomic<bool> stopping_ = false;
  Bell work_bell_;
  Bell done_bell_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::atomic<int64_t> failed_index_ = 0;  // count_ while no task has failed
};

int default_thread_count() {
  const auto given = static_cast<int>(number_from_environment("SAMEBITS_THREADS", kMaxThreads));
  return given > 0 ? given : std::min(available_cpus(), kMaxThreads);
}

BorrowingScope::BorrowingScope(const ThreadLender& lender)
    : former_(std::exchange(own_lender, lender)) {}

BorrowingScope::~BorrowingScope() { own_lender = former_; }

JobLog::JobLog() : former_(std::exchange(own_log, this)) {}

JobLog::~JobLog() { own_log = former_; }

ThreadPool::ThreadPool(int64_t threads) : threads_(static_cast<int>(threads)) {
  if (threads < 1 || threads > kMaxThreads) {
    throw ValueError("threads is ", threads, "; it must be from 1 to ", kMaxThreads);
  }
}

ThreadPool::~ThreadPool() { abandon_crew_after_fork(); }

void ThreadPool::abandon_crew_after_fork() {
  if (crew_ && crew_->predates_fork()) {
    // In a forked child the crew's threads are gone and its locks may be held, so it is leaked.
    [[maybe_unused]] const Crew* leaked = crew_.release();
  }
}

ThreadPool::Crew& ThreadPool::crew() {
  abandon_crew_after_fork();
  if (!crew_) {
    crew_ = std::make_unique<Crew>(threads_ - 1);
  }
  return *crew_;
}

void ThreadPool::run(int64_t count, FunctionRef<void(int64_t)> task) {
  const StandardFloatMode mode;
  const int generation = fork_generation();
  if (count <= 1 || threads_ == 1 || busy_in_.exchange(generation) == generation) {
    for (int64_t index = 0; index < count; ++index) {
      poll_interrupt();
      task(index);
    }
    return;
  }
  std::exception_ptr failure;
  try {
    if (own_log != nullptr) {
      run_logged(*own_log, count, task);
      busy_in_ = kIdle;
      return;
    }
    const bool borrows = own_lender.run != nullptr && own_lender.threads() == threads_;
    failure = borrows ? Crew(0).run(count, task, threads_) : crew().run(count, task);
  } catch (...) {
    failure = std::current_exception();
  }
  busy_in_ = kIdle;
  if (failure) {
    std::rethrow_exception(failure);
  }
}

void ThreadPool::for_ranges(int64_t count, int64_t item_cost,
                            FunctionRef<void(int64_t, int64_t)> body) {
  if (count <= 0) {
    return;
  }
  const int64_t most_tasks = threads_ == 1 ? 1 : threads_ * kTasksPerThread;
  const int64_t cost = std::max<int64_t>(item_cost, 1);
  const int64_t items = std::clamp(ceil_div(count, most_tasks), ceil_div(kMinTaskCost, cost),
                                   ceil_div(kMaxTaskCost, cost));
  run(ceil_div(count, items),
      [&](int64_t task) { body(task * items, std::min(count, (task + 1) * items)); });
}

}  // namespace samebits
