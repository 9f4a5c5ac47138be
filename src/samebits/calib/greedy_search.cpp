#include "samebits/calib/greedy_search.h"

#include <array>
#include <cmath>

#include "samebits/base/float_mode.h"
#include "samebits/base/interrupt.h"
#include "samebits/calib/range.h"
#include "samebits/ops/quantize.h"

namespace samebits {

namespace {

constexpr int64_t kMostBins = int64_t{1} << 20;
constexpr int64_t kMostBits = 16;

// Four steps can reach 15 ranges, so one pass over a single row prices them all, a lane each.
constexpr int kStepsAhead = 4;

constexpr int lane_of(int raised, int lowered) {
  return (raised + lowered) * (raised + lowered + 1) / 2 + lowered;
}

// With fewer rows than this, looking ahead in each is faster than a lane for each.
constexpr int64_t kFewestTogether = 8;

struct Candidates {
  void set(size_t lane, Interval range) {
    lows[lane] = range.low;
    highs[lane] = range.high;
  }
  void price(const Kernels& kernels, const float* input, int64_t count, bool interleaved,
             float top_code) {
    kernels.range_costs(input, count, interleaved, lows.data(), highs.data(), top_code,
                        costs.data());
  }

  std::array<float, kRangeCandidates> lows{};
  std::array<float, kRangeCandidates> highs{};
  std::array<float, kRangeCandidates> costs{};
};

// The extremes of a row of `values`. Throws ValueError, naming the element, if one is not finite.
Interval finite_extremes(const Kernels& kernels, const Tensor& values, int64_t row,
                         const char* name) {
  const int64_t columns = values.shape().back();
  const Interval whole =
      extremes(kernels, std::span(values.data<float>() + row * columns, columns));
  if (std::isnan(whole.low)) {
    refuse_non_finite(values, name);
  }
  return whole;
}

}  // namespace

// The search in one row, which moves either end of the row's range inwards at each step.
class GreedySearch::Walk {
 public:
  Walk(const GreedySearch& search, Interval whole)
      : step_((whole.high - whole.low) / search.bins_),
        narrowest_(search.kept_bins_ * step_),
        current_(whole),
        best_(whole) {}

  bool goes_on() const { return !stuck_ && current_.low + narrowest_ < current_.high; }
  Interval current() const { return current_; }
  Interval raised(Interval range) const { return {range.low + step_, range.high}; }
  Interval lowered(Interval range) const { return {range.low, range.high - step_}; }
  Interval best() const { return best_; }

  // Takes the costs of the current range and of its two successors. Returns whether it raised.
  bool advance(float cost, float if_raised, float if_lowered) {
    best_cost_ = std::exchange(started_, true) ? best_cost_ : cost;
    if (cost < if_raised && cost < if_lowered && cost < best_cost_) {
      best_ = current_;
      best_cost_ = cost;
    }
    const bool raises = if_raised < if_lowered;
    const Interval next = raises ? raised(current_) : lowered(current_);
    // The step may be too small to move a float; PyTorch then loops for ever.
    stuck_ = next.low == current_.low && next.high == current_.high;
    current_ = next;
    return raises;
  }

