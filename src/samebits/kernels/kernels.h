// The table of inner loops that a backend provides, and their arguments. kernel_list.h names them.
//
// Kernels never allocate, throw or start threads, and each gives the same bytes on every backend.
// This header is compiled for every instruction set, so it holds only plain data.
#pragma once
#include <cstdint>

namespace samebits {

// A packed matrix's columns are packed, and multiplied, from multiples of this number on.
inline constexpr int64_t kPanelColumns = 16;
// The int8 product reads a row's codes this many at a time.
inline constexpr int64_t kInt8Step = 16;
// The most rows that one call of a product takes.
inline constexpr int64_t kBlockRows = 64;
// The most products that one call of the int8 product sums: they always fit in int32.
inline constexpr int64_t kMaxInt8Depth = 65536;
// Activation codes are stored with this added, because the instructions want them unsigned.
inline constexpr int32_t kCodeOffset = 128;
// The group product gives each run of this many activations a scale of its own.
inline constexpr int64_t kGroupDepth = 32;
inline constexpr int kGroupLevelBits = 5;
// Where scales have two levels, the upper one serves this many weights.
inline constexpr int64_t kBlockDepth = 256;
// A trellis links outputs that lie kPanelColumns apart, and starts afresh after this many outputs.
inline constexpr int64_t kTrellisOutputs = 1024;
// The top bits of the codes that lie this many links back add up to a code's parity.
inline constexpr int kTrellisTapCount = 3;
constexpr int kTrellisTaps[kTrellisTapCount] = {1, 3, 5};
// The order of the two Hadamard matrices of a rotation.
inline constexpr int64_t kHadamardOrder = 32;
// Attention handles this many queries at a time.
inline constexpr int64_t kQueryTile = 12;
// A page of a language model's cache holds this many tokens.
inline constexpr int64_t kPageTokens = 64;
// Attention to pages handles this many queries at a time.
inline constexpr int64_t kPagedQueries = 48;
// A block of codes in a page starts with a scale for each token.
inline constexpr int64_t kPageScaleBytes = kPageTokens * sizeof(float);
// Attention in integers handles this many queries at a time.
inline constexpr int64_t kIntegerQueries = 32;
// It gives the codes of a query or a key this norm, so their products' sum fits in int32.
inline constexpr float kKeyNorm = 32000;
// The same holds for values of this norm, and weights that add up to this before they are rounded.
inline constexpr float kValueNorm = 2047;
inline constexpr float kWeightsSum = 0x1p19F;
// This keeps a head of zeros from having the size 0.
inline constexpr float kSmallestHeadSize = 0x1p-50F;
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
  kSilu,
  kCoarseGelu
};
enum class Binary : uint8_t { kAdd, kSub, kMul, kDiv, kMax, kMin };

// Limits to which floats are clamped. NaN stays NaN.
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

struct StridedRows {
  const float* data;
  int64_t stride;
};

// A matrix of `depth` x `columns`, read through strides so that either orientation can be packed.
// The strides count elements.
template <typename T>
struct WeightView {
  const T* data;
  int64_t depth;
  int64_t columns;
  int64_t depth_stride;
  int64_t column_stride;

  [[gnu::always_inline]] T at(int64_t k, int64_t column) const {
    return data[k * depth_stride + column * column_stride];
  }
};

// kInt8 is for int8_product alone: 8-bit codes, at most kMaxInt8Depth deep, in one tile with
// float32 scales. kCodes has from 2 to 8 bits and any tiles.
enum class WeightKind : uint8_t { kFloat32, kFloat16, kBFloat16, kInt8, kCodes };

// The integers that codes stand for, where those are not evenly spaced.
struct Levels {
  const int8_t* of_code;
  // They fit in this many bits, at most 7.
  int bits;
  // The value of the level 1.
  float step;
  // In a trellis, a code of odd parity stands for -1 - of_code[code].
  bool is_trellis;
};

