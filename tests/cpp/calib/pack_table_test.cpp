#include "samebits/calib/pack_table.h"

#include <cmath>

#include "samebits/base/half.h"
#include "samebits/calib/greedy_search.h"
#include "samebits/calib/observer.h"
#include "support.h"

namespace samebits {

namespace {

// If this must change, so must kArithmeticVersion.
constexpr const char* kDigest = "a934de18bab47ecb";

void add_tables(const Context& context, Digest& digest) {
  const Tensor indices = Tensor::of(std::vector<int64_t>{60, 0, 7, 7, 33, 60, 59});
  const Tensor offsets = Tensor::of(std::vector<int64_t>{0, 2, 2, 6});
  for (const int64_t columns : {4, 28, 64, 148, 276}) {
    const Tensor table = seeded_uniform({61, columns}, columns, 3);
    for (const int64_t bits : {8, 4, 2}) {
      for (const char* method : {"minmax", "greedy", "best"}) {
        const Tensor packed = pack_rowwise(context, table, bits, method);
        digest.add(packed);
        digest.add(unpack_rowwise(context, packed, bits));
        digest.add(embedding_bag(context, packed, bits, indices, offsets, {"mean"}));
        digest.add(embedding_bag(context, packed, bits, indices, offsets,
                                 {"sum", seeded_uniform({7}, 1, 1)}));
      }
    }
  }
}

void add_calibrations(const Context& context, Digest& digest) {
  const Tensor x = seeded_uniform({7, 9, 601}, 5, 2);
  for (const char* method :
       {"absmax,0.9", "minmax", "rms,2", "fixed,-1,3", "percentile,99", "mse"}) {
    for (const Granularity& granularity :
         {Granularity{}, Granularity{1, {}}, Granularity{0, 250}}) {
      for (const char* dtype : {"uint4", "int8", "int16"}) {
        const QTensor q = quantize(context, x, format_named(dtype), granularity, method);
        digest.add(q.storage());
        digest.add(q.scale());
      }
    }
  }
}

TEST(Calibration, TablesAndCodesHaveTheCommittedBytesOnEveryBackend) {
  on_every_backend([](const Context& context) {
    Digest digest;
    add_tables(context, digest);
    add_calibrations(context, digest);
    EXPECT_EQ(digest.hex(), kDigest);
  });
}

TEST(Half, EveryValueRoundTripsAndEveryMidpointRoundsToEven) {
  for (uint16_t bits = 0; bits < 0x7C00; ++bits) {
    const float value = float_from_half(bits);
    const float midpoint = (value + (bits == 0x7BFF ? 65536 : float_from_half(bits + 1))) / 2;
    ASSERT_EQ(half_from_float(-value), bits | 0x8000);
    ASSERT_EQ(half_from_float(midpoint), bits + bits % 2);
    ASSERT_EQ(half_from_float(std::nextafter(midpoint, 0.0F)), bits);
  }
}

}  // namespace

}  // namespace samebits
