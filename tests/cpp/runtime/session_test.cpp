// A Session in a server. These also run under ThreadSanitizer.
#include "samebits/runtime/session.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "samebits/kernels/backends.h"
#include "samebits/ops/fingerprint.h"

namespace samebits {

namespace {

constexpr const char* kEncoder = SAMEBITS_TEST_DATA "/encoder-int8-v1.onnx";

// Each number gives another shape.
Tensor encode(Session& session, int64_t number) {
  const Shape shape{1 + number / 24, 1 + number % 24};
  const Tensor ones = Tensor::filled<int64_t>(DType::kInt64, shape, 1);
  return session
      .run({}, {{"input_ids", Tensor::filled(DType::kInt64, shape, number % 32)},
                {"attention_mask", ones},
                {"token_type_ids", ones}})
      .front();
}

TEST(Session, GivesEachOfManyThreadsTheBytesThatItWouldGetAlone) {
  constexpr int64_t kShapes = 70;  // more than it keeps plans for
  constexpr int64_t kCallers = 4;
  Session session(kEncoder, 3, default_backend());
  std::vector<Tensor> expected;
  for (int64_t number = 0; number < kShapes; ++number) {
    expected.push_back(encode(session, number));
  }
  std::vector<std::jthread> callers;
  for (int64_t caller = 0; caller < kCallers; ++caller) {
    callers.emplace_back([&, caller] {
      for (int64_t number = caller; number < kShapes; number += 2) {
        EXPECT_TRUE(encode(session, number).same_bytes(expected[number])) << number;
      }
    });
  }
}

TEST(Session, SharesItsWorkersBetweenThreadsThatRunConvolutions) {
  Session session(SAMEBITS_TEST_DATA "/images-dynamic-v1.onnx", 3, default_backend());
  const Feeds feeds{{"images", seeded_uniform({2, 3, 17, 19}, 1, 2)}};
  const Tensor expected = session.run({}, feeds).front();
  const auto call = [&] {
    for (int round = 0; round < 5; ++round) {
      EXPECT_TRUE(session.run({}, feeds).front().same_bytes(expected));
    }
  };
  const std::jthread other(call);
  call();
}

TEST(Fork, LeavesASessionUsableThatOtherThreadsWereRunning) {
  constexpr int kForks = 40;
  constexpr unsigned kSecondsUntilHung = 60;
  Session session(kEncoder, 2, default_backend());
  const Tensor expected = encode(session, 0);
  const std::jthread other([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      encode(session, 0);
    }
  });
  for (int round = 0; round < kForks; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(kSecondsUntilHung);
      _exit(encode(session, 0).same_bytes(expected) ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
}

}  // namespace
}  // namespace samebits
