// Linking this file adds the emulated backends to the list.
#include "samebits/base/cpu.h"
#include "samebits/kernels/backends.h"

namespace samebits {

namespace emulated_avx512vnni {
extern const Kernels kTable;
}
namespace emulated_avxvnni {
extern const Kernels kTable;
}

namespace {

[[gnu::constructor]] void register_backends() {
  usable_backends();  // detects the CPU
  if (cpu_has_avx2()) {
    add_backend(emulated_avx512vnni::kTable);
    add_backend(emulated_avxvnni::kTable);
  }
}

}  // namespace

}  // namespace samebits
