#include "samebits/convert/layer_writer.h"

#include "samebits/base/float_mode.h"
#include "samebits/nodes/calibrated_tiles.h"
#include "samebits/nodes/linear.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/nodes/tiled.h"
#include "samebits/onnx/onnx.h"
#include "samebits/ops/fingerprint.h"
#include "samebits/ops/strided.h"
#include "samebits/quantize/rewrite.h"
#include "samebits/train/operand.h"

namespace samebits {

namespace {

// Why a file cannot hold the layer; empty if it can.
std::string export_obstacle(const LayerUse& use) {
  const StoredLayer& layer = use.layer;
  const Format& weights = layer.weight->format();
  const OperandRule input = layer.input_rule();
  if (input.format != nullptr && !input.format->is_integer() && !use.is_lookup) {
    return concat("act_qtype '", input.format->name,
                  "' cannot be exported; int2 to int8 and uint2 to uint8 can");
  }
  if (layer.is_conv() && !weights.is_integer()) {
    return concat(
        "weight_qtype ",
        weights.is_plain() ? "is None" : concat("'", weights.name, "' cannot be exported"),
        ", and a quantized convolution in a file has integer weights");
  }
  if (layer.is_conv() && input.format != nullptr && !input.is_constant() &&
      !kernel_scaling(input)) {
    return concat("it has act_qtype '", input.format->name, "' and act_calibration_method '",
                  input.method.text(), input.channelwise ? "'" : "' and disable_channelwise_axes",
                  ", and a convolution needs act_static_scale unless each sample gets 8 bits by "
                  "'absmax' or 'minmax'");
  }
  return "";
}

std::string content_of(std::initializer_list<Tensor> tensors) {
  Digest digest;
  std::string sizes;
  for (const Tensor& tensor : tensors) {
    if (tensor) {
      digest.add(tensor);
      sizes += concat(tensor.dtype(), tensor.shape());
    }
  }
  return sizes + digest.hex();
}

Tensor as_two_rows(const Tensor& row) {
  if (!row) {
    return row;
  }
  Tensor rows(row.dtype(), {2, row.count()});
  std::copy_n(row.data(), row.bytes(), std::copy_n(row.data(), row.bytes(), rows.data()));
  return rows;
}

// Other runtimes have kernels for int8, so uint8 and a convolution's narrow codes become that. ONNX
// Runtime's exact mode needs its zero points, even if they are 0.
QTensor as_int8(const Context& context, const QTensor& weight) {
  const QTensor bytes = to_byte_codes(context, weight);
  return {
      Quantization::as_stored(bytes.format(), weight.grouping(), bytes.scale(), bytes.zero_point()),
      bytes.storage()};
}

// `rows` has one tile. The result has a scale for each index of the axis that its outputs take.
QTensor by_channel(const Context& context, const QTensor& rows, const Shape& shape,
                   const Shape& order) {
  const Tensor codes = transpose(context.pool, rows.codes().reshaped(shape), order);
  return {Quantization::as_stored(rows.format(), {codes.shape(), {order[0] == 0 ? 0 : 1, {}}},
                                  rows.scale(), rows.zero_point()),
          codes};
}

}  // namespace

void LayerUse::check() const {
  if (const std::string reason = export_obstacle(*this); !reason.empty()) {
    throw ValueError("cannot export the layer '", name, "': ", reason);
  }
}

class LayerWriter::Emitter {
 public:
  Emitter(LayerWriter& writer, const Context& context, GraphBuilder& graph, const LayerUse& use)
      : writer_(writer),
        context_(context),
        graph_(graph),
        use_(use),
        layer_(use.layer),
        stored_(*use.layer.weight),
        name_(use.name.empty() ? "layer" : use.name),
        input_(use.layer.input_rule()),
        content_(concat(stored_.format().name, stored_.shape(), stored_.tensor_scale(),
                        content_of({stored_.storage(), stored_.scale(), stored_.zero_point()}))) {
    graph_.set_node_name(name_ + "/quantize");
  }

  ValueId lookup(ValueId ids) {
    // In a traced graph, the dtype of the ids may not be known.
    if (graph_[ids].dtype != DType::kInt64) {
      ids = graph_.emit("Cast", {ids}, {{"to", onnx_code(DType::kInt64)}});
    }
    const ValueId rows = named({"Gather", "", {in_tiles(false), ids}, {}, {}});
    return layer_.signs ? rotated(rows, true) : step("Mul", rows, layer_.gain);
  }

