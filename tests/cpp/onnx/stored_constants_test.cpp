#include "samebits/onnx/stored_constants.h"

#include "support.h"

namespace samebits {

namespace {

TEST(StoredConstants, SharesOnlyLargeConstantsOfEqualTypeShapeAndBytes) {
  StoredConstants stored;
  stored.add("first", Tensor::zeros(DType::kInt8, {32, 64}));
  stored.add("second", Tensor::zeros(DType::kInt8, {32, 64}));
  stored.add("small", Tensor::zeros(DType::kInt8, {32}));
  EXPECT_EQ(stored.find(Tensor::zeros(DType::kInt8, {32, 64})), "first");
  EXPECT_FALSE(stored.find(Tensor::zeros(DType::kUInt8, {32, 64})));
  EXPECT_FALSE(stored.find(Tensor::zeros(DType::kInt8, {64, 32})));
  EXPECT_FALSE(stored.find(Tensor::filled(DType::kInt8, {32, 64}, int8_t{1})));
  EXPECT_FALSE(stored.find(Tensor::zeros(DType::kInt8, {32})));
}

// Comparing each with all those before it would read more than a terabyte.
TEST(StoredConstants, TellsApartVeryManyThatDifferInOneElement) {
  constexpr int32_t kConstants = 50'000;
  const auto numbered = [](int32_t number) {
    Tensor tensor = Tensor::zeros(DType::kInt32, {256});
    tensor.data<int32_t>()[250] = number;
    return tensor;
  };
  StoredConstants stored;
  for (int32_t number = 0; number < kConstants; ++number) {
    const Tensor tensor = numbered(number);
    ASSERT_FALSE(stored.find(tensor));
    stored.add(std::to_string(number), tensor);
  }
  for (int32_t number = 0; number < kConstants; ++number) {
    ASSERT_EQ(stored.find(numbered(number)), std::to_string(number));
  }
}

}  // namespace

}  // namespace samebits
