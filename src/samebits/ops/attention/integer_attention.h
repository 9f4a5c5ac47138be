// What attention in integers needs around its kernels, with or without a language model's cache.
#pragma once
#include "samebits/ops/attention/attention.h"

namespace samebits {

// The size of a head's keys or values in one page.
int64_t code_block_bytes(int64_t size, bool is_int8);

// Rounds `count` tokens into the pages, from number `first` on.
void write_code_pages(const Kernels& kernels, const CodePages& cache, StridedRows key,
                      StridedRows value, int64_t first, int64_t count);

// Attends with `count` queries. describe(first, queries) fills in some of them. Both functions use
// the thread's scratch.
void attend_to_codes(const Kernels& kernels, const AttentionInputs& inputs, const CodePages& cache,
                     int64_t count, FunctionRef<void(int64_t, std::span<IntegerQuery>)> describe);

// In place of the kernel `attention`, of whose job it takes all but the working memory.
void attend_in_integers(const Kernels& kernels, const AttentionInputs& inputs,
                        const AttentionHead& head);

}  // namespace samebits
