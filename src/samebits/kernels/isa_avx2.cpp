#define SAMEBITS_ISA avx2
#include "samebits/simd/avx2_products.h"
// The kernels come after the vector types that they are written on.
#include "samebits/kernels/avx2_spills.h"
#include "samebits/kernels/avx2_words.h"
#include "samebits/kernels/table.h"

namespace samebits::SAMEBITS_ISA {

extern constinit const Kernels kTable = make_table("avx2", transpose_code_pairs, widen_codes);

}  // namespace samebits::SAMEBITS_ISA
