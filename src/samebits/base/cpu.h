// What this CPU can execute, and how much of the machine this process may use.
#pragma once
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace samebits {

#if defined(__x86_64__)
// Each check also requires FMA, F16C, and an operating system that saves the vector registers.
bool cpu_has_avx2();
bool cpu_has_avxvnni();
bool cpu_has_avx512();
bool cpu_has_avx512vnni();
#elif defined(__aarch64__)
// NEON itself is part of every AArch64 platform's ABI.
bool cpu_has_neondot();
bool cpu_has_neoni8mm();
#endif

std::string cpu_name();

// The tightest CPU quota of the process's control groups, version 1 or 2, in whole CPUs rounded
// up. `root` stands for "/", so that a test can describe a container.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

// The number of CPUs in the process's affinity mask, capped by cpu_quota().
int available_cpus();

// The machine's memory in bytes, capped by the limits of the process's control groups.
int64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace samebits
