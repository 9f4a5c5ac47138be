#include "samebits/base/cpu.h"

#include <sched.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif
#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <sstream>
#include <thread>
#include <vector>

#include "samebits/base/checked.h"

namespace samebits {

namespace {

namespace fs = std::filesystem;

// The folders of the control groups, of version 1 or 2, whose limits apply to this process.
std::vector<fs::path> control_groups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    std::istringstream fields(line);
    std::string hierarchy;
    std::string controllers;
    std::string path;
    std::getline(fields, hierarchy, ':');
    std::getline(fields, controllers, ':');
    std::getline(fields, path);
    if (!controllers.empty() &&
        concat(',', controllers, ',').find(concat(',', controller, ',')) == std::string::npos) {
      continue;
    }
    // A parent's limit applies too, and a container may see its own group as the mount's root.
    const fs::path mount = root / "sys/fs/cgroup" / (controllers.empty() ? "" : controller);
    for (fs::path group = fs::path(path).relative_path(); !group.empty();
         group = group.parent_path()) {
      folders.push_back(mount / group);
    }
    folders.push_back(mount);
  }
  return folders;
}

int affinity_count() {
#ifdef __linux__
  // Room for 8192 CPUs: the kernel refuses a mask that is smaller than its own.
  std::array<cpu_set_t, 8> mask{};
  if (sched_getaffinity(0, sizeof(mask), mask.data()) == 0) {
    return CPU_COUNT_S(sizeof(mask), mask.data());
  }
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

}  // namespace

#if defined(__x86_64__)

bool cpu_has_avx2() {
  // clang 14's builtin does not know F16C.
  std::array<unsigned, 4> words{};
  const bool has_f16c = __get_cpuid(1, words.data(), &words[1], &words[2], &words[3]) != 0 &&
                        (words[2] & bit_F16C) != 0;
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool cpu_has_avxvnni() {
  // clang 14's builtin does not know AVX-VNNI. Subleaf 0 says how many subleaves there are.
  constexpr unsigned kFeatureLeaf = 7;
  const auto eax_of = [](unsigned subleaf) {
    std::array<unsigned, 4> words{};
    __get_cpuid_count(kFeatureLeaf, subleaf, words.data(), &words[1], &words[2], &words[3]);
    return words[0];
  };
  return cpu_has_avx2() && eax_of(0) >= 1 && (eax_of(1) & bit_AVXVNNI) != 0;
}

bool cpu_has_avx512() {
  return cpu_has_avx2() && __builtin_cpu_supports("avx512f") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}

bool cpu_has_avx512vnni() { return cpu_has_avx512() && __builtin_cpu_supports("avx512vnni"); }

std::string cpu_name() {
  constexpr unsigned kFirstBrandLeaf = 0x80000002;
  std::string name;
  for (unsigned leaf = kFirstBrandLeaf; leaf < kFirstBrandLeaf + 3; ++leaf) {
    std::array<unsigned, 4> words{};
    if (__get_cpuid(leaf, words.data(), &words[1], &words[2], &words[3]) == 0) {
      return "x86-64";
    }
    const auto* text = reinterpret_cast<const char*>(words.data());
    name.append(text, strnlen(text, sizeof(words)));
  }
  name.erase(name.find_last_not_of(' ') + 1);
  name.erase(0, name.find_first_not_of(' '));
  return name;
}

#elif defined(__aarch64__)

#if defined(__APPLE__)
namespace {

bool has_feature(const char* name) {
  int present = 0;
  size_t size = sizeof(present);
  return sysctlbyname(name, &present, &size, nullptr, 0) == 0 && present != 0;
}

}  // namespace

bool cpu_has_neondot() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
bool cpu_has_neoni8mm() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#elif defined(__linux__)
bool cpu_has_neondot() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
bool cpu_has_neoni8mm() { return (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0; }
#else
bool cpu_has_neondot() { return false; }
bool cpu_has_neoni8mm() { return false; }
#endif

std::string cpu_name() { return "AArch64"; }

#endif

std::optional<int> cpu_quota(const fs::path& root) {
  std::optional<int> tightest;
  for (const fs::path& group : control_groups(root, "cpu")) {
    int64_t quota = 0;
    int64_t period = 0;
    // "max" in version 2 fails to parse and -1 in version 1 is negative: both mean no limit.
    if (std::ifstream unified(group / "cpu.max"); unified) {
      unified >> quota >> period;
    } else {
      std::ifstream(group / "cpu.cfs_quota_us") >> quota;
      std::ifstream(group / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) {
      tightest = std::min<int64_t>(ceil_div(quota, period), tightest.value_or(INT32_MAX));
    }
  }
  return tightest;
}

int64_t available_memory(const fs::path& root) {
  int64_t tightest = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& group : control_groups(root, "memory")) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      if (int64_t limit = 0; std::ifstream(group / name) >> limit && limit > 0) {
        tightest = std::min(tightest, limit);
      }
    }
  }
  return tightest;
}

int available_cpus() {
  const int allowed = std::max(affinity_count(), 1);
  return std::min(allowed, cpu_quota().value_or(allowed));
}

}  // namespace samebits
