// The table of inner loops that a backend provides, and their arguments.
//
// Kernels never allocate, throw or start threads, and each gives the same bytes on every backend.
// This header is compiled for every instruction set, so it holds only plain data.
#pragma once
#include <cstdint>

namespace samebits {

// Weights are packed in panels of this many output columns, padded with zeros.
inline constexpr int64_t kPanelColumns = 16;
// An int8 panel holds this many consecutive weights of a column together.
inline constexpr int64_t kQuad = 4;
// Its depth is padded to a multiple of this many such quads, which is how far its loop is unrolled.
inline constexpr int64_t kQuadsPerStep = 4;
// The most rows that one call of a product takes.
inline constexpr int64_t kBlockRows = 64;
// The most products that one call of the int8 product sums: they always fit in int32.
inline constexpr int64_t kMaxInt8Depth = 65536;
// Activation codes are stored with this added, because the instructions want them unsigned.
inline constexpr int32_t kCodeOffset = 128;
// The int4 product scales its weights and its activations in groups of this many.
inline constexpr int64_t kInt4Group = 32;
// Its weights are stored with this added.
inline constexpr int32_t kNibbleOffset = 8;
// Attention handles this many queries at a time.
inline constexpr int64_t kQueryTile = 12;
// A computed scale below this becomes 1, so that its inverse is finite.
inline constexpr float kSmallestScale = 0x1p-126F;

enum class Unary : uint8_t {
  kIdentity,
  kRelu,
  kGelu,
  kGeluTanh,
  kTanh,
  kSigmoid,
  kExp,
  kErf,
  kSqrt,
  kHardSwish,
  kSilu
};
enum class Binary : uint8_t { kAdd, kSub, kMul, kDiv, kMax, kMin };

// Limits for floats. NaN passes them.
struct Bounds {
  float low = -__builtin_inff();
  float high = __builtin_inff();
};

// What happens to a product's sums: output = bounded(activation(sum + bias) + residual).
struct Epilogue {
  const float* bias = nullptr;
  const float* residual = nullptr;  // laid out like the output
  Unary activation = Unary::kIdentity;
  float* output = nullptr;
  int64_t output_stride = 0;
  Bounds bounds = {};
  // For exact sums, where a row has several tiles: what the tiles before gave, laid out like the
  // output. The scaled sum is added to it by one fused multiply-add.
  const float* earlier_tiles = nullptr;
};

// The uint8 codes that an integer operator may write.
struct CodeRange {
  float zero_point;
  float lowest;
  float highest;
};

struct FloatProduct {
  const float* input;
  int64_t input_stride;
  int64_t rows;
  int64_t depth;
  const float* panels;  // [panel][depth][16]
  int64_t columns;
  Epilogue epilogue;
};

// For AVX2, which sums in 16 bits what it can prove to fit. These bound half the sum of squares of
// the codes that meet in one sum, in a chunk of two steps and in each step.
struct ChainLimits {
  int16_t chunk;
  int16_t steps[2];
};
inline constexpr ChainLimits kWidestChainLimits = {INT16_MAX - 1, {INT16_MAX - 1, INT16_MAX - 1}};
// Its scratch holds a row's chunk in at most 64 bytes, and this many remainders of 8. The extra
// bytes are for the 8 x 40 remainders with which one group of rows can pass that.
inline constexpr int64_t kRemaindersPerRow = 4;
inline constexpr int64_t kLayoutBytesPerCode = 3;
inline constexpr int64_t kLayoutExtraBytes = 2560;

// How a dynamic layer spreads a row over the 256 codes: evenly around 0, or from its smallest
// value to its largest.
enum class RowScaling : uint8_t { kSymmetric, kAffine };

struct RowQuantization {
  float scale;         // NaN if the row is not finite
  int32_t zero_point;  // among the unsigned codes
};

// Rows that each get a scale of their own. What is quantized is (x - shift) * gain.
struct DynamicRows {
  const float* input;
  int64_t input_stride;
  int64_t rows;
  int64_t count;
  // Either may be null.
  const float* shift;
  const float* gain;
  RowScaling scaling;
  uint8_t* codes;
  int64_t code_stride;
  RowQuantization* parameters;
};

// What becomes of exact sums. One of the three outputs is not null, and epilogue.output_stride
// serves for each. The arrays have an element for each column.
struct SumFinish {
  // Floats: the epilogue of float(sum) * (row's scale * column's scale).
  Epilogue epilogue;
  const float* scales;
  // The sums themselves.
  int32_t* sums;
  // Codes: clamp(rne(float(sum + bias) * multiplier) + zero point), where sum + bias fits in int32.
  uint8_t* codes;
  const int32_t* code_bias;
  const float* multipliers;
  CodeRange range;
};

struct Int8Product {
  const uint8_t* codes;  // [rows][code_stride]
  int64_t code_stride;
  const RowQuantization* row_parameters;
  bool one_zero_point;  // for all rows
  int64_t rows;
  int64_t quads;
  const int8_t* panels;  // [panel][quad][16][4]
  int64_t columns;
  // These two are padded to whole panels.
  const int32_t* column_sums;
  const int32_t* column_zero_points;  // may be null
  const int32_t* row_sums;            // of code - zero point; read only with column_zero_points
  // These two are only for a backend with offset_panel.
  const ChainLimits* chain_limits;
  void* scratch;
  SumFinish finish;
};

struct GroupParameters {
  float scale;  // NaN if the group is not finite
  float negated_sum;
};

struct Int4Product {
  const int8_t* codes;                // [rows][groups][32]
  const GroupParameters* parameters;  // [rows][groups]
  int64_t rows;
  int64_t groups;
  // [panel][group][4][16]. Word j of a column has its weights 4j to 4j + 3 in the bytes' low
  // halves, and those 16 further on in the high ones.
  const int32_t* nibbles;
  // These are [panel][group][16]. One kind of scale is null; null zero points are kNibbleOffset.
  const uint16_t* half_scales;
  const float* scales;
  const uint8_t* zero_points;
  int64_t columns;
  Epilogue epilogue;
};

// A convolution in which each channel has a filter of its own, for at most kBlockRows pixels.
struct FloatDepthwise {
  const float* const* pixels;  // [rows][taps], each of `channels` elements
  int64_t rows;
  int64_t taps;
  int64_t channels;
  const float* weights;  // [taps][channels]
  Epilogue epilogue;
};

// The same on codes. It needs an even number of taps, and at least kPanelColumns channels.
struct CodeDepthwise {
  const uint8_t* const* pixels;
  RowQuantization parameters;
  int64_t rows;
  int64_t taps;
  int64_t channels;
  const int16_t* weights;  // [taps / 2][channels][2], less their zero points
  const int32_t* weight_sums;
  SumFinish finish;
};

// One pixel of a pool: the input's pixels in its window, each of `channels` elements.
template <typename T>
struct PoolWindow {
  const T* const* pixels;
  int64_t count;
  int64_t channels;
  T* output;
};

struct CodeOperand {
  const uint8_t* codes;
  int64_t step;  // 1, or 0 to repeat the first
  float zero_point;
  float multiplier;
};

// With a and b less their zero points: a sum is a * multiplier + b * multiplier, and a product is
// (a * b) * a's multiplier.
struct CodePairs {
  bool is_product;
  CodeOperand a;
  CodeOperand b;
  int64_t count;
  CodeRange range;
  uint8_t* output;
};

// Which keys a row of an attention mask lets through: none outside [first, end), and none whose
// mask is below `hidden_below`.
struct VisibleKeys {
  int64_t first;
  int64_t end;
  float hidden_below;
};

struct StridedRows {
  const float* data;
  int64_t stride;
};

// A run of queries of one head of one sample.
struct AttentionHead {
  StridedRows query;
  StridedRows key;
  StridedRows value;
  StridedRows mask;
  const VisibleKeys* visible;  // one for each query, or one for all if mask.stride is 0
  int64_t queries;
  int64_t key_size;
  int64_t value_size;
  float scale;
  bool nan_rows_are_zero;
  float* output;
  int64_t output_stride;
  // If it is not 0, the panels hold the keys and values already, and have room for this many.
  int64_t cached_keys;
  // Working memory. "Padded" means rounded up to whole panels.
  float* key_panels;    // padded keys x key_size
  float* value_panels;  // keys x padded value_size
  float* scores;        // kQueryTile x padded keys
  float* context;       // kQueryTile x padded value_size
};

// int32 can only be dequantized.
enum class CodeType : uint8_t { kInt8, kUInt8, kInt16, kUInt16, kInt32 };

// The parameters of a run of elements: one pair for all, or one pair each.
struct Affine {
  const float* scale;
  const float* zero_point;
  bool per_element;
};

struct QuantizeRun {
  const float* input;
  int64_t count;
  Affine affine;           // `scale` holds the inverses
  bool zero_before_round;  // as PyTorch does with float zero points
  float lowest;
  float highest;
  CodeType type;
  void* codes;
};

// How many ranges one call of range_costs prices.
inline constexpr int64_t kRangeCandidates = 16;

// A table row's values are fma(code, scale, bias), with code = clamp(rne((x - bias) * inverse)).
struct RowGrid {
  float scale;
  float bias;
  float inverse;
  float top_code;
};

// Sums over a row of its codes and of the errors that they leave.
struct GridFit {
  float codes;
  float code_squares;
  float errors;
  float error_squares;
  float products;
};

// Bag i sums the rows indices[offsets[i]] up to indices[offsets[i + 1]], which are all valid.
struct Bags {
  const uint8_t* table;
  int64_t table_bytes;
  int64_t row_bytes;
  int64_t columns;
  int bits;
  const int64_t* indices;
  int64_t index_count;
  const float* weights;  // may be null
  const int64_t* offsets;
  int64_t bags;
  float* output;
};

// The noise of stochastic rounding. Element i's comes from mix(mix(counter + i) + salt).
struct NoiseKey {
  uint32_t counter;
  uint32_t salt;
};
inline constexpr uint32_t kFirstMixer = 0x85EBCA6B;
inline constexpr uint32_t kSecondMixer = 0xC2B2AE35;

struct Kernels {
  const char* name;

