#include <cfenv>

#include "support.h"

namespace samebits {

namespace {

// If this must change, so must kArithmeticVersion.
constexpr const char* kFingerprint = "0fbbcd30998aba46";

TEST(Fingerprint, IsTheCommittedOneOnEveryBackend) {
  EXPECT_EQ(kArithmeticVersion, 1);
  on_every_backend(
      [](const Context& context) { EXPECT_EQ(arithmetic_fingerprint(context), kFingerprint); });
}

TEST(Fingerprint, IsTheCommittedOneForLaterArithmeticToo) {
  on_every_backend(
      [](const Context& context) { EXPECT_EQ(later_fingerprint(context), "ba4839134aa61590"); });
}

TEST(Fingerprint, IgnoresAndRestoresTheHostsRoundingMode) {
  std::fesetround(FE_UPWARD);
  on_every_backend(
      [](const Context& context) { EXPECT_EQ(arithmetic_fingerprint(context), kFingerprint); });
  const volatile float tiny = 1e-10F;
  EXPECT_GT(1 + tiny, 1);
  std::fesetround(FE_TONEAREST);
}

}  // namespace

}  // namespace samebits