  ValueId convolution(ValueId x) {
    if (const std::optional<RowScaling> scaling = kernel_scaling(input_)) {
      x = emit_quantized_samples(graph_, x, *scaling);
    } else if (input_.format != nullptr) {
      x = static_input(x);
    }
    Shape order{0, layer_.shape.rank() - 1};
    for (int axis = 1; axis + 1 < layer_.shape.rank(); ++axis) {
      order.push_back(axis);
    }
    const ValueId filters = weight(concat("filters", layer_.shape), false, [&] {
      return by_channel(context_, as_int8(context_, stored_), layer_.shape, order);
    });
    Node node{"Conv", "", {x, filters}, {}, use_.conv};
    if (use_.bias) {
      node.inputs.push_back(vector(use_.bias, name_ + ".bias"));
    }
    return named(std::move(node));
  }

  ValueId linear(ValueId x) {
    x = layer_.signs ? rotated(x, false) : step("Mul", step("Sub", x, layer_.shift), layer_.gain);
    // Session takes a weight with just one scale as not being in tiles, and would multiply by it in
    // float. So a layer of one output and one tile gets that output twice, and drops the second.
    const bool has_spare_output = !has_int8_kernel() && input_.format != nullptr &&
                                  stored_.scale().count() == 1 && !stored_.format().is_plain();
    ValueId y =
        named(has_int8_kernel() ? product_by_channel(x) : product_in_tiles(x, has_spare_output));
    graph_.set_node_name(name_ + "/bias");
    if (has_spare_output) {
      y = graph_.emit("Gather", {y, graph_.integers({0})}, {{"axis", int64_t{-1}}});
    }
    Tensor bias = use_.bias ? use_.bias.clone() : layer_.offsets;
    if (use_.bias && layer_.offsets) {
      context_.kernels.binary(Binary::kAdd, bias.data<float>(), 1, layer_.offsets.data<float>(), 1,
                              bias.count(), bias.data<float>());
    }
    return bias ? graph_.emit("Add", {y, vector(bias, name_ + ".bias")}) : y;
  }

 private:
  ValueId vector(const Tensor& values, const std::string& name) {
    return graph_.constant(values.clone(), name);
  }

  // The layer's weight in one of its forms.
  ValueId weight(const std::string& form, bool is_transposed, FunctionRef<QTensor()> make) {
    std::shared_ptr<const QTensor>& held = writer_.weights_[form + content_];
    held = held ? held : std::make_shared<const QTensor>(make());
    return graph_.weight(held, name_ + ".weight", is_transposed);
  }

  ValueId in_tiles(bool is_transposed) {
    const bool is_byte = stored_.format().is_integer() && !stored_.format().is_packed();
    return weight("tiles", is_transposed,
                  [&] { return is_byte ? as_int8(context_, stored_) : stored_; });
  }

  ValueId named(Node node) {
    node.name = name_;
    return graph_.emit(std::move(node), 1).front();
  }

  ValueId preparing(Node node) {
    node.name = concat(name_, '/', node.op, kSmoothingSuffix);
    return graph_.emit(node, 1).front();
  }

  ValueId step(const char* op, ValueId x, const Tensor& by) {
    return by ? preparing({op, "", {x, vector(by, concat(name_, '/', op))}, {}, {}}) : x;
  }

  ValueId rotated(ValueId x, bool is_back) {
    return preparing(
        {"Hadamard",
         "",
         {x, vector(layer_.gain, name_ + ".gain"), vector(layer_.signs, name_ + ".signs")},
         {},
         {{"transposed", int64_t{is_back ? 1 : 0}}}});
  }

  // Other runtimes have integer kernels for int8 weights with a scale for each output. A weight
  // that is also a table stays in tiles, the one form which a lookup can read too.
  bool has_int8_kernel() const {
    const Format& format = stored_.format();
    if (!format.is_integer() || format.is_packed() || stored_.scale().shape()[1] > 1 ||
        writer_.weights_.contains("tiles" + content_)) {
      return false;
    }
    bool is_centred = true;
    for (int64_t row = 0; row < layer_.outputs(); ++row) {
      is_centred = is_centred && stored_.zero_point_of(row) == middle_code(format);
    }
    return input_.format == nullptr || input_.is_constant() ||
           (kernel_scaling(input_) && is_centred);
  }