  void (*float_product)(const FloatProduct& product);
  void (*int8_product)(const Int8Product& product);
  RowQuantization (*quantize_row)(const float* input, int64_t count, RowScaling scaling,
                                  uint8_t* codes);
  void (*quantize_rows)(const DynamicRows& job);
  // Null, or what a packed panel needs: adds kCodeOffset to it, and lowers each chunk's limits.
  void (*offset_panel)(int8_t* panel, int64_t quads, ChainLimits* limits);

  void (*quantize_groups)(const float* input, int64_t groups, int8_t* codes,
                          GroupParameters* parameters);
  void (*int4_product)(const Int4Product& product);

  void (*float_depthwise)(const FloatDepthwise& job);
  void (*code_depthwise)(const CodeDepthwise& job);
  void (*max_floats)(const PoolWindow<float>& window);
  void (*max_codes)(const PoolWindow<uint8_t>& window);
  void (*average_floats)(const PoolWindow<float>& window, float divisor);
  // Requantizes the sum of code - zero_point, which must fit in int32.
  void (*average_codes)(const PoolWindow<uint8_t>& window, int32_t zero_point, float multiplier,
                        const CodeRange& range);
  void (*combine_codes)(const CodePairs& job);

  void (*attention)(const AttentionHead& head);

  void (*softmax)(const float* input, int64_t count, float* output);
  void (*layer_norm)(const float* input, int64_t rows, int64_t count, const float* gain,
                     const float* bias, float epsilon, float* output);
  void (*rms_norm)(const float* input, int64_t count, const float* gain, float epsilon,
                   float* output);
  // output = x * cosines + concat(-second half of x, first half of x) * sines
  void (*rotate)(const float* x, const float* cosines, const float* sines, int64_t half,
                 float* output);
  float (*sum)(const float* input, int64_t count);
  void (*unary)(Unary function, const float* input, int64_t count, float* output);
  // A step is 1, or 0 to repeat the first element.
  void (*binary)(Binary function, const float* a, int64_t a_step, const float* b, int64_t b_step,
                 int64_t count, float* output);

