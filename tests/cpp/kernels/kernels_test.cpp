// Every kernel of kernel_list.h gives the portable backend's bytes on every backend, and stays
// inside its arrays, at every length of tail. A kernel that has no check_ function here does not
// compile. The tests of ops/ compare the products with exact arithmetic.
#include <sys/mman.h>
#include <unistd.h>

#include <cfloat>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/base/mix.h"
#include "samebits/ops/attention/integer_attention.h"
#include "samebits/ops/matmul/linear.h"
#include "support.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace samebits {

namespace {

// The arrays of one check. Each ends where an unreadable page begins, so that an overrun faults.
class Trial {
 public:
  Trial(const Kernels& kernels, int64_t size) : kernels(kernels), size(size) {}

  // Memory whose contents are not part of the result.
  template <typename T>
  T* scratch(int64_t count) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t bytes = count * int64_t{sizeof(T)};
    const int64_t room = round_up(bytes, page);
    auto* block = static_cast<std::byte*>(
        mmap(nullptr, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(block + room, page, PROT_NONE);
    blocks_.emplace_back(block, [=](std::byte* own) { munmap(own, room + page); });
    return reinterpret_cast<T*>(block + room - bytes);
  }
  void* aligned_scratch(int64_t bytes) { return scratch<std::byte>(round_up(bytes, 64)); }

  // Zeros that the kernel overwrites with its result.
  template <typename T = float>
  T* output(int64_t count) {
    T* array = scratch<T>(count);
    outputs_.emplace_back(DType::kUInt8, Shape{count * int64_t{sizeof(T)}}, array);
    return array;
  }
  template <typename T>
  void keep(T value) {
    *output<T>(1) = value;
  }

  // Pseudo-random integers from `lowest` to `highest`, and floats from -5 to 5.
  template <typename T = uint8_t>
  T* integers(int64_t count, int64_t lowest = 0, int64_t highest = UINT8_MAX) {
    T* array = scratch<T>(count);
    std::generate_n(array, count, [&] {
      return static_cast<T>(lowest + static_cast<int64_t>(mix(++draws_) % (highest - lowest + 1)));
    });
    return array;
  }
  float* floats(int64_t count) {
    auto* array = scratch<float>(count);
    std::copy_n(seeded_uniform({count}, ++draws_, 5).data<float>(), count, array);
    return array;
  }

  bool has_outputs() const { return !outputs_.empty(); }
  std::string digest() const {
    Digest digest;
    for (const Tensor& output : outputs_) {
      digest.add(output);
    }
    return digest.hex();
  }

  const Kernels& kernels;
  // From 1 to 70. The other sizes of a check follow from it.
  const int64_t size;
  const int64_t rows = 1 + size % 9;
  const int64_t depth = 75 - size;

 private:
  uint64_t draws_ = size << 32;
  std::vector<std::shared_ptr<std::byte>> blocks_;
  std::vector<Tensor> outputs_;
};

constexpr CodeRange kRange{100, 3, 250};

Epilogue epilogue_of(Trial& t) {
  const int64_t count = t.rows * t.size;
  return {t.floats(t.size), t.floats(count), static_cast<Unary>(t.size % 4),
          t.output(count),  t.size,          {-900, 800}};
}

// Floats, sums and codes.
std::vector<SumFinish> finishes_of(Trial& t) {
  const int64_t count = t.rows * t.size;
  const Epilogue stride{.output_stride = t.size};
  float* multipliers = t.floats(t.size);
  std::for_each_n(multipliers, t.size, [](float& x) { x /= 4096; });
  return {{epilogue_of(t), multipliers, nullptr, nullptr, nullptr, nullptr, {}},
          {stride, nullptr, t.output<int32_t>(count), nullptr, nullptr, nullptr, {}},
          {stride, nullptr, nullptr, t.output<uint8_t>(count), t.integers<int32_t>(t.size),
           multipliers, kRange}};
}

template <typename T>
PoolWindow<T> window_of(Trial& t) {
  const T** pixels = t.scratch<const T*>(t.rows);
  for (int64_t i = 0; i < t.rows; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      pixels[i] = t.floats(std::max(t.size, kPanelColumns));
    } else {
      pixels[i] = t.integers(std::max(t.size, kPanelColumns));
    }
    pixels[i] += std::max(t.size, kPanelColumns) - t.size;
  }
  return {pixels, t.rows, t.size, t.output<T>(t.size)};
}

// Random weights of t.depth x t.size, in either orientation, with parameters for each tile.
PackedMatrix packed(Trial& t, WeightKind kind, int bits, int64_t tile_size,
                    decltype(Kernels::finish_packing) finish = nullptr) {
  const Kernels& kernels = t.kernels;
  PackedMatrix matrix{
      kind, bits, t.depth, t.size, nullptr, tile_size, ceil_div(t.depth, tile_size)};
  const int64_t count = t.depth * t.size;
  const int64_t parameters = round_up(t.size, kPanelColumns) * matrix.tiles;
  const void* source = nullptr;
  if (bits <= 8) {
    source = t.integers(count, 0, (1 << bits) - 1);
    if (kind == WeightKind::kCodes && t.size % 3 == 0) {
      matrix.half_scales = t.integers<uint16_t>(parameters, 0x2000, 0x3000);
    } else {
      matrix.scales = t.floats(parameters);
    }
    matrix.zero_points = t.size % 4 < 2 ? t.integers(parameters, 0, (1 << bits) - 1) : nullptr;
  } else if (bits == 16) {
    source = t.integers<uint16_t>(count, 0xB000, 0xC000);
  } else {
    source = t.floats(count);
  }
  matrix.data = t.aligned_scratch(kernels.packed_bytes(matrix));
  const bool is_transposed = t.size % 2 == 0;
  kernels.pack(matrix, 0,
               {source, t.depth, t.size, is_transposed ? t.size : 1, is_transposed ? 1 : t.depth},
               bits == 8 && t.size % 5 == 0);
  (finish != nullptr ? finish : kernels.finish_packing)(matrix);
  return matrix;
}

// Random codes of a format that is not an integer one.
PackedMatrix packed(Trial& t, const char* name) {
  const Format& format = format_named(name);
  PackedMatrix matrix =
      packed(t, WeightKind::kCodes, format.bits, format.is_trellis() ? t.depth : kGroupDepth);
  matrix.zero_points = nullptr;
  matrix.levels = format.levels;
  if (format.table != nullptr) {
    matrix.values = format.table->values.data();
    matrix.mantissa_bits = format.table->mantissa_bits;
  }
  return matrix;
}
constexpr std::array kTrellises{"trellis2", "trellis3", "trellis4", "trellis5"};

std::vector<PackedMatrix> all_but_int8(Trial& t) {
  std::vector<PackedMatrix> matrices{packed(t, WeightKind::kFloat32, 32, t.depth),
                                     packed(t, WeightKind::kFloat16, 16, t.depth),
                                     packed(t, WeightKind::kBFloat16, 16, t.depth)};
  for (int bits = 2; bits <= 8; ++bits) {
    matrices.push_back(packed(t, WeightKind::kCodes, bits, int64_t{3} * bits));
  }
  for (const char* name : {"nf4", "mxfp4", "e4m3", "e5m2", kTrellises[t.size % 4]}) {
    matrices.push_back(packed(t, name));
  }
  return matrices;
}

void multiply_by_int8(decltype(Kernels::int8_product) product, Trial& t, const PackedMatrix& matrix,
                      int64_t scratch_bytes) {
  const int64_t stride = round_up(matrix.depth, kInt8Step);
  uint8_t* codes = t.integers(t.rows * stride);
  auto* parameters = t.scratch<RowQuantization>(t.rows);
  auto* sums = t.scratch<int32_t>(t.rows);
  const bool one_zero_point = t.size % 2 == 0;
  for (int64_t row = 0; row < t.rows; ++row) {
    const auto zero_point = static_cast<int32_t>(one_zero_point ? 128 : row * 31);
    parameters[row] = {0.25F, zero_point};
    std::fill(codes + row * stride + matrix.depth, codes + (row + 1) * stride, zero_point);
    sums[row] = std::accumulate(codes + row * stride, codes + (row + 1) * stride,
                                static_cast<int32_t>(-zero_point * stride));
  }
  for (const SumFinish& finish : finishes_of(t)) {
    product({codes, stride, parameters, one_zero_point, t.rows, sums, matrix, 0, t.size,
             t.aligned_scratch(scratch_bytes), finish});
  }
}

void multiply_floats(decltype(Kernels::float_product) product, Trial& t, const PackedMatrix& matrix,
                     int64_t scratch_bytes) {
  product({{t.floats(t.rows * t.depth), t.depth},
           t.rows,
           matrix,
           0,
           t.size,
           t.aligned_scratch(scratch_bytes),
           epilogue_of(t)});
}

// Defines the check of a kernel, which gets that kernel by its name.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define CHECK_KERNEL(kernel) void check_##kernel(decltype(Kernels::kernel) kernel, Trial& t)

// A backend's layout is its own, so a size can only be bounded. That it is enough shows in every
// other check, whose memory ends at an unreadable page.
CHECK_KERNEL(packed_bytes) {
  for (const auto& [kind, bits] :
       {std::pair(WeightKind::kFloat32, 32), std::pair(WeightKind::kFloat16, 16),
        std::pair(WeightKind::kBFloat16, 16), std::pair(WeightKind::kInt8, 8),
        std::pair(WeightKind::kCodes, 2 + static_cast<int>(t.size % 7))}) {
    const int64_t stored = t.size * 1024 * 64 * bits / 8;
    const int64_t bytes = packed_bytes({kind, bits, 1024, 64 * t.size});
    EXPECT_TRUE(stored <= bytes && bytes <= stored + stored / 50) << bytes << " for " << stored;
    t.keep(stored);
  }
}

// Columns may be packed in several calls, in any order.
CHECK_KERNEL(pack) {
  const uint8_t* codes = t.integers(t.size * t.depth, 0, 31);
  PackedMatrix matrix{WeightKind::kCodes, 5, t.depth, t.size, nullptr, t.depth};
  matrix.data = t.aligned_scratch(t.kernels.packed_bytes(matrix));
  matrix.scales = t.integers<float>(round_up(t.size, kPanelColumns), 1, 1);
  for (int64_t first = (t.size - 1) / kPanelColumns * kPanelColumns; first >= 0;
       first -= kPanelColumns) {
    pack(matrix, first,
         {codes + first * t.depth, t.depth, std::min(kPanelColumns, t.size - first), 1, t.depth},
         false);
  }
  t.kernels.finish_packing(matrix);
  float* weights = t.output(t.size * t.depth);
  for (int64_t column = 0; column < t.size; ++column) {
    t.kernels.read_column(matrix, column, weights + column * t.depth);
  }
  EXPECT_TRUE(std::equal(codes, codes + t.size * t.depth, weights, [](uint8_t code, float weight) {
    return static_cast<float>(code - 16) == weight;
  }));
}

CHECK_KERNEL(finish_packing) {
  const PackedMatrix matrix = packed(t, WeightKind::kInt8, 8, t.depth, finish_packing);
  multiply_by_int8(t.kernels.int8_product, t, matrix, t.kernels.scratch_bytes(matrix, t.rows));
}

CHECK_KERNEL(scratch_bytes) {
  const PackedMatrix int8 = packed(t, WeightKind::kInt8, 8, t.depth);
  multiply_by_int8(t.kernels.int8_product, t, int8, scratch_bytes(int8, t.rows));
  const PackedMatrix narrow = packed(t, WeightKind::kCodes, 3, t.depth);
  multiply_floats(t.kernels.float_product, t, narrow, scratch_bytes(narrow, t.rows));
}

CHECK_KERNEL(float_product) {
  for (const PackedMatrix& matrix : all_but_int8(t)) {
    multiply_floats(float_product, t, matrix, t.kernels.scratch_bytes(matrix, t.rows));
  }
}

CHECK_KERNEL(expand_codes) {
  const int bits = 2 + static_cast<int>(t.size % 6);
  const PackedMatrix narrow = packed(t, WeightKind::kCodes, bits, t.depth);
  const int64_t k = t.size % 5;
  PackedMatrix wide{WeightKind::kInt8, 8, t.depth - k, t.size};
  wide.data = t.aligned_scratch(t.kernels.packed_bytes(wide));
  wide.scales = t.output(round_up(t.size, kPanelColumns));
  wide.zero_points =
      narrow.zero_points != nullptr ? t.output<uint8_t>(round_up(t.size, kPanelColumns)) : nullptr;
  expand_codes(narrow, k, 0, wide);
  multiply_by_int8(t.kernels.int8_product, t, wide, t.kernels.scratch_bytes(wide, t.rows));
}

CHECK_KERNEL(read_column) {
  for (const PackedMatrix& matrix : all_but_int8(t)) {
    read_column(matrix, t.size - 1, t.output(t.depth));
  }
  read_column(packed(t, WeightKind::kInt8, 8, t.depth), t.size - 1, t.output(t.depth));
}

CHECK_KERNEL(int8_product) {
  const PackedMatrix matrix = packed(t, WeightKind::kInt8, 8, t.depth);
  multiply_by_int8(int8_product, t, matrix, t.kernels.scratch_bytes(matrix, t.rows));
}

CHECK_KERNEL(group_product) {
  const int64_t groups = t.rows * ceil_div(t.depth, kGroupDepth);
  auto* codes = t.scratch<int8_t>(groups * kGroupDepth);
  auto* parameters = t.scratch<GroupParameters>(groups);
  t.kernels.quantize_groups(t.floats(groups * kGroupDepth), groups, codes, parameters);
  for (int bits = 2; bits < 8; ++bits) {
    for (const int64_t tile_size : {kGroupDepth, 2 * kGroupDepth}) {
      group_product({codes, parameters, t.rows, packed(t, WeightKind::kCodes, bits, tile_size), 0,
                     t.size, -0.0F, epilogue_of(t)});
    }
  }
  group_product({codes, parameters, t.rows, packed(t, "mxfp4"), 0, t.size, -0.0F, epilogue_of(t)});
}

CHECK_KERNEL(trellis_product) {
  auto* parameters = t.scratch<RowQuantization>(t.rows);
  std::fill_n(parameters, t.rows, RowQuantization{0.25F, kCodeOffset});
  for (const char* name : kTrellises) {
    const PackedMatrix matrix = packed(t, name);
    SumFinish finish{};
    finish.epilogue = epilogue_of(t);
    trellis_product({t.integers(t.rows * t.depth), t.depth, parameters, true, t.rows, nullptr,
                     matrix, 0, t.size, t.aligned_scratch(t.kernels.scratch_bytes(matrix, t.rows)),
                     finish});
  }
}

CHECK_KERNEL(hadamard) {
  const int64_t count = t.size * kHadamardOrder;
  for (const bool is_transposed : {false, true}) {
    hadamard({t.floats(count), t.floats(count), t.floats(count), count, is_transposed,
              t.scratch<float>(count), t.output(count)});
  }
}

CHECK_KERNEL(round_to_trellis) {
  const Format& format = format_named(kTrellises[t.size % 4]);
  const int64_t padded = round_up(14 * t.size, kPanelColumns);
  // Whole numbers make many ties.
  const float* targets = t.size % 3 == 0 ? t.integers<float>(padded, -70, 70) : t.floats(padded);
  round_to_trellis({targets, 14 * t.size, format.levels, format.bits, t.output<uint8_t>(padded),
                    t.output(padded)});
}

CHECK_KERNEL(add_scaled_rows) {
  const int64_t count = t.size * kPanelColumns;
  add_scaled_rows({t.floats(t.rows * count), count}, t.floats(t.rows), t.rows, count,
                  t.output(count));
}

CHECK_KERNEL(quantize_row) {
  for (const RowScaling scaling : {RowScaling::kSymmetric, RowScaling::kAffine}) {
    t.keep(quantize_row(t.floats(t.size), t.size, scaling, t.output<uint8_t>(t.size)));
  }
}

CHECK_KERNEL(quantize_rows) {
  for (const RowScaling scaling : {RowScaling::kSymmetric, RowScaling::kAffine}) {
    quantize_rows({t.floats(t.rows * t.size), t.size, t.rows, t.size,
                   t.size % 2 == 0 ? t.floats(t.size) : nullptr,
                   t.size % 3 == 0 ? t.floats(t.size) : nullptr, scaling,
                   t.output<uint8_t>(t.rows * t.size), t.size, t.output<RowQuantization>(t.rows)});
  }
}

CHECK_KERNEL(quantize_groups) {
  quantize_groups(t.floats(t.size * kGroupDepth), t.size, t.output<int8_t>(t.size * kGroupDepth),
                  t.output<GroupParameters>(t.size));
}

// The t.rows pixels in two runs.
template <typename T>
TapRuns<T> runs_of(Trial& t, int64_t taps, int64_t channels) {
  const int64_t step = channels * (1 + t.size % 2);
  auto* runs = t.scratch<TapRun<T>>(2);
  int64_t count = 0;
  for (const int64_t pixels : {t.rows - t.rows / 3, t.rows / 3}) {
    const T** pointers = t.scratch<const T*>(taps + 1);
    for (int64_t tap = 0; pixels > 0 && tap <= taps; ++tap) {
      if constexpr (std::is_same_v<T, float>) {
        pointers[tap] = t.floats((pixels - 1) * step + channels);
      } else {
        pointers[tap] = t.integers((pixels - 1) * step + channels);
      }
    }
    runs[count] = {pointers, pixels};
    count += pixels > 0 ? 1 : 0;
  }
  return {runs, count, taps, step, channels};
}

CHECK_KERNEL(float_depthwise) {
  float_depthwise({runs_of<float>(t, 3, t.size), t.floats(3 * t.size), epilogue_of(t)});
}

CHECK_KERNEL(code_depthwise) {
  if (t.size < kPanelColumns) {
    return t.keep(0);
  }
  for (const int64_t taps : {4, 9, 14}) {
    const int8_t* bytes = t.integers<int8_t>(taps * t.size, INT8_MIN, INT8_MAX);
    auto* words = t.scratch<int16_t>(round_up(taps, 2) * t.size);
    for (int64_t i = 0; i < taps * t.size; ++i) {
      const auto [tap, channel] = std::div(i, t.size);
      words[(tap / 2 * t.size + channel) * 2 + tap % 2] = int16_t{bytes[i]};
    }
    for (const SumFinish& finish : finishes_of(t)) {
      code_depthwise({runs_of<uint8_t>(t, taps, t.size),
                      {0.5F, 7},
                      words,
                      bytes,
                      t.integers<int32_t>(t.size),
                      finish});
    }
  }
  code_depthwise({runs_of<uint8_t>(t, 4, t.size),
                  {0.5F, 7},
                  t.integers<int16_t>(4 * t.size, -255, 255),
                  nullptr,
                  t.integers<int32_t>(t.size),
                  finishes_of(t).front()});
}

CHECK_KERNEL(winograd) {
  const int64_t channels = kPanelColumns * (1 + t.size % 2);
  const int64_t columns = round_up(t.size, kPanelColumns);
  const int64_t rows = round_up(t.rows, 2);
  std::array<WinogradLine, 2> lines{};
  for (const int64_t side : {0, 1}) {
    const int64_t pixels = 2 * t.rows - side;
    lines[side] = {0, side, pixels, {}};
    lines[side].finish.epilogue.output_stride = columns;
    lines[side].finish.sums = t.output<int32_t>(pixels * columns);
  }
  winograd({runs_of<uint8_t>(t, kWinogradPlaces, channels),
            rows,
            {0.5F, 7},
            t.integers<int16_t>(kWinogradPlaces * channels * columns, -2295, 2295),
            channels * columns,
            t.integers<int32_t>(columns),
            columns,
            lines.data(),
            2,
            t.scratch<int16_t>(kWinogradPlaces * (rows * channels + 2 * kPanelColumns)),
            t.scratch<int32_t>(kWinogradPlaces * (rows * kWinogradColumns + kPanelColumns))});
}

CHECK_KERNEL(max_floats) { max_floats(window_of<float>(t)); }
CHECK_KERNEL(max_codes) { max_codes(window_of<uint8_t>(t)); }
CHECK_KERNEL(average_floats) { average_floats(window_of<float>(t), 7); }
CHECK_KERNEL(average_codes) { average_codes(window_of<uint8_t>(t), 120, 0.3F, kRange); }

CHECK_KERNEL(combine_codes) {
  for (const bool is_product : {false, true}) {
    combine_codes({is_product,
                   {t.integers(t.size), 1, 7, 0.007F},
                   {t.integers(t.size), t.size % 2, 99, 0.9F},
                   t.size,
                   kRange,
                   t.output<uint8_t>(t.size)});
  }
}

CHECK_KERNEL(attention) {
  const int64_t queries = 2 * t.rows;
  const int64_t keys = t.size;
  const int64_t size = t.depth;
  const VisibleKeys visible{keys / 5, keys, -1e4F, false};
  attention({{t.floats(queries * size), size},
             {t.floats(keys * size), size},
             {t.floats(keys * size), size},
             {t.floats(keys), 0},
             &visible,
             queries,
             size,
             size,
             0.02F,
             false,
             t.output(queries * size),
             size,
             t.scratch<float>(round_up(keys, kPanelColumns) * size),
             t.scratch<float>(keys * round_up(size, kPanelColumns)),
             t.scratch<float>(kQueryTile * round_up(keys, kPanelColumns)),
             t.scratch<float>(kQueryTile * round_up(size, kPanelColumns))});
}

CHECK_KERNEL(paged_attention) {
  const int64_t size = t.depth;
  const int64_t padded = round_up(size, kPanelColumns);
  const int64_t queries = 1 + t.size % 15;
  for (const bool is_int8 : {false, true}) {
    const int64_t values_at = kPageTokens * (is_int8 ? 4 + size : 4 * size);
    const int64_t bytes = values_at + kPageTokens * (is_int8 ? 4 + padded : 4 * padded);
    // The bytes of floats also serve as codes, and as their scales.
    std::array<const uint8_t*, 3> pages{};
    std::ranges::generate(pages, [&] { return reinterpret_cast<uint8_t*>(t.floats(bytes / 4)); });
    std::vector<int64_t> visible;
    std::vector<float*> outputs;
    for (int64_t query = 0; query < queries; ++query) {
      visible.push_back(2 * t.size + query / 2);
      outputs.push_back(t.output(size));
    }
    const int64_t stride = round_up(visible.back(), kPageTokens);
    paged_attention({pages.data(),
                     0,
                     values_at,
                     0,
                     is_int8,
                     size,
                     size,
                     {t.floats(queries * size), size},
                     visible.data(),
                     queries,
                     is_int8 ? 2e-4F : 0.02F,
                     false,
                     outputs.data(),
                     t.scratch<float>(queries * stride),
                     stride,
                     t.scratch<float>(queries * padded),
                     t.scratch<float>(kPageTokens * padded)});
  }
}

// Three pages with 2 x t.size tokens, which arrive in two pieces.
CodePages code_pages(decltype(Kernels::write_pages) write_pages, Trial& t, bool is_int8) {
  const int64_t block = code_block_bytes(t.depth, is_int8);
  auto** pages = t.scratch<uint8_t*>(3);
  std::generate_n(pages, 3, [&] { return t.output<uint8_t>(2 * block); });
  const CodePages cache{pages, 0, block, is_int8, t.depth, t.depth};
  for (const int64_t first : {int64_t{0}, t.size}) {
    write_pages({cache,
                 {t.floats(t.size * t.depth), t.depth},
                 {t.floats(t.size * t.depth), t.depth},
                 first,
                 t.size,
                 t.scratch<int16_t>(2 * kPanelColumns * round_up(t.depth, kPanelColumns))});
  }
  return cache;
}

CHECK_KERNEL(write_pages) {
  code_pages(write_pages, t, false);
  code_pages(write_pages, t, true);
}

CHECK_KERNEL(integer_attention) {
  const int64_t count = 1 + t.size % kIntegerQueries;
  const int64_t keys = 2 * t.size;
  const int64_t rows = round_up(count, 2);
  const int64_t stride = round_up(keys, kPanelColumns);
  const int64_t padded = round_up(t.depth, kPanelColumns);
  for (const bool is_int8 : {false, true}) {
    std::vector<IntegerQuery> queries;
    for (int64_t i = 0; i < count; ++i) {
      const float* query = t.floats(t.depth);
      const int64_t end = std::max<int64_t>(keys - i % 3, keys / 5 + 1);
      queries.push_back({query,
                         i % 8 == 7 ? t.floats(end) : nullptr,
                         {keys / 5, end, -6, false},
                         t.output(t.depth),
                         query,
                         query});
    }
    integer_attention({code_pages(t.kernels.write_pages, t, is_int8), queries.data(), count, 0.02F,
                       t.size % 4 == 0 ? 0.1F : 0, false, stride, t.scratch<int16_t>(rows * padded),
                       t.scratch<float>(stride), t.scratch<float>(stride),
                       t.scratch<int32_t>(rows * stride), t.scratch<int16_t>(rows * stride),
                       t.scratch<int32_t>(rows * padded)});
  }
}

CHECK_KERNEL(softmax) { softmax(t.floats(t.size), t.size, t.output(t.size)); }

CHECK_KERNEL(layer_norm) {
  layer_norm(t.floats(t.rows * t.size), t.rows, t.size, t.floats(t.size),
             t.size % 2 == 0 ? t.floats(t.size) : nullptr, 1e-5F, t.output(t.rows * t.size));
}

CHECK_KERNEL(rms_norm) {
  rms_norm(t.floats(t.size), t.size, t.size % 2 == 0 ? t.floats(t.size) : nullptr, 1e-5F,
           t.output(t.size));
}

CHECK_KERNEL(rotate) {
  rotate(t.floats(2 * t.size), t.floats(2 * t.size), t.floats(2 * t.size), t.size,
         t.output(2 * t.size));
}

CHECK_KERNEL(sum) { t.keep(sum(t.floats(t.size), t.size)); }

CHECK_KERNEL(unary) {
  for (int index = 0; index <= static_cast<int>(Unary::kSilu); ++index) {
    const auto function = static_cast<Unary>(index);
    // The sign of a NaN is not promised, so the square root gets no negative number.
    float* x = t.floats(t.size);
    std::for_each_n(x, function == Unary::kSqrt ? t.size : 0, [](float& own) { own += 5; });
    unary(function, x, t.size, t.output(t.size));
  }
}

CHECK_KERNEL(binary) {
  for (int index = 0; index <= static_cast<int>(Binary::kMin); ++index) {
    for (const auto& [a_step, b_step] : {std::pair(1, 1), std::pair(0, 1), std::pair(1, 0)}) {
      binary(static_cast<Binary>(index), t.floats(a_step == 0 ? 1 : t.size), a_step,
             t.floats(b_step == 0 ? 1 : t.size), b_step, t.size, t.output(t.size));
    }
  }
}

CHECK_KERNEL(quantize) {
  for (const CodeType type :
       {CodeType::kInt8, CodeType::kUInt8, CodeType::kInt16, CodeType::kUInt16}) {
    const bool is_signed = type == CodeType::kInt8 || type == CodeType::kInt16;
    for (const bool per_element : {false, true}) {
      const Affine affine{t.floats(t.size), t.integers<float>(t.size, 0, 9), per_element};
      quantize({t.floats(t.size), t.size, affine, t.size % 3 == 0, is_signed ? -12.0F : 0, 20, type,
                t.output<uint8_t>(type >= CodeType::kInt16 ? 2 * t.size : t.size)});
    }
  }
}

CHECK_KERNEL(dequantize) {
  for (const auto& [type, bytes] : {std::pair(CodeType::kInt8, 1), std::pair(CodeType::kUInt8, 1),
                                    std::pair(CodeType::kInt16, 2), std::pair(CodeType::kUInt16, 2),
                                    std::pair(CodeType::kInt32, 4)}) {
    for (const bool per_element : {false, true}) {
      dequantize(t.integers(bytes * t.size), type, t.size,
                 {t.floats(t.size), t.floats(t.size), per_element}, t.output(t.size));
    }
  }
}

CHECK_KERNEL(widen_range) {
  widen_range(t.floats(t.size), t.size, false, t.output(1), t.output(1));
  widen_range(t.floats(t.size), t.size, true, t.output(t.size), t.output(t.size));
}

CHECK_KERNEL(range_costs) {
  for (const bool interleaved : {false, true}) {
    range_costs(t.floats(interleaved ? t.size * kRangeCandidates : t.size), t.size, interleaved,
                t.floats(kRangeCandidates), t.integers<float>(kRangeCandidates, 6, 9), 15,
                t.output(kRangeCandidates));
  }
}

CHECK_KERNEL(fit_grid) { t.keep(fit_grid(t.floats(t.size), t.size, {0.5F, -4, 2, 15})); }

CHECK_KERNEL(sum_bags) {
  const int64_t columns = 4 * t.size;
  const std::array<int64_t, 4> indices{0, t.rows - 1, t.rows / 2, t.rows - 1};
  const std::array<int64_t, 4> offsets{0, 3, 3, 4};
  for (const int bits : {8, 4, 2}) {
    const int64_t row_bytes = columns * bits / 8 + (bits == 8 ? 8 : 4);
    // With one bit clear in every byte, all scales and biases are finite.
    uint8_t* table = t.integers(t.rows * row_bytes);
    std::for_each_n(table, t.rows * row_bytes, [](uint8_t& byte) { byte &= 0xBF; });
    sum_bags({table, t.rows * row_bytes, row_bytes, columns, bits, indices.data(), 4,
              t.size % 2 == 0 ? t.floats(4) : nullptr, offsets.data(), 3, t.output(3 * columns)});
  }
}

CHECK_KERNEL(dither) { dither(t.floats(t.size), t.size, 0.3F, {1, 2}, t.output(t.size)); }

CHECK_KERNEL(add_scaled_sums) {
  float* y = t.output(t.size);
  std::copy_n(t.floats(t.size), t.size, y);
  add_scaled_sums(t.integers<int32_t>(t.size, INT32_MIN, INT32_MAX), t.size, 1e-9F,
                  t.floats(t.size), y);
}

CHECK_KERNEL(transpose_floats) {
  transpose_floats({t.floats(t.size * t.depth), t.depth}, t.size, t.depth,
                   t.output(t.size * t.depth), t.size);
}

// Each backend counts its own number of operations for a round.
CHECK_KERNEL(int8_peak) {
  const int64_t one_round = int8_peak(1);
  EXPECT_GT(one_round, 0);
  t.keep(int8_peak(t.rows) / one_round);
}

void expect_same_on_every_backend(FunctionRef<void(Trial&)> check) {
  for (int64_t size = 1; size <= 70; ++size) {
    Trial portable(find_backend("portable"), size);
    check(portable);
    ASSERT_TRUE(portable.has_outputs());
    for (const Kernels* kernels : usable_backends()) {
      if (kernels != &portable.kernels) {
        Trial trial(*kernels, size);
        check(trial);
        ASSERT_EQ(trial.digest(), portable.digest()) << kernels->name << " at size " << size;
      }
    }
  }
}

#define SAMEBITS_KERNEL(kernel, ...)                                                     \
  TEST(EveryKernel, kernel) {                                                            \
    expect_same_on_every_backend([](Trial& t) { check_##kernel(t.kernels.kernel, t); }); \
  }
#include "samebits/kernels/kernel_list.h"
#undef SAMEBITS_KERNEL

TEST(Kernels, SumIgnoresZerosOnEitherSide) {
  const Tensor x = seeded_uniform({100}, 1, 1);
  for (const Kernels* kernels : usable_backends()) {
    for (int64_t before = 0; before < 40; ++before) {
      std::vector<float> padded(before + 100 + before / 3);
      std::copy_n(x.data<float>(), 100, padded.begin() + before);
      EXPECT_EQ(kernels->sum(padded.data(), std::ssize(padded)),
                kernels->sum(x.data<float>(), 100));
    }
  }
}

#if defined(__x86_64__)
TEST(Kernels, KeepDenormalsWhenTheHostFlushesThem) {
  constexpr unsigned kFlushToZero = 0x8040;
  const Tensor x = Tensor::filled(DType::kFloat32, {200, 1}, FLT_TRUE_MIN);
  const Tensor one = Tensor::filled(DType::kFloat32, {1, 1}, 1.0F);
  const unsigned before = _mm_getcsr();
  _mm_setcsr(before | kFlushToZero);
  on_every_backend([&](const Context& context) {
    EXPECT_TRUE(Linear::from_float(context, one, {})(context.pool, x).same_bytes(x));
    EXPECT_EQ(_mm_getcsr() & kFlushToZero, kFlushToZero);
  });
  _mm_setcsr(before);
}
#endif

}  // namespace

}  // namespace samebits