// Weights that a backend has packed. Only that backend knows the layout of `data`.
struct PackedMatrix {
  WeightKind kind;
  int bits;
  int64_t depth;
  int64_t columns;
  void* data = nullptr;  // aligned to 64 bytes
  // Codes have parameters for each tile of each column, which the caller writes. The arrays are
  // [columns / 16][tiles][16], padded. One of the two arrays of scales is null.
  int64_t tile_size = 1;
  int64_t tiles = 1;
  uint16_t* half_scales = nullptr;
  float* scales = nullptr;
  // Each less the format's lowest code. Null means 2^(bits - 1), which is a signed format's 0.
  uint8_t* zero_points = nullptr;
  // Codes of 4 or 8 bits may stand for these floats. 8 bits are a float with this mantissa.
  const float* values = nullptr;
  int mantissa_bits = 0;
  // Integer products read these in place of the codes. They go without zero points.
  const Levels* levels = nullptr;
  // With multipliers, half_scales has one for each kBlockDepth, and a tile's scale is the product.
  int8_t* multipliers = nullptr;
  // What is added to each weight, in the same one or two levels. Codes then count from 0.
  uint16_t* half_minimums = nullptr;
  int8_t* minimum_multipliers = nullptr;
};

// Each product multiplies `rows` rows by `columns` columns of its weights, from `column` on.
struct FloatProduct {
  StridedRows input;
  int64_t rows;
  PackedMatrix weights;  // of any kind but kInt8
  int64_t column;
  int64_t columns;
  void* scratch;
  Epilogue epilogue;
};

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

// What becomes of exact integer sums. Exactly one of epilogue.output, `sums` and `codes` is set,
// and epilogue.output_stride is its stride. The other arrays have an element for each column.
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
  // [rows][code_stride]. A row is padded with its zero point to a multiple of kInt8Step.
  const uint8_t* codes;
  int64_t code_stride;
  const RowQuantization* row_parameters;
  bool one_zero_point;  // for all rows
  int64_t rows;
  // Each row's sum of code - zero point. It is read only if the weights have zero points.
  const int32_t* row_sums;
  PackedMatrix weights;
  int64_t column;
  int64_t columns;
  void* scratch;
  SumFinish finish;
};

struct GroupParameters {
  float scale;        // NaN if the group is not finite
  float negated_sum;  // of the group's codes
  float negated_first_half;
  int32_t negated_codes;  // negated_sum again
};

struct GroupProduct {
  const int8_t* codes;                // [rows][groups][kGroupDepth], padded with zeros
  const GroupParameters* parameters;  // [rows][groups]
  int64_t rows;
  // kCodes in one tile or in tiles of whole groups. Or codes of 4 bits in tiles
  // of one group, with levels of at most kGroupLevelBits. Or any format of formats/blocks.h.
  PackedMatrix weights;
  int64_t column;
  int64_t columns;
  float start;  // the zero, -0 or +0, to which the groups' products are added
  Epilogue epilogue;
};

// One input's weights for at most kTrellisOutputs outputs. The arrays are padded to whole panels.
struct TrellisColumn {
  const float* targets;  // finite, in units of levels
  int64_t count;
  const Levels* levels;
  int bits;
  uint8_t* codes;
  float* values;  // the levels that the codes stand for
};

// With B and A the Hadamard transforms within and across blocks of kHadamardOrder:
// output = A(signs * B(gain * input)), or if it is transposed, gain * B(signs * A(input)).
struct HadamardRow {
  const float* input;
  const float* gain;
  const float* signs;
  int64_t count;  // whole blocks
  bool is_transposed;
  float* scratch;  // `count` floats
  float* output;   // may be the input
};

// Neighbouring output pixels, whose taps move on together.
template <typename T>
struct TapRun {
  const T* const* taps;  // the first one's, and a spare after them
  int64_t pixels;
};

// What at most kBlockRows output pixels read.
template <typename T>
struct TapRuns {
  const TapRun<T>* runs;
  int64_t count;
  int64_t taps;
  int64_t step;  // from one pixel's tap to the next's
  int64_t channels;
};

// A convolution in which each channel has a filter of its own.
struct FloatDepthwise {
  TapRuns<float> input;
  const float* weights;  // [taps][channels]
  Epilogue epilogue;
};

// The same on codes. It needs at least kPanelColumns channels.
struct CodeDepthwise {
  TapRuns<uint8_t> input;
  RowQuantization parameters;
  const int16_t* weights;  // [taps / 2, rounded up][channels][2], less their zero points
  const int8_t* bytes;     // the same as [taps][channels], or null if they do not fit
  const int32_t* weight_sums;
  SumFinish finish;
};

// A tile of Winograd's convolution has this many input pixels, and as many products.
inline constexpr int64_t kWinogradPlaces = 16;
// It finishes this many outputs at a time.
inline constexpr int64_t kWinogradColumns = 64;

// At most kBlockRows neighbouring output pixels, from the upper or lower halves of some tiles.
struct WinogradLine {
  int64_t first_tile;
  int64_t side;  // 0 or 1
  int64_t pixels;
  SumFinish finish;
};

