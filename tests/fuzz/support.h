// What the fuzzers share.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string_view>

#include "samebits/base/error.h"
#include "samebits/kernels/backends.h"
#include "samebits/ops/context.h"

namespace samebits {

// libFuzzer calls it before the first input. Low limits keep every input quick.
// NOLINTNEXTLINE(misc-definitions-in-headers)
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  setenv("SAMEBITS_MEMORY_MB", "8", 0);
  setenv("SAMEBITS_MAX_ITERATIONS", "50", 0);
  return 0;
}

inline const Context& fuzzing_context() {
  static ThreadPool pool(1);
  static const Context context{default_backend(), pool};
  return context;
}

// A file in memory that holds these bytes, until the next call.
inline std::filesystem::path as_file(std::string_view bytes) {
  static const int descriptor = memfd_create("input", 0);
  if (ftruncate(descriptor, 0) != 0 ||
      pwrite(descriptor, bytes.data(), bytes.size(), 0) != std::ssize(bytes)) {
    std::abort();
  }
  return concat("/proc/self/fd/", descriptor);
}

// An input may be refused with one of samebits's errors. Any other ending is a finding.
template <typename Body>
void may_refuse(Body body) {
  try {
    body();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace samebits
