#define SAMEBITS_ISA neoni8mm
#include "samebits/simd/arm/neoni8mm_products.h"
// The kernels come after the vector types that they are written on.
#include "samebits/kernels/matmul/i8mm_int8_product.h"
#include "samebits/kernels/table.h"

namespace samebits::SAMEBITS_ISA {

extern constinit const Kernels kTable = make_table("neoni8mm");

}  // namespace samebits::SAMEBITS_ISA