 private:
  float step_;
  float narrowest_;
  Interval current_;
  Interval best_;
  float best_cost_ = 0;
  bool started_ = false;
  bool stuck_ = false;
};

Interval extremes(const Kernels& kernels, std::span<const float> row) {
  if (row.empty()) {
    return {0, 0};
  }
  Interval whole{row[0], row[0]};
  kernels.widen_range(row.data(), std::ssize(row), false, &whole.low, &whole.high);
  for (float* end : {&whole.low, &whole.high}) {
    if (const auto zero = *end == 0 ? std::find(row.begin(), row.end(), 0.0F) : row.end();
        zero != row.end()) {
      *end = *zero;
    }
  }
  return whole;
}

GreedySearch::GreedySearch(int64_t n_bins, double ratio, int64_t bit_width) {
  if (n_bins < 1 || n_bins > kMostBins) {
    throw ValueError("n_bins is ", n_bins, "; it must be from 1 to ", kMostBins);
  }
  if (!(ratio >= 0 && ratio <= 1)) {
    throw ValueError("ratio is ", ratio, "; it must be from 0 to 1");
  }
  if (bit_width < 1 || bit_width > kMostBits) {
    throw ValueError("bit_width is ", bit_width, "; it must be from 1 to ", kMostBits);
  }
  const StandardFloatMode mode;
  bins_ = static_cast<float>(n_bins);
  kept_bins_ = static_cast<float>(static_cast<double>(n_bins) * (1 - ratio));
  top_code_ = static_cast<float>((1 << bit_width) - 1);
}

Interval GreedySearch::search_one(const Kernels& kernels, std::span<const float> row,
                                  Interval whole) const {
  Walk walk(*this, whole);
  while (walk.goes_on()) {
    poll_interrupt();
    Candidates ahead;
    Interval start = walk.current();
    for (int raised = 0; raised <= kStepsAhead; ++raised, start = walk.raised(start)) {
      Interval range = start;
      for (int lowered = 0; raised + lowered <= kStepsAhead;
           ++lowered, range = walk.lowered(range)) {
        ahead.set(lane_of(raised, lowered), range);
      }
    }
    ahead.price(kernels, row.data(), std::ssize(row), false, top_code_);
    for (int raised = 0, lowered = 0; raised + lowered < kStepsAhead && walk.goes_on();) {
      const auto cost = [&](int up, int down) {
        return ahead.costs[lane_of(raised + up, lowered + down)];
      };
      ++(walk.advance(cost(0, 0), cost(1, 0), cost(0, 1)) ? raised : lowered);
    }
  }
  return walk.best();
}

void GreedySearch::search_together(const Kernels& kernels, const float* rows, int64_t columns,
                                   std::span<Interval> ranges) const {
  std::vector<float> interleaved(columns * kRangeCandidates);
  kernels.transpose_floats({rows, columns}, std::ssize(ranges), columns, interleaved.data(),
                           kRangeCandidates);
  std::vector<Walk> walks;
  Candidates current;
  for (const Interval whole : ranges) {
    current.set(walks.size(), whole);
    walks.emplace_back(*this, whole);
  }
  current.price(kernels, interleaved.data(), columns, true, top_code_);
  while (std::any_of(walks.begin(), walks.end(), [](const Walk& walk) { return walk.goes_on(); })) {
    poll_interrupt();
    Candidates raised;
    Candidates lowered;
    for (size_t lane = 0; lane < walks.size(); ++lane) {
      raised.set(lane, walks[lane].raised(walks[lane].current()));
      lowered.set(lane, walks[lane].lowered(walks[lane].current()));
    }
    raised.price(kernels, interleaved.data(), columns, true, top_code_);
    lowered.price(kernels, interleaved.data(), columns, true, top_code_);
    for (size_t lane = 0; lane < walks.size(); ++lane) {
      if (walks[lane].goes_on()) {
        const bool raises =
            walks[lane].advance(current.costs[lane], raised.costs[lane], lowered.costs[lane]);
        current.costs[lane] = (raises ? raised : lowered).costs[lane];
      }
    }
  }
  std::ranges::transform(walks, ranges.begin(), &Walk::best);
}

void GreedySearch::run(const Kernels& kernels, const float* rows, int64_t columns,
                       std::span<Interval> ranges) const {
  for (int64_t row = 0; row < std::ssize(ranges);) {
    const int64_t together = std::min(kRangeCandidates, std::ssize(ranges) - row);
    if (together >= kFewestTogether) {
      search_together(kernels, rows + row * columns, columns, ranges.subspan(row, together));
      row += together;
    } else {
      ranges[row] = search_one(kernels, std::span(rows + row * columns, columns), ranges[row]);
      ++row;
    }
  }
}

RowRanges choose_qparams_rowwise(const Context& context, const Tensor& table,
                                 const GreedySearch& search) {
  if (table.rank() != 2) {
    throw ValueError("table has shape ", table.shape(), "; it must be [rows, columns]");
  }
  const Tensor values = as_float32(context, table, "table");
  const int64_t rows = table.shape()[0];
  const int64_t columns = table.shape()[1];
  RowRanges ranges{{DType::kFloat32, {rows}}, {DType::kFloat32, {rows}}};
  context.pool.for_ranges(rows, columns * kRangeCandidates, [&](int64_t begin, int64_t end) {
    std::vector<Interval> found;
    for (int64_t row = begin; row < end; ++row) {
      found.push_back(finite_extremes(context.kernels, values, row, "table"));
    }
    search.run(context.kernels, values.data<float>() + begin * columns, columns, found);
    for (int64_t row = begin; row < end; ++row) {
      ranges.min.data<float>()[row] = found[row - begin].low;
      ranges.max.data<float>()[row] = found[row - begin].high;
    }
  });
  return ranges;
}

RowRanges choose_qparams_optimized(const Context& context, const Tensor& x, int64_t numel,
                                   const GreedySearch& search) {
  if (numel > x.count() || numel < std::min<int64_t>(1, x.count())) {
    throw ValueError("numel is ", numel, "; it must be from ", std::min<int64_t>(1, x.count()),
                     " to ", x.count(), ", the size of x");
  }
  const StandardFloatMode mode;
  const Tensor values = as_float32(context, Tensor(x.dtype(), {numel}, x.data()), "x");
  Interval found = finite_extremes(context.kernels, values, 0, "x");
  search.run(context.kernels, values.data<float>(), numel, {&found, 1});
  return {Tensor::of(std::vector{found.high}), Tensor::of(std::vector{found.low})};
}

}  // namespace samebits
