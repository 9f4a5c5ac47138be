// The size of an axis before the inputs are known: a constant times a product of symbols.
//
// A symbol is a size, so it is never negative. What a product cannot express becomes a new symbol
// that is named after its expression, so that equal expressions are still equal dims. Two dims that
// compare equal are equal in every run; two that do not may or may not be.
#pragma once
#include <compare>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "samebits/tensor/shape.h"

namespace samebits {

class Dim {
 public:
  Dim(int64_t value = 1) : factor_(value) {}
  // A name that a model gives to an axis.
  static Dim named(const std::string& name);
  // A size that nothing is known about. It equals only the one with the same numbers.
  static Dim opaque(int64_t value_id, int64_t axis);
  // A placeholder, which inference replaces by an opaque dim.
  static Dim unknown();

  bool is_unknown() const;
  bool is_constant() const { return symbols_.empty(); }
  // For a constant.
  int64_t value() const { return factor_; }
  bool is_never_negative() const { return factor_ >= 0; }
  std::string text() const;

  friend Dim operator*(const Dim& a, const Dim& b);
  friend Dim operator+(const Dim& a, const Dim& b);
  // Unknown unless b provably divides a.
  friend Dim exact_quotient(const Dim& a, const Dim& b);
  // (dim + offset) / divisor, rounded down, for a dim that is not a constant. The caller sees to it
  // that the result is never negative.
  friend Dim floor_quotient(const Dim& dim, int64_t offset, int64_t divisor);
  friend Dim capped(const Dim& dim, int64_t limit);
  // Throws ValueError if the two can never broadcast.
  friend Dim broadcast(const Dim& a, const Dim& b);

  auto operator<=>(const Dim&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm

 private:
  struct Symbol {
    std::string text;
    // The texts of dims that broadcast to this one without changing it.
    std::vector<std::string> absorbs;
    // For min(x, limit), the text of x.
    std::string uncapped;

    bool operator==(const Symbol& other) const { return text == other.text; }
    std::strong_ordering operator<=>(const Symbol& other) const { return text <=> other.text; }
  };

  static Dim of(Symbol symbol);
  const Symbol* single_symbol() const;
  bool absorbs(const Dim& other) const;

  int64_t factor_;
  std::vector<Symbol> symbols_;  // sorted
};

using Dims = std::vector<Dim>;

std::ostream& operator<<(std::ostream& out, const Dim& dim);
std::ostream& operator<<(std::ostream& out, const Dims& dims);

Dims dims_of(const Shape& shape);
// Nothing unless every dim is a constant.
std::optional<Shape> concrete(const Dims& dims);
Dims slice(const Dims& dims, int64_t first, int64_t last);
Dim product(const Dims& dims);
Dims broadcast(const Dims& a, const Dims& b);
// For two dims that a valid run makes equal: the better known. Throws ValueError if they never are.
Dim unify(const Dim& a, const Dim& b);

}  // namespace samebits
