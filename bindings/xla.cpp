// The handler through which compiled JAX programs call the core, on XLA's threads and in its
// buffers. The attribute "step" says what to do, and "inputs" and "outputs" name the buffers.
//
// Programs from jax.export hold these names, so none of them may change.
#include <chrono>
#include <sstream>

#include "bindings.h"
#include "samebits/base/fork.h"
#include "samebits/convert/packed_layer.h"
#include "samebits/train/canonical.h"
#include "xla_abi.h"

namespace samebits {

namespace {

// By XLA's numbers.
DType dtype_of_xla(int32_t number) {
  static const std::map<int32_t, DType> dtypes{
      {2, DType::kInt8},   {3, DType::kInt16},  {4, DType::kInt32},
      {5, DType::kInt64},  {6, DType::kUInt8},  {7, DType::kUInt16},
      {8, DType::kUInt32}, {9, DType::kUInt64}, {11, DType::kFloat32}};
  if (!dtypes.contains(number)) {
    throw TypeError("a buffer has XLA's type ", number, "; it must hold integers or float32");
  }
  return dtypes.at(number);
}

class XlaCall {
 public:
  explicit XlaCall(const xla::CallFrame& frame)
      : attributes_(frame.attributes),
        inputs_(named(frame.inputs, "inputs")),
        outputs_(named(frame.outputs, "outputs")) {}

  std::string_view text(std::string_view name) const {
    const auto* found = static_cast<const xla::Text*>(attribute(name, xla::kStringAttribute));
    return {found->data, found->length};
  }
  Ints numbers(std::string_view name) const {
    const auto* list = static_cast<const xla::List*>(attribute(name, xla::kArrayAttribute));
    const Tensor all(dtype_of_xla(list->dtype), {static_cast<int64_t>(list->count)}, list->data);
    Ints each(list->count);
    std::ranges::generate(each, [&, index = 0]() mutable { return all.integer_at(index++); });
    return each;
  }
  // An absent buffer is an absent tensor.
  Tensor input(const std::string& name) { return inputs_[name]; }
  Tensor output(const std::string& name) { return outputs_[name]; }

  // For the small results, which the core does not write in place.
  void give(const std::string& name, const Tensor& result) {
    if (Tensor buffer = output(name); buffer.count() > 0) {
      if (result.bytes() != buffer.bytes()) {
        throw ValueError("the buffer '", name, "' is ", buffer.shape(), ", for ", result.shape());
      }
      std::copy_n(result.data(), result.bytes(), buffer.data());
    }
  }

 private:
  const void* attribute(std::string_view name, int32_t kind) const {
    for (int64_t index = 0; index < attributes_.count; ++index) {
      const xla::Text& own = *attributes_.names[index];
      if (std::string_view(own.data, own.length) == name && attributes_.kinds[index] == kind) {
        return attributes_.values[index];
      }
    }
    throw ValueError("the call lacks the attribute '", name, "'");
  }

  std::map<std::string, Tensor> named(const xla::Buffers& buffers, std::string_view list) const {
    std::istringstream names{std::string(text(list))};
    std::map<std::string, Tensor> tensors;
    for (const xla::Buffer* buffer : std::span(buffers.each, buffers.count)) {
      std::string name;
      names >> name;
      tensors[name] = {dtype_of_xla(buffer->dtype), Shape(std::span(buffer->sizes, buffer->rank)),
                       buffer->data};
    }
    return tensors;
  }

