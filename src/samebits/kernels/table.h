// Lists every kernel. An instruction set's entry file includes its vector types, its int8 product,
// and then this.
#pragma once
#include "samebits/kernels/attention.h"
#include "samebits/kernels/bags.h"
#include "samebits/kernels/combine_codes.h"
#include "samebits/kernels/depthwise.h"
#include "samebits/kernels/elementwise.h"
#include "samebits/kernels/matmul/dynamic_rows.h"
#include "samebits/kernels/matmul/float_product.h"
#include "samebits/kernels/matmul/int4_product.h"
#include "samebits/kernels/pools.h"
#include "samebits/kernels/quantize.h"
#include "samebits/kernels/range_search.h"
#include "samebits/kernels/rows.h"
#include "samebits/kernels/training.h"

namespace samebits::SAMEBITS_ISA {

constexpr Kernels make_table(const char* name,
                             decltype(Kernels::offset_panel) offset_panel = nullptr) {
  return {
      .name = name,

      .float_product = float_product,
      .int8_product = int8_product,
      .quantize_row = quantize_row,
      .quantize_rows = quantize_rows,
      .offset_panel = offset_panel,
      .quantize_groups = quantize_groups,
      .int4_product = int4_product,
      .float_depthwise = float_depthwise,
      .code_depthwise = code_depthwise,
      .max_floats = max_floats,
      .max_codes = max_codes,
      .average_floats = average_floats,
      .average_codes = average_codes,
      .combine_codes = combine_codes,
      .attention = attention,
      .softmax = softmax,
      .layer_norm = layer_norm,
      .rms_norm = rms_norm,
      .rotate = rotate,
      .sum = sum,
      .unary = unary,
      .binary = binary,
      .quantize = quantize,
      .dequantize = dequantize,
      .widen_range = widen_range,
      .range_costs = range_costs,
      .fit_grid = fit_grid,
      .sum_bags = sum_bags,
      .dither = dither,
      .add_scaled_sums = add_scaled_sums,
      .transpose_floats = transpose_floats,
      .int8_peak = int8_peak,

  };
}

}  // namespace samebits::SAMEBITS_ISA
