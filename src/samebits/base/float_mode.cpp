#include "samebits/base/float_mode.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace samebits {

namespace {

#if defined(__x86_64__)
// MXCSR: every exception masked, round to nearest, FTZ and DAZ clear.
constexpr uint64_t kStandardMode = 0x1F80;
uint64_t read_mode() { return _mm_getcsr(); }
void write_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
// FPCR: no traps, round to nearest, FZ and DN clear.
constexpr uint64_t kStandardMode = 0;
uint64_t read_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "samebits can set the floating-point mode only on x86-64 and AArch64"
#endif

}  // namespace

StandardFloatMode::StandardFloatMode() : saved_(read_mode()) { write_mode(kStandardMode); }

StandardFloatMode::~StandardFloatMode() { write_mode(saved_); }

}  // namespace samebits