  void (*quantize)(const QuantizeRun& run);
  void (*dequantize)(const void* codes, CodeType type, int64_t count, const Affine& affine,
                     float* output);
  // Widens one range to hold every element, or one range for each. A non-finite element makes its
  // `low` NaN, for good.
  void (*widen_range)(const float* input, int64_t count, bool per_element, float* low, float* high);

  // PyTorch's cost of quantizing to each range [lows[i], highs[i]]: of one row, or of 16 rows that
  // are interleaved as [count][16], a range each.
  void (*range_costs)(const float* input, int64_t count, bool interleaved, const float* lows,
                      const float* highs, float top_code, float* costs);
  GridFit (*fit_grid)(const float* input, int64_t count, const RowGrid& grid);
  void (*sum_bags)(const Bags& job);

  // output = input * factor + noise, which is uniform from -0.5 to 0.5.
  void (*dither)(const float* input, int64_t count, float factor, NoiseKey key, float* output);
  // output = fma(float(sum), row_scale * scale, output)
  void (*add_scaled_sums)(const int32_t* sums, int64_t count, float row_scale, const float* scales,
                          float* output);
  void (*transpose_floats)(StridedRows input, int64_t rows, int64_t columns, float* output,
                           int64_t output_stride);

  // Runs the int8 product's inner loop alone, to measure the hardware's limit. Returns the number
  // of operations that it did, two for a multiply-add.
  int64_t (*int8_peak)(int64_t rounds);
};

}  // namespace samebits
