// Linking this file adds the emulated backend to the list.
#include "samebits/base/cpu.h"
#include "samebits/kernels/backends.h"

namespace samebits::emulated_avx512vnni {

extern const Kernels kTable;

[[gnu::constructor]] static void register_backend() {
  usable_backends();  // detects the CPU
  if (cpu_has_avx2()) {
    add_backend(kTable);
  }
}

}  // namespace samebits::emulated_avx512vnni
