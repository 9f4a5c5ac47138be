// Every kernel, as SAMEBITS_KERNEL(name, signature). The includer defines that macro. This one list
// makes the struct Kernels, each backend's table and the kernels' test, so a kernel that a backend
// or the test lacks does not compile. kernels.h describes the arguments.

// To pack a matrix: allocate packed_bytes(), pack() all its columns, and call finish_packing().
SAMEBITS_KERNEL(packed_bytes, int64_t(const PackedMatrix& matrix))
// `source` has the columns from `column` on, with an integer code in each byte. Threads may pack
// different columns at once.
SAMEBITS_KERNEL(pack, void(const PackedMatrix& matrix, int64_t column, WeightView<void> source,
                           bool is_signed))
SAMEBITS_KERNEL(finish_packing, void(const PackedMatrix& matrix))
// Packs all of `to`, a kInt8 matrix with room for its parameters, from a part of one tile of a
// kCodes matrix. The part's first weight is number k of column `column`.
SAMEBITS_KERNEL(expand_codes,
                void(const PackedMatrix& from, int64_t k, int64_t column, const PackedMatrix& to))
// Writes the dequantized weights of any one column.
SAMEBITS_KERNEL(read_column, void(const PackedMatrix& matrix, int64_t column, float* output))

// The working memory that a product needs for this many rows.
SAMEBITS_KERNEL(scratch_bytes, int64_t(const PackedMatrix& matrix, int64_t rows))
SAMEBITS_KERNEL(float_product, void(const FloatProduct& product))
SAMEBITS_KERNEL(int8_product, void(const Int8Product& product))
SAMEBITS_KERNEL(group_product, void(const GroupProduct& product))
// The floats that int8_product would give for a trellis' levels, from rows without a zero point.
SAMEBITS_KERNEL(trellis_product, void(const Int8Product& product))
SAMEBITS_KERNEL(quantize_row, RowQuantization(const float* input, int64_t count, RowScaling scaling,
                                              uint8_t* codes))
SAMEBITS_KERNEL(quantize_rows, void(const DynamicRows& job))
SAMEBITS_KERNEL(quantize_groups, void(const float* input, int64_t groups, int8_t* codes,
                                      GroupParameters* parameters))

SAMEBITS_KERNEL(float_depthwise, void(const FloatDepthwise& job))
SAMEBITS_KERNEL(code_depthwise, void(const CodeDepthwise& job))
SAMEBITS_KERNEL(winograd, void(const WinogradTiles& job))
SAMEBITS_KERNEL(max_floats, void(const PoolWindow<float>& window))
SAMEBITS_KERNEL(max_codes, void(const PoolWindow<uint8_t>& window))
SAMEBITS_KERNEL(average_floats, void(const PoolWindow<float>& window, float divisor))
// Requantizes the sum of code - zero_point, which must fit in int32.
SAMEBITS_KERNEL(average_codes, void(const PoolWindow<uint8_t>& window, int32_t zero_point,
                                    float multiplier, const CodeRange& range))
SAMEBITS_KERNEL(combine_codes, void(const CodePairs& job))

SAMEBITS_KERNEL(attention, void(const AttentionHead& head))
SAMEBITS_KERNEL(paged_attention, void(const PagedHead& head))
SAMEBITS_KERNEL(write_pages, void(const PageWrite& job))
SAMEBITS_KERNEL(integer_attention, void(const IntegerHead& head))

SAMEBITS_KERNEL(softmax, void(const float* input, int64_t count, float* output))
SAMEBITS_KERNEL(layer_norm, void(const float* input, int64_t rows, int64_t count, const float* gain,
                                 const float* bias, float epsilon, float* output))
SAMEBITS_KERNEL(rms_norm, void(const float* input, int64_t count, const float* gain, float epsilon,
                               float* output))
// output = x * cosines + concat(-second half of x, first half of x) * sines
SAMEBITS_KERNEL(rotate, void(const float* x, const float* cosines, const float* sines, int64_t half,
                             float* output))
SAMEBITS_KERNEL(hadamard, void(const HadamardRow& row))
SAMEBITS_KERNEL(sum, float(const float* input, int64_t count))
SAMEBITS_KERNEL(unary, void(Unary function, const float* input, int64_t count, float* output))
// A step is 1, or 0 to repeat the first element.
SAMEBITS_KERNEL(binary, void(Binary function, const float* a, int64_t a_step, const float* b,
                             int64_t b_step, int64_t count, float* output))

SAMEBITS_KERNEL(quantize, void(const QuantizeRun& run))
SAMEBITS_KERNEL(dequantize, void(const void* codes, CodeType type, int64_t count,
                                 const Affine& affine, float* output))
// Widens one range to hold every element, or one range for each element. A non-finite element makes
// `low` NaN, and later calls leave it so.
SAMEBITS_KERNEL(widen_range,
                void(const float* input, int64_t count, bool per_element, float* low, float* high))

// PyTorch's cost of quantizing to each range [lows[i], highs[i]]. The input is one row for all the
// ranges, or 16 rows that are interleaved as [count][16], one for each range.
SAMEBITS_KERNEL(range_costs,
                void(const float* input, int64_t count, bool interleaved, const float* lows,
                     const float* highs, float top_code, float* costs))
SAMEBITS_KERNEL(fit_grid, GridFit(const float* input, int64_t count, const RowGrid& grid))
SAMEBITS_KERNEL(sum_bags, void(const Bags& job))
// Finds the codes with the least squared error, by Viterbi's algorithm.
SAMEBITS_KERNEL(round_to_trellis, void(const TrellisColumn& column))
// sums += factors[0] * the first row + factors[1] * the second, and so on. `count` is whole panels.
SAMEBITS_KERNEL(add_scaled_rows, void(StridedRows rows, const float* factors, int64_t row_count,
                                      int64_t count, float* sums))

// output = input * factor + noise, which is uniform from -0.5 to 0.5.
SAMEBITS_KERNEL(dither,
                void(const float* input, int64_t count, float factor, NoiseKey key, float* output))
// output = fma(float(sum), row_scale * scale, output)
SAMEBITS_KERNEL(add_scaled_sums, void(const int32_t* sums, int64_t count, float row_scale,
                                      const float* scales, float* output))
SAMEBITS_KERNEL(transpose_floats, void(StridedRows input, int64_t rows, int64_t columns,
                                       float* output, int64_t output_stride))

// Runs the int8 product's inner loop alone, to measure the hardware's limit. Returns the number of
// operations that it did, two for a multiply-add.
SAMEBITS_KERNEL(int8_peak, int64_t(int64_t rounds))
