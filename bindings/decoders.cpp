// Language models: running one, and sampling from it.
#include "bindings.h"
#include "samebits/onnx/onnx.h"
#include "samebits/ops/sampling.h"
#include "samebits/runtime/decoder.h"

namespace samebits {

namespace {

using namespace nb::literals;

void open_decoder(Decoder* self, LoadedModel& model, const std::string& name, int64_t context,
                  std::optional<int64_t> threads, const std::optional<std::string>& backend) {
  const Kernels& kernels = backend_or_default(backend);
  const int64_t count = threads ? *threads : default_thread_count();
  const nb::gil_scoped_release released;
  new (self) Decoder(std::exchange(model.graph, {}), name, context, count, kernels);
}

int64_t next_token(Decoder& decoder, Decoder::State& state, const std::vector<int64_t>& tokens,
                   float temperature, int64_t top_k, float top_p, uint64_t seed) {
  const Tensor logits = decoder.feed(state, tokens, 1);
  return sample_token(decoder.session().context().kernels,
                      std::span(logits.data<float>(), logits.count()),
                      {temperature, top_k, top_p, seed}, std::ssize(state.tokens));
}

}  // namespace

void bind_decoders(nb::module_& module) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  using Tokens = const std::vector<int64_t>&;
  nb::class_<Decoder::State>(module, "DecoderState").def(nb::init<>());
  nb::class_<Decoder>(module, "Decoder")
      .def("__init__", open_decoder, "graph"_a, "name"_a, "context"_a, "threads"_a.none(),
           "backend"_a.none())
      .def_prop_ro("grows_in_place", &Decoder::grows_in_place)
      .def(
          "feed",
          [](Decoder& decoder, Decoder::State& state, Tokens tokens, int64_t wanted) {
            return decoder.feed(state, tokens, wanted);
          },
          Released())
      .def("next_token", next_token, Released())
      .def(
          "log_likelihood",
          [](Decoder& decoder, Decoder::State& state, Tokens tokens, Tokens following) {
            return log_likelihood(decoder.session().context(),
                                  decoder.feed(state, tokens, std::ssize(following)), following);
          },
          Released());
}

}  // namespace samebits
