#define SAMEBITS_ISA avx512
#include <immintrin.h>
// The vector types come after the intrinsics,
#include "samebits/simd/x86/avx512_products.h"
// and the kernels after the vector types.
#include "samebits/kernels/matmul/chain_int8_product.h"
#include "samebits/kernels/table.h"
#include "samebits/kernels/wide_depthwise.h"

namespace samebits::SAMEBITS_ISA {

extern constinit const Kernels kTable = with_wide_depthwise(make_table("avx512"));

}  // namespace samebits::SAMEBITS_ISA