// The channels and the columns are whole panels.
struct WinogradTiles {
  TapRuns<uint8_t> input;  // a tile's pixels are its taps
  int64_t rows;            // the tiles, rounded up to an even number
  RowQuantization parameters;
  const int16_t* weights;  // for each place, [panel][channels / 2][16][2]
  int64_t place_stride;
  const int32_t* weight_sums;
  int64_t columns;
  const WinogradLine* lines;
  int64_t line_count;
  // Working memory for each place, with a cache line after it.
  int16_t* words;  // rows x channels
  int32_t* sums;   // rows x kWinogradColumns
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
  // Whether the mask is 0 throughout [first, end).
  bool adds_nothing;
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
  // Working memory. "Padded" means rounded up to whole panels.
  float* key_panels;    // padded keys x key_size
  float* value_panels;  // keys x padded value_size
  float* scores;        // kQueryTile x padded keys
  float* context;       // kQueryTile x padded value_size
  // Unless this is 0, a product p of a query and a key becomes tanh(p * inner_scale).
  float inner_scale = 0;
  // The mask's number for the first row of `key` and `value`. No earlier key is visible.
  int64_t first_key = 0;
};

// Causal attention of one sequence's new tokens to one head of its cache. In a page, the head's
// keys are a block of [key_size][kPageTokens], and its values one of [kPageTokens][padded
// value_size]. A block of int8 codes starts with a float scale for each token.
struct PagedHead {
  const uint8_t* const* pages;
  int64_t keys_at;  // in bytes from a page's start
  int64_t values_at;
  int64_t next_at;  // the next head's keys, to fetch ahead
  bool is_int8;
  int64_t key_size;
  int64_t value_size;
  StridedRows query;
  const int64_t* visible;  // for each query, how many keys it sees; never fewer than the one before
  int64_t queries;         // at most kPagedQueries
  float scale;
  bool nan_rows_are_zero;
  float* const* outputs;  // for each query
  // Working memory.
  float* scores;  // queries x scores_stride, which is at least the visible keys' whole pages
  int64_t scores_stride;
  float* context;              // queries x padded value_size
  float* widened;              // the larger block, as floats
  float inner_scale = 0;       // as in AttentionHead
  int64_t window = INT64_MAX;  // a query sees only this many of its last keys
};

// One head's keys and values as int16 or int8, in a block each of every page. After its scales, a
// block has a matrix of [pairs][columns][2]: for keys, the columns are the page's tokens, and for
// values the pairs are. Sizes are padded to whole panels. Every value's scale is finite, up to the
// end of the last token's panel.
struct CodePages {
  uint8_t* const* pages;
  int64_t keys_at;  // in bytes from a page's start
  int64_t values_at;
  bool is_int8;
  int64_t key_size;
  int64_t value_size;
};

// `count` tokens, which take the places from `first` on. Later places may be overwritten.
struct PageWrite {
  CodePages cache;
  StridedRows key;
  StridedRows value;
  int64_t first;
  int64_t count;
  int16_t* scratch;  // kPanelColumns x both padded sizes
};

struct IntegerQuery {
  const float* query;
  const float* mask;  // null if it adds nothing
  VisibleKeys visible;
  float* output;
  // A key and a value that are to be read soon, in place of which the query will do.
  const float* next_key;
  const float* next_value;
};

struct IntegerHead {
  CodePages cache;
  const IntegerQuery* queries;
  int64_t count;  // at most kIntegerQueries
  float scale;
  float inner_scale;  // as in AttentionHead
  bool nan_rows_are_zero;
  // Working memory, with a row for each query and an even number of rows.
  int64_t stride;        // whole panels, up to the last visible key
  int16_t* query_codes;  // rows x padded key_size
  float* key_scales;     // stride
  float* value_scales;   // stride
  int32_t* scores;       // rows x stride
  int16_t* weights;      // rows x stride
  int32_t* sums;         // rows x padded value_size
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

// How many candidate ranges one call of range_costs compares.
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

template <typename Signature>
using Kernel = Signature*;

struct Kernels {
  const char* name;
  // Whether the kernel `winograd` is faster than int8_product.
  bool prefers_winograd;

#define SAMEBITS_KERNEL(kernel, ...) Kernel<__VA_ARGS__> kernel;
#include "samebits/kernels/kernel_list.h"
#undef SAMEBITS_KERNEL
};

}  // namespace samebits
