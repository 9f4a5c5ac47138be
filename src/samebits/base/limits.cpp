#include "samebits/base/limits.h"

#include <charconv>
#include <cstdlib>
#include <string_view>

#include "samebits/base/cpu.h"
#include "samebits/base/error.h"

namespace samebits {

int64_t memory_limit() {
  constexpr int64_t kMegabyte = 1'000'000;
  static const int64_t limit = [] {
    const int64_t given = number_from_environment("SAMEBITS_MEMORY_MB", INT32_MAX);
    return given > 0 ? given * kMegabyte : available_memory();
  }();
  return limit;
}

int64_t iteration_limit() {
  constexpr int64_t kUsual = 1'000'000;
  static const int64_t given = number_from_environment("SAMEBITS_MAX_ITERATIONS", INT64_MAX);
  return given > 0 ? given : kUsual;
}

int64_t number_from_environment(const char* name, int64_t largest) {
  const char* variable = std::getenv(name);
  if (variable == nullptr || *variable == '\0') {
    return 0;
  }
  const std::string_view text = variable;
  int64_t number = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  if (end != text.data() + text.size() || number < 1 || number > largest) {
    throw ValueError(name, " is '", text, "'; it must be a whole number from 1 to ", largest);
  }
  return number;
}

}  // namespace samebits
