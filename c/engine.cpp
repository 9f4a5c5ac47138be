#include "samebits/engine/engine.h"

#include "guard.h"
#include "samebits/base/limits.h"
#include "samebits/kernels/backends.h"
#include "samebits/onnx/onnx.h"

using namespace samebits;

struct samebits_engine {
  std::unique_ptr<Decoder> decoder;
  std::unique_ptr<Decoder> draft;
  std::unique_ptr<Engine> engine;
};

namespace {

// A later version may add fields, and will then take the smaller sizes too.
template <typename Struct>
const Struct& sized(const Struct* given, const char* what) {
  if (required(given, what)->size != sizeof(Struct)) {
    throw ValueError("the size of ", what, " is ", given->size, "; it must be its sizeof, ",
                     sizeof(Struct));
  }
  return *given;
}

std::vector<int64_t> list_of(const int64_t* tokens, size_t count, const char* what) {
  return count == 0 ? std::vector<int64_t>() : std::vector(required(tokens, what), tokens + count);
}

float or_one(float value) { return value == 0 ? 1 : value; }

}  // namespace

samebits_status samebits_engine_open(const char* path, const samebits_engine_options* options,
                                     samebits_engine** engine) {
  return guarded([&] {
    *required(engine, "engine") = nullptr;
    const auto& [size, context, cache_memory, draft, threads] = sized(options, "options");
    if (context < 1 || context > kMostElements) {
      throw ValueError("context is ", context, "; it must be from 1 to ", kMostElements);
    }
    auto opened = std::make_unique<samebits_engine>();
    opened->decoder = std::make_unique<Decoder>(required(path, "path"), context,
                                                threads == 0 ? default_thread_count() : threads,
                                                default_backend());
    const bool looks_up = draft != nullptr && std::string_view(draft) == "lookup";
    if (draft != nullptr && !looks_up) {
      opened->draft =
          std::make_unique<Decoder>(read_onnx(draft).graph, draft, context, *opened->decoder);
    }
    opened->engine = std::make_unique<Engine>(
        *opened->decoder,
        EngineOptions{cache_memory == 0 ? std::nullopt : std::optional(cache_memory), looks_up,
                      opened->draft.get()});
    *engine = opened.release();
  });
}

void samebits_engine_close(samebits_engine* engine) { delete engine; }

samebits_status samebits_engine_add(samebits_engine* engine, const samebits_request* request,
                                    int64_t* id) {
  return guarded([&] {
    *required(id, "id") = 0;
    const samebits_request& own = sized(request, "request");
    *id = required(engine, "engine")
              ->engine->add(
                  {.prompt = list_of(own.prompt, own.prompt_count, "prompt"),
                   .max_tokens = own.max_tokens,
                   .sampling = {own.temperature, own.top_k, or_one(own.top_p), own.seed, own.min_p},
                   .penalties = {{},
                                 or_one(own.repetition_penalty),
                                 own.frequency_penalty,
                                 own.presence_penalty},
                   .ends = list_of(own.ends, own.end_count, "ends"),
                   .logprobs = 0});
  });
}

samebits_status samebits_engine_step(samebits_engine* engine) {
  return guarded([&] { required(engine, "engine")->engine->step(); });
}

samebits_status samebits_engine_read(samebits_engine* engine, int64_t id, int64_t* tokens,
                                     double* logprobs, size_t capacity, size_t* count,
                                     samebits_finish* finish) {
  return guarded([&] {
    *required(count, "count") = 0;
    *required(finish, "finish") = SAMEBITS_NOT_FINISHED;
    required(tokens, "tokens");
    for (const Event& event : required(engine, "engine")->engine->take(id, capacity)) {
      if (event.finish == Finish::kError) {
        throw ValueError(event.error);
      }
      if (event.finish != Finish::kNotYet) {
        *finish = event.finish == Finish::kLength ? SAMEBITS_FINISHED_AT_LENGTH
                                                  : SAMEBITS_FINISHED_AT_END;
        return;
      }
      if (logprobs != nullptr) {
        logprobs[*count] = event.logprob;
      }
      tokens[(*count)++] = event.token;
    }
  });
}

void samebits_engine_cancel(samebits_engine* engine, int64_t id) {
  guarded([&] { required(engine, "engine")->engine->cancel(id); });
}
