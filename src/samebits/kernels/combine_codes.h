// Sums and products of quantized tensors.
#pragma once
#include "samebits/kernels/quantize.h"

namespace samebits::SAMEBITS_ISA {

[[gnu::flatten]] inline void combine_codes(const CodePairs& pairs) {
  const CodePairs job = pairs;
  const Requantize requantize(job.range);
  const auto centred = [](const CodeOperand& operand, auto at) {
    const I32 codes = operand.step == 0 ? splat(int32_t{*operand.codes}) : at.read(operand.codes);
    return to_float(codes) - splat(operand.zero_point);
  };
  if (job.is_product) {
    for_each_vector(job.count, [&](auto at) {
      at.write(job.output,
               requantize(centred(job.a, at) * centred(job.b, at), splat(job.a.multiplier)));
    });
    return;
  }
  const auto sum_at = [&](auto at) {
    return centred(job.a, at) * splat(job.a.multiplier) +
           centred(job.b, at) * splat(job.b.multiplier);
  };
  int64_t done = 0;
  for (constexpr int64_t kPair = int64_t{2} * kLanes; done + kPair <= job.count; done += kPair) {
    requantize.store_pair(sum_at(WholeVector{done}), sum_at(WholeVector{done + kLanes}),
                          splat(1.0F), job.output + done);
  }
  for (; done < job.count; done += kLanes) {
    const PartVector at{done, smaller(kLanes, job.count - done)};
    at.write(job.output, requantize(sum_at(at), splat(1.0F)));
  }
}

}  // namespace samebits::SAMEBITS_ISA
