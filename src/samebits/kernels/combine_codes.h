// Sums and products of quantized tensors.
#pragma once
#include "samebits/kernels/quantize.h"

namespace samebits::SAMEBITS_ISA {

[[gnu::flatten]] inline void combine_codes(const CodePairs& pairs) {
  const CodePairs job = pairs;
  const Requantize requantize(job.range);
  const auto centred = [](const CodeOperand& operand, auto at) {
    const auto codes =
        operand.step == 0 ? filled(at, splat(int32_t{*operand.codes})) : at.read(operand.codes);
    return to_float(codes) - splat(operand.zero_point);
  };
  if (job.is_product) {
    for_each_vector(job.count, [&](auto at) {
      at.write(job.output,
               requantize(centred(job.a, at) * centred(job.b, at), splat(job.a.multiplier)));
    });
    return;
  }
  requantize.store_run(job.count, splat(1.0F), job.output, [&](auto at) {
    return centred(job.a, at) * splat(job.a.multiplier) +
           centred(job.b, at) * splat(job.b.multiplier);
  });
}

}  // namespace samebits::SAMEBITS_ISA
