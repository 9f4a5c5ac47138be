#define SAMEBITS_ISA neon
#include "samebits/simd/arm/neon_products.h"
// The kernels come after the vector types that they are written on.
#include "samebits/kernels/matmul/int8_product.h"
#include "samebits/kernels/table.h"

namespace samebits::SAMEBITS_ISA {

extern constinit const Kernels kTable = make_table("neon");

}  // namespace samebits::SAMEBITS_ISA
