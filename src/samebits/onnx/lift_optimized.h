// The fused operators that ONNX Runtime's optimizers save, written out in standard ones. The passes
// fuse those again, in their own way.
#pragma once
#include "samebits/onnx/lift.h"

namespace samebits {

std::vector<ValueId> lift_packed_attention(GraphBuilder& graph, const SourceNode& node);
std::vector<ValueId> lift_multi_head_attention(GraphBuilder& graph, const SourceNode& node);
std::vector<ValueId> lift_embed_layer_norm(GraphBuilder& graph, const SourceNode& node);
std::vector<ValueId> lift_skip_layer_norm(GraphBuilder& graph, const SourceNode& node);
// Gelu, BiasGelu and FastGelu.
ValueId lift_biased_gelu(GraphBuilder& graph, const SourceNode& node);
ValueId lift_quick_gelu(GraphBuilder& graph, const SourceNode& node);
ValueId lift_fused_matmul(GraphBuilder& graph, const SourceNode& node);
// FusedConv and FusedGemm.
ValueId lift_with_activation(GraphBuilder& graph, const SourceNode& node);

}  // namespace samebits
