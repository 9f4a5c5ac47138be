// Decoder, which runs a language model, and Engine, which generates with one.
#include "bindings.h"
#include "samebits/base/interrupt.h"
#include "samebits/engine/engine.h"
#include "samebits/onnx/onnx.h"

namespace samebits {

namespace {

void open_decoder(Decoder* self, LoadedModel& model, const std::string& name, int64_t context,
                  std::optional<int64_t> threads, const std::optional<std::string>& backend) {
  const Kernels& kernels = backend_or_default(backend);
  const int64_t count = threads ? *threads : default_thread_count();
  const nb::gil_scoped_release released;
  new (self) Decoder(std::exchange(model.graph, {}), name, context, count, kernels);
}

void open_draft(Decoder* self, LoadedModel& model, const std::string& name, int64_t context,
                const Decoder& beside) {
  const nb::gil_scoped_release released;
  new (self) Decoder(std::exchange(model.graph, {}), name, context, beside);
}

Tensor feed_tokens(Decoder& decoder, Decoder::State& state, const Ints& tokens, int64_t wanted) {
  return decoder.feed(state, tokens, wanted);
}

void open_engine(Engine* self, Decoder& decoder, std::optional<int64_t> cache_memory, bool looks_up,
                 Decoder* draft) {
  new (self) Engine(decoder, {cache_memory, looks_up, draft});
}

void allow_tokens(Engine& engine, int64_t id, const nb::bytes& bits) {
  TokenMask mask(bits.size() / sizeof(uint32_t));
  std::copy_n(bits.c_str(), mask.size() * sizeof(uint32_t), reinterpret_cast<char*>(mask.data()));
  engine.allow(id, std::move(mask));
}

std::map<std::string, int64_t> count_work_of(const Engine& engine) {
  const EngineCounts counts = engine.counts();
  return {{"running", counts.running},
          {"waiting", counts.waiting},
          {"pages_in_use", counts.pages_in_use},
          {"pages_allocated", counts.pages_allocated},
          {"steps", counts.steps},
          {"evictions", counts.evictions},
          {"guessed", counts.guessed},
          {"accepted", counts.accepted}};
}

void bind_requests(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<float, int64_t, float, uint64_t, float>(), "temperature"_a, "top_k"_a,
           "top_p"_a, "seed"_a, "min_p"_a);
  nb::class_<Penalties>(module, "Penalties")
      .def(nb::init<std::map<int64_t, float>, float, float, float>(), "logit_bias"_a,
           "repetition"_a, "frequency"_a, "presence"_a);
  module.def("check_sampling", check_sampling);
  nb::class_<Request>(module, "Request")
      .def(nb::init<Ints, int64_t, Sampling, Penalties, Ints, int64_t, int64_t,
                    std::optional<int64_t>, bool>(),
           "prompt"_a, "max_tokens"_a, "sampling"_a, "penalties"_a, "ends"_a, "scored"_a,
           "replayed"_a, "logprobs"_a.none(), "is_constrained"_a);
  nb::enum_<Finish>(module, "Finish")
      .value("NOT_YET", Finish::kNotYet)
      .value("END_TOKEN", Finish::kEndToken)
      .value("LENGTH", Finish::kLength)
      .value("ERROR", Finish::kError);
  nb::class_<Event>(module, "Event")
      .def_ro("token", &Event::token)
      .def_ro("drawn", &Event::drawn)
      .def_ro("logprob", &Event::logprob)
      .def_ro("likeliest", &Event::likeliest)
      .def_ro("finish", &Event::finish)
      .def_prop_ro("error", [](const Event& event) { return text(event.error); })
      .def_ro("cached_tokens", &Event::cached_tokens);
}

}  // namespace

void bind_generation(nb::module_& module) {
  using namespace nb::literals;
  bind_requests(module);
  module.def("interrupt_depth", interrupt_depth);
  nb::class_<Decoder::State>(module, "DecoderState").def(nb::init<>());
  nb::class_<Decoder>(module, "Decoder")
      .def("__init__", open_decoder)
      .def("__init__", open_draft)
      .def_prop_ro("grows_in_place", &Decoder::grows_in_place)
      .def_prop_ro("takes_batches", &Decoder::takes_batches)
      .def_prop_ro("page_bytes", &Decoder::page_bytes)
      .def_prop_ro("context_length", &Decoder::context_length)
      .def_prop_ro("has_window", &Decoder::has_window)
      .def("limit_context", &Decoder::limit_context)
      .def("feed", feed_tokens, Released());
  nb::class_<Engine>(module, "Engine")
      .def("__init__", open_engine, "decoder"_a, "cache_memory"_a.none(), "looks_up"_a,
           "draft"_a.none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 5>())
      .def("add", &Engine::add)
      .def("allow", allow_tokens)
      .def("cancel", &Engine::cancel)
      .def("step", &Engine::step, Released())
      .def("take", [](Engine& engine, int64_t id) { return engine.take(id); })
      .def("counts", count_work_of)
      .def_prop_ro("longest_sequence", &Engine::longest_sequence);
}

}  // namespace samebits
