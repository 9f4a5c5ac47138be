// tests/python/tasks/test_engine.py tries the schedules. These run on Arm and under the sanitizers.
#include "samebits/engine/engine.h"

#include "samebits/base/mix.h"
#include "support.h"

namespace samebits {

namespace {

constexpr const char* kInt8Cache = SAMEBITS_TEST_DATA "/decoder-int8-cache-v1.onnx";
constexpr const char* kFloatCache = SAMEBITS_TEST_DATA "/decoder-float-v1.onnx";
constexpr int64_t kContext = 200;
constexpr int64_t kRequests = 6;

// The prompts start alike, and the replies cross from one page to the next.
Request numbered_request(int64_t number) {
  Request request{.prompt = {},
                  .max_tokens = 24,
                  .sampling = {0.5F * static_cast<float>(number % 3), 20, 0.9F, 7, 0.02F},
                  .penalties = {{{3, 1.5F}}, number % 2 == 0 ? 1 : 1.2F, 0.01F, 0.02F},
                  .logprobs = 2};
  for (int64_t index = 0; index < 45 + 14 * number; ++index) {
    request.prompt.push_back(static_cast<int64_t>(mix(index < 70 ? index : index * number) % 32));
  }
  return request;
}

// Steps until the request has ended, and returns the digest of its tokens and log-probabilities.
std::string finish(Engine& engine, int64_t id) {
  Digest digest;
  for (;; engine.step()) {
    for (const Event& event : engine.take(id)) {
      if (event.finish != Finish::kNotYet) {
        EXPECT_EQ(event.finish, Finish::kLength) << event.error;
        return digest.hex();
      }
      digest.add(Tensor::of(Ints{event.token, event.likeliest.back().first}));
      digest.add(Tensor::copy_of(DType::kFloat64, {}, &event.logprob));
    }
  }
}

std::string digest_of_all(Engine& engine) {
  std::vector<int64_t> ids(kRequests);
  std::ranges::generate(
      ids, [&, number = 0]() mutable { return engine.add(numbered_request(number++)); });
  Digest digest;
  for (const int64_t id : ids) {
    digest.add(Tensor::copy_of(DType::kUInt8, {16}, finish(engine, id).data()));
  }
  return digest.hex();
}

TEST(Engine, GivesTheCommittedDigestsWithAnyMemoryAndDraft) {
  for (const auto& [model, expected] :
       {std::pair(kInt8Cache, "1bff967b2b540b90"), std::pair(kFloatCache, "b6b268ad0aad547b")}) {
    for (const Kernels* kernels : usable_backends()) {
      SCOPED_TRACE(concat(model, " on ", kernels->name));
      Decoder decoder(model, kContext, 2, *kernels);
      Decoder draft(kFloatCache, kContext, 1, *kernels);
      const int64_t three_pages = 3 * (decoder.page_bytes() + draft.page_bytes());
      for (const EngineOptions& options :
           {EngineOptions{.looks_up = true}, {.cache_memory = three_pages, .draft = &draft}}) {
        Engine engine(decoder, options);
        EXPECT_EQ(digest_of_all(engine), expected);
        EXPECT_EQ(engine.counts().pages_in_use, 0);
      }
    }
  }
}

TEST(Engine, ServesThreadsThatAddStepAndCancelAtOnce) {
  Decoder decoder(kInt8Cache, kContext, 2, default_backend());
  std::vector<std::string> alone(kRequests);
  for (int64_t number = 0; number < kRequests; ++number) {
    Engine own(decoder);
    alone[number] = finish(own, own.add(numbered_request(number)));
  }
  Engine engine(decoder, {.cache_memory = 5 * decoder.page_bytes(), .looks_up = true});
  {
    std::vector<std::jthread> threads(kRequests);
    for (int64_t number = 0; number < kRequests; ++number) {
      threads[number] = std::jthread([&, number] {
        const int64_t abandoned = engine.add(numbered_request(kRequests - 1 - number));
        const int64_t id = engine.add(numbered_request(number));
        engine.step();
        engine.cancel(abandoned);
        EXPECT_EQ(finish(engine, id), alone[number]);
      });
    }
  }
  EXPECT_EQ(engine.counts().pages_in_use, 0);
  EXPECT_FALSE(engine.step());
}

}  // namespace

}  // namespace samebits
