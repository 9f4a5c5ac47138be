// The phase of a spectrum's bin that is real and negative, which is pi in NumPy and PyTorch.
//
// PyTorch's exporter writes atan2(y, x) with a test of y > 0, which gives -pi where y is 0. Other
// runtimes hide that, since their transforms leave rounding noise in y. Ours gives exactly 0 in the
// first and the middle bin, so a model would see a phase there that it was never trained on.
#include "samebits/nodes/kinds.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

bool is_part_of_spectrum(Rewriter& graph, ValueId value) {
  const Node* node = graph.producer(value);
  while (node != nullptr && (operator_of(*node).is_view() || only_moves_elements(graph, *node))) {
    node = graph.producer(node->input(0));
  }
  return node != nullptr && (node->op == "STFT" || node->op == "DFT");
}

}  // namespace

RewriteRule keep_real_phases_positive() {
  const Pattern angle = op("Atan", {any("y") / any()}).as("angle");
  const Pattern phase =
      op("Where", {op("Greater", {"y", any("zero")}), angle + scalar(), any("angle") - scalar()});
  return phase.rewrite([](Rewriter& graph, Match& m) {
    if (graph.scalar_of(m["zero"]) != 0.0F || !is_part_of_spectrum(graph, m["y"])) {
      return kNoValue;
    }
    const ValueId is_upper = graph.emit("GreaterOrEqual", {m["y"], m["zero"]});
    return graph.emit("Where", {is_upper, m.root().input(1), m.root().input(2)});
  });
}

}  // namespace samebits
