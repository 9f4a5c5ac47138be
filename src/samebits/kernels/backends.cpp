#include "samebits/kernels/backends.h"

#include <cstdlib>

#include "samebits/base/cpu.h"
#include "samebits/base/error.h"

namespace samebits {

namespace portable {
extern const Kernels kTable;
}
namespace avx2 {
extern const Kernels kTable;
}
namespace avxvnni {
extern const Kernels kTable;
}
namespace avx512 {
extern const Kernels kTable;
}
namespace avx512vnni {
extern const Kernels kTable;
}
namespace neon {
extern const Kernels kTable;
}
namespace neoni8mm {
extern const Kernels kTable;
}
namespace neondot {
extern const Kernels kTable;
}

namespace {

std::vector<const Kernels*> detect_backends() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (cpu_has_avx512vnni()) {
    found.push_back(&avx512vnni::kTable);
  }
  if (cpu_has_avxvnni()) {
    found.push_back(&avxvnni::kTable);
  }
  if (cpu_has_avx512()) {
    found.push_back(&avx512::kTable);
  }
  if (cpu_has_avx2()) {
    found.push_back(&avx2::kTable);
  }
#elif defined(__aarch64__)
  if (cpu_has_neoni8mm()) {
    found.push_back(&neoni8mm::kTable);
  }
  if (cpu_has_neondot()) {
    found.push_back(&neondot::kTable);
  }
  found.push_back(&neon::kTable);
#endif
  found.push_back(&portable::kTable);
  return found;
}

std::vector<const Kernels*>& backend_list() {
  static std::vector<const Kernels*> list = detect_backends();
  return list;
}

const Kernels& find_named(std::string_view name, const char* source) {
  std::vector<const char*> names;
  for (const Kernels* kernels : backend_list()) {
    if (name == kernels->name) {
      return *kernels;
    }
    names.push_back(kernels->name);
  }
  throw ValueError(source, " is '", name,
                   "', which is unknown or needs another CPU; usable here: ", join(names));
}

}  // namespace

std::vector<const Kernels*> usable_backends() { return backend_list(); }

const Kernels& find_backend(std::string_view name) { return find_named(name, "backend"); }

const Kernels& default_backend() {
  const char* name = std::getenv("SAMEBITS_BACKEND");
  return name == nullptr || *name == '\0' ? *backend_list().front()
                                          : find_named(name, "SAMEBITS_BACKEND");
}

void add_backend(const Kernels& kernels) { backend_list().push_back(&kernels); }

}  // namespace samebits
