// How a file holds a weight: as its codes, its scales and its zero points, and the nodes that
// decode them. docs/formats.md describes each form.
#pragma once
#include "samebits/nodes/builder.h"

namespace samebits {

// The graph with plain constants in place of its weights. A Linear or Embedding node becomes a
// DynamicLinear or StoredEmbedding node, which takes codes and scales as two inputs. A Decode node
// gives a weight whose codes are not integers.
Graph lower_weights(Graph graph);

// The reverse for those three; any other node is returned as it is. Returns nothing unless the
// codes and the scales are constants that suit each other.
std::optional<Node> raise_weights(GraphBuilder& graph, const Node& node);

}  // namespace samebits
