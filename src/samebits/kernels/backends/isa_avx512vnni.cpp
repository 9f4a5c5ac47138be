#define SAMEBITS_ISA avx512vnni
#include <immintrin.h>
// The vector types come after the intrinsics,
#include "samebits/simd/x86/avx512vnni_products.h"
// and the kernels after the vector types.
#include "samebits/kernels/matmul/int8_product.h"
#include "samebits/kernels/table.h"
#include "samebits/kernels/wide_depthwise.h"

namespace samebits::SAMEBITS_ISA {

extern constinit const Kernels kTable = with_wide_depthwise(make_table("avx512vnni"));

}  // namespace samebits::SAMEBITS_ISA
