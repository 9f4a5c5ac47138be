// The steps around a model in a task: preparing images, pooling tokens and scoring classes.
#include <nanobind/stl/array.h>

#include "bindings.h"
#include "samebits/ops/media/image.h"
#include "samebits/ops/pooling.h"
#include "samebits/ops/search_vectors.h"
#include "samebits/runtime/session.h"

namespace samebits {

namespace {

using namespace nb::literals;

// Like compute(), but on the threads and the backend of the session, if one is given.
template <typename Body>
Tensor compute_beside(const Session* session, Body body) {
  if (session == nullptr) {
    return compute(body);
  }
  const nb::gil_scoped_release released;
  return body(session->context());
}

Tensor prepare_image_for(const Tensor& pixels, const nb::handle fields, const Session* session) {
  const ImageRecipe recipe{
      .resize = nb::cast<std::string>(fields.attr("resize")),
      .size = nb::cast<ImageSize>(fields.attr("size")),
      .filter = nb::cast<std::string>(fields.attr("filter")),
      .crop = nb::cast<ImageSize>(fields.attr("crop")),
      .rounds_crop = nb::cast<bool>(fields.attr("rounds_crop")),
      .scale = nb::cast<double>(fields.attr("scale")),
      .steps = nb::cast<decltype(ImageRecipe::steps)>(fields.attr("steps")),
  };
  return compute_beside(
      session, [&](const Context& context) { return prepare_image(context, pixels, recipe); });
}

Tensor pool(const Tensor& hidden, const Tensor& mask, std::string_view mode,
            const Session* session) {
  return compute_beside(
      session, [&](const Context& context) { return pool_tokens(context, hidden, mask, mode); });
}

Tensor score(const Tensor& logits, const std::string& activation, const Session* session) {
  return compute_beside(
      session, [&](const Context& context) { return class_scores(context, logits, activation); });
}

}  // namespace

void bind_tasks(nb::module_& module) {
  module.def("bucket_vectors", with_context([](const Context& context, const Tensor& vectors,
                                               const Tensor& ranges, bool is_signed) {
               const auto [codes, clipped] = bucket_vectors(context, vectors, ranges, is_signed);
               return std::pair(codes, clipped);
             }));
  module.def("binarize_vectors", with_context(binarize_vectors));
  module.def("prepare_image", prepare_image_for, "pixels"_a, "recipe"_a, "session"_a.none());
  module.def("pool_tokens", pool, "hidden"_a, "mask"_a, "mode"_a, "session"_a.none() = nb::none());
  module.def("class_scores", score, "logits"_a, "activation"_a, "session"_a.none());
}

}  // namespace samebits
