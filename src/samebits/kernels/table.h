// Makes a backend's table. An instruction set's entry file includes its vector types, its int8
// product, and then this header. It may replace any of the table's entries afterwards.
#pragma once
#include "samebits/kernels/attention.h"
#include "samebits/kernels/bags.h"
#include "samebits/kernels/combine_codes.h"
#include "samebits/kernels/depthwise.h"
#include "samebits/kernels/elementwise.h"
#include "samebits/kernels/hadamard.h"
#include "samebits/kernels/integer_attention.h"
#include "samebits/kernels/matmul/block_product.h"
#include "samebits/kernels/matmul/dynamic_rows.h"
#include "samebits/kernels/matmul/float_product.h"
#include "samebits/kernels/matmul/packing.h"
#include "samebits/kernels/matmul/trellis_product.h"
#include "samebits/kernels/paged_attention.h"
#include "samebits/kernels/pools.h"
#include "samebits/kernels/quantize.h"
#include "samebits/kernels/range_search.h"
#include "samebits/kernels/rounding.h"
#include "samebits/kernels/rows.h"
#include "samebits/kernels/training.h"
#include "samebits/kernels/winograd.h"

namespace samebits::SAMEBITS_ISA {

constexpr Kernels make_table(const char* name) {
  return {
      name,
      kNarrowSumsAre16Bits,
#define SAMEBITS_KERNEL(kernel, ...) kernel,
#include "samebits/kernels/kernel_list.h"
#undef SAMEBITS_KERNEL
  };
}

}  // namespace samebits::SAMEBITS_ISA
