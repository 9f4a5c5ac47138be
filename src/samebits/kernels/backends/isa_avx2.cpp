#define SAMEBITS_ISA avx2
#include "samebits/simd/x86/avx2_products.h"
// The kernels come after the vector types that they are written on.
#include "samebits/kernels/matmul/chain_int8_product.h"
#include "samebits/kernels/table.h"

namespace samebits::SAMEBITS_ISA {

extern constinit const Kernels kTable = make_table("avx2");

}  // namespace samebits::SAMEBITS_ISA
