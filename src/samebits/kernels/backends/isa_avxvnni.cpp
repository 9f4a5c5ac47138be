#define SAMEBITS_ISA avxvnni
#include "samebits/simd/x86/avxvnni_products.h"
// The kernels come after the vector types that they are written on.
#include "samebits/kernels/matmul/int8_product.h"
#include "samebits/kernels/table.h"

namespace samebits::SAMEBITS_ISA {

extern constinit const Kernels kTable = make_table("avxvnni");

}  // namespace samebits::SAMEBITS_ISA
