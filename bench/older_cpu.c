// Hides instruction sets from a whole process, so that samebits and its peers all choose the
// kernels of an older CPU. It is preloaded, and has Linux trap the instruction cpuid.
// Without KEEPS_AVX512 the process sees Zen 3's instruction sets, and with it Skylake's.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { kFeatureLeaf = 7 };
// In leaf 7, subleaf 0: AVX-512 F, DQ, CD, BW and VL; then AVX-512's later parts, and AMX.
static const unsigned kSkylakeInEbx = 1U << 16 | 1U << 17 | 1U << 28 | 1U << 30 | 1U << 31;
static const unsigned kLaterInEbx = 1U << 21;
static const unsigned kLaterInEcx = 1U << 1 | 1U << 6 | 1U << 8 | 1U << 11 | 1U << 12 | 1U << 14;
static const unsigned kLaterInEdx = 1U << 8 | 0xFU << 22;

static long allow_cpuid(int is_allowed) {
  return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed);
}

static void answer(int number, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  if (info->si_code != SI_KERNEL || memcmp((const void*)registers[REG_RIP], "\x0F\xA2", 2) != 0) {
    signal(number, SIG_DFL);
    return;
  }
  const unsigned leaf = registers[REG_RAX];
  const unsigned subleaf = registers[REG_RCX];
  unsigned a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(0);
  if (leaf == kFeatureLeaf && subleaf == 0) {
    b &= ~(kLaterInEbx | (KEEPS_AVX512 ? 0 : kSkylakeInEbx));
    c &= ~kLaterInEcx;
    d &= ~kLaterInEdx;
  } else if (leaf == kFeatureLeaf) {
    a = b = c = d = 0;  // AVX-VNNI, bfloat16 and AVX10 are in these
  }
  registers[REG_RAX] = a;
  registers[REG_RBX] = b;
  registers[REG_RCX] = c;
  registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
  const struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
  if (sigaction(SIGSEGV, &action, NULL) != 0 || allow_cpuid(0) != 0) {
    perror("this CPU or kernel cannot hide instruction sets");
    _exit(1);
  }
}
