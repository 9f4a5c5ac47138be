#include "samebits/graph/dim.h"

#include <algorithm>
#include <iomanip>

#include "samebits/base/checked.h"

namespace samebits {

namespace {

constexpr const char* kUnknown = "?";
// Past these an expression is forgotten, so that no graph can make one grow without bound.
constexpr size_t kLongestText = 200;
constexpr size_t kMostSymbols = 16;

bool is_plain(char c) {
  return c == '_' || (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

bool never_equal(const Dim& a, const Dim& b) {
  return a.is_constant() && b.is_constant() && a != b;
}

}  // namespace

Dim Dim::of(Symbol symbol) {
  Dim dim;
  dim.symbols_.push_back(symbol.text.size() > kLongestText ? Symbol{kUnknown, {}, {}}
                                                           : std::move(symbol));
  return dim;
}

Dim Dim::named(const std::string& name) {
  // Quoting keeps a model's names apart from numbers and from the expressions made here.
  const bool plain = std::all_of(name.begin(), name.end(), is_plain) && name[0] > '9';
  return of({plain ? name : concat(std::quoted(name)), {}, {}});
}

Dim Dim::opaque(int64_t value_id, int64_t axis) {
  return of({concat(kUnknown, value_id, '.', axis), {}, {}});
}

Dim Dim::unknown() { return of({kUnknown, {}, {}}); }

const Dim::Symbol* Dim::single_symbol() const {
  return factor_ == 1 && symbols_.size() == 1 ? symbols_.data() : nullptr;
}

bool Dim::is_unknown() const { return single_symbol() != nullptr && symbols_[0].text == kUnknown; }

std::string Dim::text() const {
  std::string result = factor_ == 1 && !is_constant() ? "" : std::to_string(factor_);
  for (const Symbol& symbol : symbols_) {
    result += (result.empty() ? "" : "*") + symbol.text;
  }
  return result;
}

Dim operator*(const Dim& a, const Dim& b) {
  if (a.is_unknown() || b.is_unknown() || a.symbols_.size() + b.symbols_.size() > kMostSymbols) {
    return Dim::unknown();
  }
  Dim result(checked_mul(a.factor_, b.factor_));
  if (result.factor_ != 0) {
    std::merge(a.symbols_.begin(), a.symbols_.end(), b.symbols_.begin(), b.symbols_.end(),
               std::back_inserter(result.symbols_));
  }
  return result;
}

Dim operator+(const Dim& a, const Dim& b) {
  if (a.is_unknown() || b.is_unknown()) {
    return Dim::unknown();
  }
  if (a == 0 || b == 0) {
    return a == 0 ? b : a;
  }
  if (a.symbols_ == b.symbols_) {
    Dim sum = a;
    sum.factor_ = checked_add(a.factor_, b.factor_);
    return sum.factor_ == 0 ? Dim(0) : sum;
  }
  if (!a.is_never_negative() || !b.is_never_negative()) {
    return Dim::unknown();
  }
  return Dim::of({concat('(', std::max(a, b), '+', std::min(a, b), ')'), {}, {}});
}

Dim exact_quotient(const Dim& a, const Dim& b) {
  if (a.is_unknown() || b.is_unknown() || b.factor_ <= 0 || a.factor_ % b.factor_ != 0 ||
      !std::includes(a.symbols_.begin(), a.symbols_.end(), b.symbols_.begin(), b.symbols_.end())) {
    return Dim::unknown();
  }
  Dim result(a.factor_ / b.factor_);
  std::set_difference(a.symbols_.begin(), a.symbols_.end(), b.symbols_.begin(), b.symbols_.end(),
                      std::back_inserter(result.symbols_));
  return result;
}

Dim floor_quotient(const Dim& dim, int64_t offset, int64_t divisor) {
  if (dim.is_unknown() || (offset == 0 && divisor == 1)) {
    return dim;
  }
  return Dim::of(
      {concat("((", dim, std::showpos, offset, std::noshowpos, ")/", divisor, ')'), {}, {}});
}

Dim capped(const Dim& dim, int64_t limit) {
  if (dim.is_constant() || limit == 0) {
    return std::min(dim.factor_, limit);
  }
  return dim.is_unknown() ? dim : Dim::of({concat("min(", dim, ',', limit, ')'), {}, dim.text()});
}

// min(x, limit) is 1 or x whenever it broadcasts with x at all: so it is with position tables.
bool Dim::absorbs(const Dim& other) const {
  const Symbol* mine = single_symbol();
  const Symbol* theirs = other.single_symbol();
  return (theirs != nullptr && theirs->uncapped == text()) ||
         (mine != nullptr &&
          std::count(mine->absorbs.begin(), mine->absorbs.end(), other.text()) > 0);
}

Dim broadcast(const Dim& a, const Dim& b) {
  if (a == b || b == 1 || a == 1) {
    return a == 1 ? b : a;
  }
  if (a.is_constant() || b.is_constant()) {
    return unify(a, b);
  }
  if (a.is_unknown() || b.is_unknown()) {
    return Dim::unknown();
  }
  if (a.absorbs(b) || b.absorbs(a)) {
    return a.absorbs(b) ? a : b;
  }
  Dim::Symbol both{
      concat("broadcast(", std::min(a, b), ',', std::max(a, b), ')'), {a.text(), b.text()}, {}};
  for (const Dim::Symbol* part : {a.single_symbol(), b.single_symbol()}) {
    if (part != nullptr) {
      both.absorbs.insert(both.absorbs.end(), part->absorbs.begin(), part->absorbs.end());
    }
  }
  return Dim::of(std::move(both));
}

Dim unify(const Dim& a, const Dim& b) {
  if (never_equal(a, b)) {
    throw ValueError("the sizes ", a, " and ", b, " must be equal");
  }
  return b.is_constant() || a.is_unknown() ? b : a;
}

std::ostream& operator<<(std::ostream& out, const Dim& dim) { return out << dim.text(); }

std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  return out << '[' << join(dims) << ']';
}

Dims dims_of(const Shape& shape) { return {shape.begin(), shape.end()}; }

std::optional<Shape> concrete(const Dims& dims) {
  Shape shape;
  for (const Dim& dim : dims) {
    if (!dim.is_constant()) {
      return std::nullopt;
    }
    shape.push_back(dim.value());
  }
  return shape;
}

Dims slice(const Dims& dims, int64_t first, int64_t last) {
  return {dims.begin() + first, dims.begin() + last};
}

Dim product(const Dims& dims) {
  Dim result;
  for (const Dim& dim : dims) {
    result = result * dim;
  }
  return result;
}

Dims broadcast(const Dims& a, const Dims& b) {
  Dims result = a.size() >= b.size() ? a : b;
  for (size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const Dim& left = a[a.size() - back];
    const Dim& right = b[b.size() - back];
    if (never_equal(left, right) && left != 1 && right != 1) {
      throw ValueError("the shapes ", a, " and ", b, " do not broadcast");
    }
    result[result.size() - back] = broadcast(left, right);
  }
  return result;
}

}  // namespace samebits
