// What comes before and after a classifier's graph.
#include <nanobind/stl/array.h>

#include "bindings.h"
#include "samebits/ops/image.h"
#include "samebits/ops/scores.h"
#include "samebits/runtime/session.h"

namespace samebits {

namespace {

using namespace nb::literals;

// With a session, the work stays within its threads and backend.
template <typename Body>
Tensor compute_beside(const Session* session, Body body) {
  if (session == nullptr) {
    return compute(body);
  }
  const nb::gil_scoped_release released;
  return body(session->context());
}

Tensor prepare(const Tensor& pixels, const nb::handle fields, const Session* session) {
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

Tensor score(const Tensor& logits, const std::string& activation, const Session* session) {
  return compute_beside(
      session, [&](const Context& context) { return class_scores(context, logits, activation); });
}

}  // namespace

void bind_classification(nb::module_& module) {
  module.def("prepare_image", prepare, "pixels"_a, "recipe"_a, "session"_a.none());
  module.def("class_scores", score, "logits"_a, "activation"_a, "session"_a.none());
}

}  // namespace samebits
