#define SAMEBITS_ISA portable
#include "samebits/simd/portable.h"
// The kernels come after the vector types that they are written on.
#include "samebits/kernels/matmul/int8_product.h"
#include "samebits/kernels/table.h"

namespace samebits::SAMEBITS_ISA {

extern constinit const Kernels kTable = make_table("portable");

}  // namespace samebits::SAMEBITS_ISA
