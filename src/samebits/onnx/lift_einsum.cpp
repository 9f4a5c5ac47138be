// Einsum written out as transposes and matrix products, from the left. A product with a constant is
// then a linear layer like any other, and is quantized and fused as one.
#include <algorithm>

#include "samebits/onnx/lift_formula.h"

namespace samebits::lifts {

namespace {

constexpr std::string_view kEllipsis = "...";
// Labels for the axes that an ellipsis stands for; they sort before the letters.
constexpr std::string_view kEllipsisLabels = "0123456789:;";
static_assert(kEllipsisLabels.size() == kMaxRank);

// A tensor, with a label for each of its axes.
struct Term {
  Expr value;
  std::string labels;
};

bool has(std::string_view labels, char label) { return labels.find(label) != std::string::npos; }

// Those of `labels` that are among `others`, or else those that are not.
std::string filter(std::string labels, std::string_view others, bool among = true) {
  std::erase_if(labels, [&](char label) { return has(others, label) != among; });
  return labels;
}

// A repeated label stands for each of its axes in turn.
Ints axes_of(const Term& term, std::string_view labels) {
  std::string left = term.labels;
  Ints axes;
  for (const char label : labels) {
    axes.push_back(static_cast<int64_t>(left.find(label)));
    left[axes.back()] = ' ';
  }
  return axes;
}

// Throws unless the text is letters and at most one ellipsis, which becomes `spread`.
std::string expand(std::string text, std::string_view spread) {
  const size_t ellipsis = text.find(kEllipsis);
  if (ellipsis != std::string::npos) {
    text.erase(ellipsis, kEllipsis.size());
  }
  for (const char label : text) {
    if ((label < 'a' || label > 'z') && (label < 'A' || label > 'Z')) {
      throw ValueError("a term may hold only letters and one ellipsis");
    }
  }
  return ellipsis == std::string::npos ? text : text.insert(ellipsis, spread);
}

Term parse_term(Expr value, const std::string& text) {
  const size_t letters = expand(text, "").size();
  const int rank = value.rank();
  if (letters == text.size() && rank < 0) {
    return {value, text};
  }
  const int64_t spread = rank - static_cast<int64_t>(letters);
  if (spread < 0 || (spread > 0 && letters == text.size())) {
    throw ValueError("the term '", text, "' does not fit an input of ",
                     rank < 0 ? "an unknown number of" : concat(rank), " axes");
  }
  return {value, expand(text, kEllipsisLabels.substr(kMaxRank - spread))};
}

std::vector<Term> parse_inputs(const Source& node, std::string_view text) {
  if (std::ranges::count(text, ',') + 1 != std::ssize(node.inputs) ||
      std::ranges::count(node.inputs, kNoValue) > 0) {
    throw ValueError("there must be a term for each of the ", node.inputs.size(), " inputs");
  }
  std::vector<Term> terms;
  for (const Expr input : exprs_of(*node.graph, node.inputs)) {
    const size_t comma = std::min(text.find(','), text.size());
    terms.push_back(parse_term(input, std::string(text.substr(0, comma))));
    text.remove_prefix(std::min(comma + 1, text.size()));
  }
  return terms;
}

std::string labels_of(std::span<const Term> terms) {
  std::string labels;
  for (const Term& term : terms) {
    labels += term.labels;
  }
  return labels;
}

// Without an arrow, the output has the ellipsis and then the letters that occur once, in order.
std::string output_labels(const std::string& equation, size_t arrow, std::string used) {
  const std::string spread = filter(std::string(kEllipsisLabels), used);
  if (arrow == std::string::npos) {
    std::string once;
    std::sort(used.begin(), used.end());
    std::copy_if(used.begin(), used.end(), std::back_inserter(once),
                 [&](char label) { return used.find(label) == used.rfind(label); });
    return spread + filter(once, spread, false);
  }
  std::string labels = expand(equation.substr(arrow + 2), spread);
  for (const char label : labels) {
    if (!has(used, label) || labels.find(label) != labels.rfind(label)) {
      throw ValueError("the output's '", label, "' is repeated, or is in no input");
    }
  }
  return labels;
}

Expr arranged(const Term& term, std::string_view labels) {
  return labels == term.labels ? term.value : transposed(term.value, axes_of(term, labels));
}

// Sums over the axes that are not `needed`.
Term keep_only(const Term& term, std::string_view needed) {
  const Ints axes = axes_of(term, filter(term.labels, needed, false));
  if (axes.empty()) {
    return term;
  }
  return {emit("ReduceSum", {term.value, axes}, {{"keepdims", 0}}), filter(term.labels, needed)};
}

Expr list_beside(const Term& term, const Ints& list) {
  return {term.value.graph, term.value.graph->integers(list)};
}

Operands sizes_of(const Term& term, std::string_view labels) {
  Operands sizes;
  for (const int64_t axis : axes_of(term, labels)) {
    sizes.emplace_back(size_of_axis(term.value, axis));
  }
  return sizes;
}

// The same sizes, as one list.
Expr shape_of(const Term& term, std::string_view labels) {
  return labels.empty() ? list_beside(term, {}) : join_lists(sizes_of(term, labels));
}

// Takes the diagonal of each pair of axes that share a label: merged into one axis, every (n + 1)th
// element. The merging fails unless the two are equally long.
Term without_repeats(Term term) {
  const std::string pair = "<>";
  for (const char label : std::string(term.labels)) {
    const size_t axis = term.labels.rfind(label);
    if (term.labels.find(label) == axis) {
      continue;
    }
    term.labels[term.labels.find(label)] = pair[0];
    term.labels[axis] = pair[1];
    const std::string others = filter(term.labels, pair, false);
    const Expr size = size_of_axis(term.value, static_cast<int64_t>(axis));
    const Expr area = size * size;
    const Expr step = size + Ints{1};
    const Expr kept = shape_of(term, others);
    const Expr merged = reshape_to(arranged(term, pair + others), {area, kept});
    const Expr first = list_beside(term, {0});
    term = {emit("Slice", {merged, first, area, first, step}), label + others};
  }
  return term;
}

Expr element_count(const Term& term, std::string_view labels) {
  Expr count = list_beside(term, {1});
  for (const Operand& size : sizes_of(term, labels)) {
    count = emit("Mul", {count, size});
  }
  return count;
}

// The term as [batch..., own, summed], with each of the last two groups merged into one axis.
Expr as_matrices(const Term& term, const Term& other, const std::string& batch,
                 const std::string& own, const std::string& summed) {
  Term moved{arranged(term, batch + own + summed), batch + own + summed};
  moved.value = emit("Expand", {moved.value, shape_of(other, summed)});
  Operands sizes = sizes_of(moved, batch);
  sizes.emplace_back(element_count(moved, own));
  sizes.emplace_back(element_count(moved, summed));
  return reshape_to(moved.value, sizes);
}

Term matrix_product(const Term& a, const Term& b, std::string_view needed) {
  const std::string shared = filter(a.labels, b.labels);
  const std::string batch = filter(shared, needed);
  const std::string summed = filter(shared, needed, false);
  const std::string rows = filter(a.labels, shared, false);
  const std::string columns = filter(b.labels, shared, false);
  const Term right{as_matrices(b, a, batch, columns, summed), batch + "<>"};
  const Term product{
      emit("MatMul", {as_matrices(a, b, batch, rows, summed), arranged(right, batch + "><")}),
      batch};
  return {reshape_to(product.value,
                     {shape_of(product, batch), shape_of(a, rows), shape_of(b, columns)}),
          batch + rows + columns};
}

// Multiplies every pair of elements first, so it serves where nothing is summed, and for the dtypes
// that MatMul does not take.
Term broadcast_product(const Term& a, const Term& b, std::string_view needed) {
  Term product{{}, a.labels + filter(b.labels, a.labels, false)};
  const auto spread = [&](const Term& term) {
    const Expr moved = arranged(term, filter(product.labels, term.labels));
    const Ints absent = axes_of(product, filter(product.labels, term.labels, false));
    return absent.empty() ? moved : unsqueezed(moved, absent);
  };
  product.value = emit("Mul", {spread(a), spread(b)});
  return keep_only(product, needed);
}

Expr contract(std::span<const Term> terms, const std::string& output) {
  Term result = without_repeats(terms.front());
  for (size_t index = 1; index < terms.size(); ++index) {
    const std::string needed = output + labels_of(terms.subspan(index + 1));
    const Term a = keep_only(result, needed + terms[index].labels);
    const Term b = keep_only(without_repeats(terms[index]), needed + a.labels);
    const bool sums = !filter(a.labels, needed, false).empty();
    result = sums && a.value->dtype == DType::kFloat32 ? matrix_product(a, b, needed)
                                                       : broadcast_product(a, b, needed);
  }
  return arranged(keep_only(result, output), output);
}

}  // namespace

Expr lift_einsum(const Source& node) {
  std::string equation(node.attributes.text("equation", ""));
  std::erase(equation, ' ');
  try {
    const size_t arrow = equation.find("->");
    const std::vector<Term> terms = parse_inputs(node, equation.substr(0, arrow));
    return contract(terms, output_labels(equation, arrow, labels_of(terms)));
  } catch (const ValueError& error) {
    throw ValueError("in ", node.label(), " with the equation '", equation, "', ", error.what());
  }
}

}  // namespace samebits::lifts
