#include "samebits/calib/summary.h"

#include <bit>
#include <cmath>
#include <mutex>

namespace samebits {

namespace {

constexpr int kDigitBits = 32;
constexpr int64_t kDigitMask = (int64_t{1} << kDigitBits) - 1;
// The smallest square is (2^-149)^2.
constexpr int kUnitExponent = -298;
constexpr int kMantissaBits = 23;

constexpr int kLowBits = 16;
constexpr int64_t kKeysPerSign = 0x7F80;  // those of the finite floats

// Values are summarised in pieces of this many, so that no digit overflows between carries.
constexpr size_t kPiece = size_t{1} << 20;
// From this many values, counting into every possible bin beats sorting.
constexpr size_t kDenseFrom = 2048;

uint32_t magnitude_bits(float x) { return std::bit_cast<uint32_t>(x) & INT32_MAX; }

Histogram::Bin bin_of(float x) {
  const int64_t high = magnitude_bits(x) >> kLowBits;
  return {x < 0 ? -1 - high : high, 1, magnitude_bits(x) & ((1 << kLowBits) - 1)};
}

// Joins neighbours that have the same key.
void join_equal(std::vector<Histogram::Bin>& bins) {
  size_t kept = 0;
  for (const Histogram::Bin& bin : bins) {
    if (kept > 0 && bins[kept - 1].key == bin.key) {
      bins[kept - 1].count += bin.count;
      bins[kept - 1].low_bits_sum += bin.low_bits_sum;
    } else {
      bins[kept++] = bin;
    }
  }
  bins.resize(kept);
}

bool by_key(const Histogram::Bin& a, const Histogram::Bin& b) { return a.key < b.key; }

std::vector<Histogram::Bin> count_densely(std::span<const float> values) {
  // Left all zero after each use.
  thread_local std::vector<std::array<int64_t, 2>> counters(2 * kKeysPerSign);
  std::vector<Histogram::Bin> bins;
  bins.reserve(std::min(values.size(), counters.size()));
  for (const float x : values) {
    const Histogram::Bin one = bin_of(x);
    auto& [count, sum] = counters[one.key + kKeysPerSign];
    if (count++ == 0) {
      bins.push_back(one);
    }
    sum += one.low_bits_sum;
  }
  for (Histogram::Bin& bin : bins) {
    const auto [count, sum] = std::exchange(counters[bin.key + kKeysPerSign], {});
    bin = {bin.key, count, sum};
  }
  return bins;
}

void add_piece(Summary& summary, Needs needs, std::span<const float> values) {
  if (needs == Needs::kSquares) {
    summary.squares.add(values);
  } else {
    summary.histogram.add(values);
  }
}

// Summarises the runs [begin, end) of a group. Short runs are gathered first.
Summary summarize_runs(const float* x, const GroupElements& group, int64_t begin, int64_t end,
                       Needs needs) {
  Summary summary;
  std::vector<float> gathered;
  for (int64_t at = begin; at < end;) {
    const int64_t count = std::min(group.run_length - at % group.run_length, end - at);
    const std::span run(x + group.start_of(at / group.run_length) + at % group.run_length, count);
    if (run.size() >= kPiece) {
      add_piece(summary, needs, run);
    } else {
      gathered.insert(gathered.end(), run.begin(), run.end());
    }
    at += count;
    if (gathered.size() >= kPiece || at == end) {
      add_piece(summary, needs, gathered);
      gathered.clear();
    }
  }
  return summary;
}

}  // namespace

void SquareSum::add(std::span<const float> values) {
  words.resize(kWords);
  words[0] += std::ssize(values);
  for (; !values.empty(); values = values.subspan(std::min(kPiece, values.size()))) {
    for (const float x : values.first(std::min(kPiece, values.size()))) {
      // |x| = mantissa * 2^(exponent - 149)
      const uint32_t exponent = std::max(magnitude_bits(x) >> kMantissaBits, 1U) - 1;
      const uint64_t mantissa = magnitude_bits(x) - (exponent << kMantissaBits);
      const uint64_t square = mantissa * mantissa;
      const uint32_t shift = 2 * exponent % kDigitBits;
      int64_t* digit = &words[1 + 2 * exponent / kDigitBits];
      const uint64_t rest = square >> (kDigitBits - shift);
      digit[0] += static_cast<int64_t>(square << shift & kDigitMask);
      digit[1] += static_cast<int64_t>(rest & kDigitMask);
      digit[2] += static_cast<int64_t>(rest >> kDigitBits);
    }
    carry();
  }
}

void SquareSum::carry() {
  for (size_t digit = 1; digit + 1 < words.size(); ++digit) {
    words[digit + 1] += words[digit] >> kDigitBits;
    words[digit] &= kDigitMask;
  }
}

void SquareSum::merge(const SquareSum& other) {
  words.resize(std::max(words.size(), other.words.size()));
  std::transform(other.words.begin(), other.words.end(), words.begin(), words.begin(),
                 std::plus<>());
  carry();
}

double SquareSum::root_mean_square() const {
  double total = 0;
  for (size_t digit = 1; digit < words.size(); ++digit) {
    total += std::ldexp(static_cast<double>(words[digit]),
                        kUnitExponent + kDigitBits * static_cast<int>(digit - 1));
  }
  return total == 0 ? 0 : std::sqrt(total / static_cast<double>(words[0]));
}

float Histogram::Bin::value() const {
  const int64_t bits =
      ((key < 0 ? -1 - key : key) << kLowBits) + (low_bits_sum + count / 2) / count;
  const auto size = std::bit_cast<float>(static_cast<uint32_t>(bits));
  return key < 0 ? -size : size;
}

bool Histogram::Bin::is_valid() const {
  constexpr int64_t kMostValues = int64_t{1} << 46;
  return key >= -kKeysPerSign && key < kKeysPerSign && count > 0 && count < kMostValues &&
         low_bits_sum >= 0 && low_bits_sum <= count * ((1 << kLowBits) - 1);
}

void Histogram::add(std::span<const float> values) {
  Histogram added;
  if (values.size() >= kDenseFrom) {
    added.bins = count_densely(values);
  } else {
    std::transform(values.begin(), values.end(), std::back_inserter(added.bins), bin_of);
  }
  std::sort(added.bins.begin(), added.bins.end(), by_key);
  merge(added);
}

void Histogram::merge(const Histogram& other) {
  std::vector<Bin> both(bins.size() + other.bins.size());
  std::merge(bins.begin(), bins.end(), other.bins.begin(), other.bins.end(), both.begin(), by_key);
  join_equal(both);
  bins.assign(both.begin(), both.end());
}

void Summary::merge(const Summary& other) {
  squares.merge(other.squares);
  histogram.merge(other.histogram);
}

void summarize(const Context& context, const Tensor& x, const Grouping& grouping, Needs needs,
               FunctionRef<void(int64_t, const Summary&)> take) {
  const auto* values = x.data<float>();
  if (grouping.groups() == 1 && needs != Needs::kRangeOnly) {
    Summary whole;
    std::mutex mutex;
    context.pool.for_ranges(x.count(), 1, [&](int64_t begin, int64_t end) {
      const Summary part = summarize_runs(values, grouping.elements_of(0), begin, end, needs);
      const std::lock_guard lock(mutex);
      whole.merge(part);
    });
    take(0, whole);
    return;
  }
  const int64_t cost =
      needs == Needs::kRangeOnly ? 1 : x.count() / std::max<int64_t>(grouping.groups(), 1);
  context.pool.for_ranges(grouping.groups(), cost, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      if (needs == Needs::kRangeOnly) {
        take(group, {});
        continue;
      }
      const GroupElements elements = grouping.elements_of(group);
      take(group, summarize_runs(values, elements, 0, elements.runs * elements.run_length, needs));
    }
  });
}

}  // namespace samebits
