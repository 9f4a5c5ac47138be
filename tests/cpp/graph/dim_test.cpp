#include "samebits/graph/dim.h"

#include "support.h"

namespace samebits {

namespace {

TEST(Dim, ProductsAndQuotientsCancel) {
  const Dim batch = Dim::named("batch");
  const Dim tokens = Dim::named("tokens");
  EXPECT_EQ(exact_quotient(batch * tokens * 384, tokens * 32), batch * 12);
  EXPECT_TRUE(exact_quotient(batch * 384, tokens).is_unknown());
  EXPECT_TRUE(exact_quotient(batch * 3, 2).is_unknown());
  EXPECT_EQ(batch + tokens, tokens + batch);
  EXPECT_TRUE((batch + -1).is_unknown());
}

TEST(Dim, BroadcastingAssumesNothingAboutDifferentNames) {
  const Dim a = Dim::named("a");
  const Dim b = Dim::named("b");
  EXPECT_NE(broadcast(a, b), a);
  EXPECT_NE(broadcast(a, b), b);
  EXPECT_EQ(broadcast(broadcast(a, b), a), broadcast(b, a));
  EXPECT_EQ(broadcast(capped(a, 512), a), a);
  EXPECT_THROW(broadcast(Dims{2, 3}, Dims{2}), ValueError);
}

TEST(Dim, AModelsNameCannotPassForAnExpression) {
  EXPECT_NE(Dim::named("min(a,512)"), capped(Dim::named("a"), 512));
  EXPECT_FALSE(Dim::named("?").is_unknown());
}

}  // namespace

}  // namespace samebits
