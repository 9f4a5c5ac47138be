// The avxvnni backend's own sources, with SIMDe in place of the two instructions that AVX2 lacks.
#define SAMEBITS_ISA emulated_avxvnni
#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>

// SIMDe knows them by their AVX-512 names; only the encoding differs.
// NOLINTBEGIN(bugprone-reserved-identifier)
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
// NOLINTEND(bugprone-reserved-identifier)

#include "samebits/simd/x86/avxvnni_products.h"
// The kernels come after the vector types that they are written on.
#include "samebits/kernels/matmul/int8_product.h"
#include "samebits/kernels/table.h"

namespace samebits::SAMEBITS_ISA {

extern constinit const Kernels kTable = make_table("avxvnni-emulated");

}  // namespace samebits::SAMEBITS_ISA