  // QuantizeLinear would divide by the scale, so it is given x * (1 / scale) and a scale of 1.
  ValueId static_input(ValueId x) {
    const QTensor any =
        quantize_operand(context_, Tensor::zeros(DType::kFloat32, {1, 1}), input_).values;
    const float scale = any.scale_of(0);
    const int64_t zero = any.zero_point_of(0);
    x = graph_.emit("Mul", {x, graph_.scalar(1 / scale)});
    if (const int64_t half = int64_t{1} << (input_.format->bits - 1); input_.format->is_packed()) {
      x = graph_.emit("Max", {x, graph_.scalar(static_cast<float>(-half - zero))});
      x = graph_.emit("Min", {x, graph_.scalar(static_cast<float>(half - 1 - zero))});
    }
    const ValueId zero_point = graph_.constant(
        Tensor::filled(DType::kUInt8, {}, static_cast<uint8_t>(zero + kCodeOffset)));
    const ValueId codes = graph_.emit("QuantizeLinear", {x, graph_.scalar(1), zero_point});
    return graph_.emit("DequantizeLinear", {codes, graph_.scalar(scale), zero_point});
  }

  Node product_by_channel(ValueId x) {
    const ValueId matrix = weight("columns", false, [&] {
      return by_channel(context_, as_int8(context_, stored_), layer_.shape, {1, 0});
    });
    if (const std::optional<RowScaling> scaling = kernel_scaling(input_)) {
      return make_linear_node("", {x, InputTiles{0, *scaling}}, {{matrix}});
    }
    return {"MatMul", "", {input_.format != nullptr ? static_input(x) : x, matrix}, {}, {}};
  }

  Node product_in_tiles(ValueId x, bool has_spare_output) {
    if (const std::optional<RowScaling> scaling = kernel_scaling(input_)) {
      x = emit_round_tiles(graph_, x, input_.tile_size, *scaling);
    } else if (input_.format != nullptr) {
      x = emit_round_calibrated_tiles(graph_, x, input_);
    }
    const auto doubled = [&] {
      const Tensor codes = as_two_rows(stored_.codes());
      return QTensor::of_codes(
          Quantization::as_stored(stored_.format(), {codes.shape(), stored_.granularity()},
                                  as_two_rows(stored_.scale()), as_two_rows(stored_.zero_point()),
                                  stored_.tensor_scale()),
          codes);
    };
    return {"MatMul",
            "",
            {x, has_spare_output ? weight("twice", true, doubled) : in_tiles(true)},
            {},
            {}};
  }

  LayerWriter& writer_;
  const Context& context_;
  GraphBuilder& graph_;
  const LayerUse& use_;
  const StoredLayer& layer_;
  const QTensor& stored_;
  std::string name_;
  OperandRule input_;
  // Tells the weight from any other.
  std::string content_;
};

ValueId LayerWriter::emit(const Context& context, GraphBuilder& graph, const LayerUse& use,
                          ValueId x) {
  const StandardFloatMode mode;
  use.check();
  Emitter emitter(*this, context, graph, use);
  return use.is_lookup         ? emitter.lookup(x)
         : use.layer.is_conv() ? emitter.convolution(x)
                               : emitter.linear(x);
}

void export_traced(const Context& context, const std::filesystem::path& traced,
                   std::span<const LayerUse> uses, const std::filesystem::path& path) {
  const StandardFloatMode mode;
  LayerWriter writer;
  const auto emit_layer = [&](GraphBuilder& graph, const Node& node) -> std::optional<ValueId> {
    const int64_t number =
        node.op == "samebits_export.Layer" ? node.attributes.integer("number") : -1;
    return number >= 0 && number < std::ssize(uses)
               ? std::optional(writer.emit(context, graph, uses[number], node.input(0)))
               : std::nullopt;
  };
  Graph graph;
  try {
    graph = read_onnx(traced, emit_layer).graph;
  } catch (const ModelError& error) {  // the traced file means nothing to the user
    throw ModelError({.action = "write", .path = path, .reason = error.fields().reason});
  }
  graph.metadata.clear();  // a framework's notes may hold this machine's paths
  write_onnx(graph, path);
}

}  // namespace samebits
