#include "samebits/base/thread_pool.h"

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfloat>
#include <latch>
#include <thread>

#include "samebits/base/cpu.h"
#include "support.h"

namespace samebits {

namespace {

int64_t sum_of_indices(ThreadPool& pool, int64_t count) {
  std::atomic<int64_t> sum = 0;
  pool.run(count, [&](int64_t index) { sum += index; });
  return sum;
}

TEST(ThreadPool, RunsEveryTaskExactlyOnce) {
  ThreadPool pool(5);
  for (int64_t count = 0; count < 2000; ++count) {
    ASSERT_EQ(sum_of_indices(pool, count % 23), count % 23 * (count % 23 - 1) / 2);
  }
}

TEST(ThreadPool, RethrowsTheFirstTasksError) {
  ThreadPool pool(5);
  try {
    pool.run(100, [](int64_t index) {
      if (index >= 7) {
        throw ValueError("task ", index);
      }
    });
    FAIL();
  } catch (const ValueError& error) {
    EXPECT_STREQ(error.what(), "task 7");
  }
  EXPECT_EQ(sum_of_indices(pool, 10), 45);
}

TEST(ThreadPool, StartsNoTaskAfterAnError) {
  ThreadPool pool(3);
  std::atomic<int64_t> started = 0;
  const auto fail = [&](int64_t index) {
    ++started;
    throw ValueError("task ", index);
  };
  EXPECT_THROW(pool.run(1000, fail), ValueError);
  EXPECT_LE(started, pool.threads());
}

TEST(ThreadPool, ServesNestedAndConcurrentCallers) {
  ThreadPool pool(3);
  std::atomic<int64_t> total = 0;
  const auto work = [&] { pool.run(50, [&](int64_t) { total += sum_of_indices(pool, 10); }); };
  std::thread other(work);
  work();
  other.join();
  EXPECT_EQ(total, 2 * 50 * 45);
}

TEST(Fork, GivesTheChildWorkersOfItsOwnEvenIfThePoolWasBusy) {
  ThreadPool pool(2);
  int status = -1;
  pool.run(2, [&](int64_t index) {
    if (index > 0) {
      return;
    }
    const pid_t child = fork();
    if (child == 0) {
      // Neither task ends unless both run at once.
      alarm(60);
      std::latch both(2);
      pool.run(2, [&](int64_t) { both.arrive_and_wait(); });
      _exit(0);
    }
    waitpid(child, &status, 0);
  });
  EXPECT_EQ(status, 0);
}

TEST(Fork, LeavesAnIdlePoolUsable) {
  ThreadPool pool(3);
  sum_of_indices(pool, 10);
  const pid_t child = fork();
  if (child == 0) {
    _exit(sum_of_indices(pool, 10) == 45 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Cpu, CountsOnlyTheAffinityMask) {
  int counted = 0;
  std::thread([&] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof(one), &one);
    counted = available_cpus();
  }).join();
  EXPECT_EQ(counted, 1);
}

TEST(Cpu, ReadsTheTightestQuotaOfAVersion2Group) {
  const ScratchFolder root;
  root.write("proc/self/cgroup", "0::/pods/mine\n");
  root.write("sys/fs/cgroup/pods/mine/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
  root.write("sys/fs/cgroup/pods/cpu.max", "150000 100000\n");
  root.write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), 2);
}

TEST(Cpu, ReadsAContainersMemoryInEitherVersion) {
  const ScratchFolder root;
  root.write("proc/self/cgroup", "4:memory:/docker/1\n0::/pods/mine\n");
  root.write("sys/fs/cgroup/pods/mine/memory.max", "max\n");
  EXPECT_GT(available_memory(root.path()), 5000000);
  root.write("sys/fs/cgroup/pods/memory.max", "5000000\n");
  EXPECT_EQ(available_memory(root.path()), 5000000);
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000000\n");
  EXPECT_EQ(available_memory(root.path()), 4000000);
}

TEST(Cpu, ReadsAVersion1QuotaMountedAtTheContainersRoot) {
  const ScratchFolder root;
  root.write("proc/self/cgroup", "5:cpuset:/docker/1\n4:cpu,cpuacct:/docker/1\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  EXPECT_EQ(cpu_quota(root.path()), 2);
}
}  // namespace

}  // namespace samebits