  const xla::Attributes& attributes_;
  std::map<std::string, Tensor> inputs_;
  std::map<std::string, Tensor> outputs_;
};

// The shapes come from buffers, since an exported program may have sizes that vary. So backward is
// given "lhs" and "rhs" as arrays without elements, which have one more axis.
CanonicalProduct product_of(XlaCall& call, int spare_axes) {
  const auto shape_of = [&](const char* name) {
    const Shape shape = call.input(name).shape();
    return Shape(std::span(shape.begin(), std::max(shape.rank() - spare_axes, 0)));
  };
  CanonicalProduct product{rule_from_text(call.text("rule")), call.numbers("geometry"),
                           shape_of("lhs"), shape_of("rhs"), call.text("layout") == "transposed"};
  if (product.is_transposed) {
    std::swap(product.rhs_shape[1], product.rhs_shape[2]);
  }
  return product;
}

// Only the first tile's parameters are kept, since backward uses codes only where all are alike.
Tensor first_of_rows(const Tensor& parameters, int64_t rows) {
  Tensor firsts(parameters.dtype(), {rows});
  const int64_t size = size_of(parameters.dtype());
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(parameters.data() + row * (parameters.bytes() / rows), size,
                firsts.data() + row * size);
  }
  return firsts;
}

void xla_forward(const Context& context, XlaCall& call) {
  const ForwardPass pass = product_of(call, 0).forward(
      context, call.input("lhs"), call.input("rhs"), call.input("sizes"), call.input("act_range"),
      {call.output("output"), call.output("lhs_values"), call.output("rhs_values")});
  for (const auto& [side, operand] : {std::pair("lhs_", &pass.lhs), std::pair("rhs_", &pass.rhs)}) {
    const QTensor& codes = operand->values;
    if (call.output(concat(side, "values"))) {
      call.give(concat(side, "scale"), first_of_rows(codes.scale(), codes.shape()[0]));
      call.give(concat(side, "zero_point"), first_of_rows(codes.zero_point(), codes.shape()[0]));
    }
    call.give(concat(side, "mask"), operand->mask);
  }
}

void xla_backward(const Context& context, XlaCall& call) {
  product_of(call, 1).backward(
      context, call.text("side") == "lhs" ? Side::kLhs : Side::kRhs, call.input("gradient"),
      {call.input("values"), call.input("scale"), call.input("zero_point"), call.input("mask")},
      call.input("sizes"), call.input("key"), call.output("output"));
}

void xla_batch_range(const Context& context, XlaCall& call) {
  call.give("output", batch_range(context, call.input("x"), rule_from_text(call.text("rule"))));
}

void xla_moved_range(const Context& /*context*/, XlaCall& call) {
  call.give("output", moved_range(call.input("ends"), call.input("batches").integer_at(0),
                                  call.input("seen")));
}

// Lets a compiled program raise an error.
void xla_require(const Context& /*context*/, XlaCall& call) {
  if (call.input("holds").integer_at(0) <= 0) {
    throw ValueError(std::string(call.text("message")));
  }
  call.give("output", call.input("x"));
}

// A JAX array cannot own a packed layer. So each is kept for a while after its last use, and is
// dropped when another has to be packed.
std::shared_ptr<const PackedLayer> kept_layer(const Context& context, XlaCall& call) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::minutes kKeptFor(1);
  static std::map<std::shared_ptr<const PackedLayer>, Clock::time_point> kept;
  std::shared_ptr<const PackedLayer> layer = PackedLayer::open(context, call.input("packed"));
  const Ints shape = call.numbers("shape");
  if (layer->origin() != call.text("origin") || layer->shape() != Shape(shape)) {
    throw ValueError("the layer '", call.text("name"), "' was converted with the rule ",
                     call.text("origin"), " and the shape ", Shape(shape),
                     ", but holds weights of ", layer->origin(), " and ", layer->shape());
  }
  // Freeing a layer takes the lock too, so these outlive it.
  std::vector<std::shared_ptr<const PackedLayer>> dropped;
  const Clock::time_point now = Clock::now();
  const std::lock_guard lock(fork_safe_mutex());
  if (kept.insert_or_assign(layer, now).second) {
    std::erase_if(kept, [&](const auto& entry) {
      return now - entry.second > kKeptFor && dropped.emplace_back(entry.first);
    });
  }
  return layer;
}

void xla_packed_product(const Context& context, XlaCall& call) {
  const std::shared_ptr<const PackedLayer> layer = kept_layer(context, call);
  if (layer->shape().rank() > 2) {
    layer->convolve(context, call.input("x"), call.numbers("geometry"), call.output("output"));
  } else {
    layer->linear(context, call.input("x"), {}, call.output("output"));
  }
}

void xla_packed_rows(const Context& context, XlaCall& call) {
  kept_layer(context, call)->look_up(context, call.input("x"), call.output("output"));
}

void xla_packed_gradient(const Context& context, XlaCall& call) {
  input_gradient(context, layer_from_bytes(call.input("packed")), call.input("x"),
                 call.output("output"));
}

void xla_packed_weight(const Context& context, XlaCall& call) {
  call.give("output", float_weight(context, layer_from_bytes(call.input("packed"))));
}

void run_step(const xla::CallFrame& frame) {
  static const std::map<std::string_view, void (*)(const Context&, XlaCall&)> steps{
      {"forward", xla_forward},
      {"backward", xla_backward},
      {"batch_range", xla_batch_range},
      {"moved_range", xla_moved_range},
      {"require", xla_require},
      {"packed_product", xla_packed_product},
      {"packed_rows", xla_packed_rows},
      {"packed_gradient", xla_packed_gradient},
      {"packed_weight", xla_packed_weight}};
  XlaCall call(frame);
  const auto step = steps.find(call.text("step"));
  if (step == steps.end()) {
    throw ValueError("the program has the step '", call.text("step"), "' of a later samebits");
  }
  const std::shared_ptr<ThreadPool> pool = eager_pool();
  step->second({backend_or_default({}), *pool}, call);
}

// Returns null, or an error of XLA's.
void* handle_call(xla::CallFrame* frame) {
  if (xla::Extension* extension = frame->head.extension;
      extension != nullptr && extension->type == xla::kMetadataExtension) {
    xla::Metadata& metadata = *reinterpret_cast<xla::MetadataRequest*>(extension)->metadata;
    metadata.version = {{sizeof(xla::Version), nullptr}, xla::kMajorVersion, xla::kMinorVersion};
    metadata.traits = 0;
    return nullptr;
  }
  try {
    run_step(*frame);
    return nullptr;
  } catch (const std::exception& error) {
    xla::ErrorRequest request{
        {sizeof(xla::ErrorRequest), nullptr}, error.what(), xla::kInvalidArgument};
    return frame->api->create_error(&request);
  }
}

}  // namespace

void bind_xla(nb::module_& module) {
  module.def("xla_handler", [] { return nb::capsule(reinterpret_cast<void*>(handle_call)); });
}

}  // namespace samebits
