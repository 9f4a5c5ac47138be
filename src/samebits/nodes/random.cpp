#include "samebits/nodes/random.h"

#include <bit>
#include <cmath>
#include <numbers>
#include <set>

#include "samebits/base/scalar_math.h"
#include "samebits/nodes/control_flow.h"
#include "samebits/nodes/rules.h"

namespace samebits {

namespace {

// What one draw costs, in elements of a plain loop.
constexpr int64_t kDrawCost = 16;

bool is_random(const Node& node) { return operator_of(node).is_random; }
uint32_t seed_bits(float seed) { return std::bit_cast<uint32_t>(seed); }
// A whole number below 2^24, which float32 holds exactly.
float top_bits(uint64_t word) { return static_cast<float>(word >> 40); }

class SeedAssigner {
 public:
  void assign(Graph& graph) {
    for (Node& node : graph.nodes) {
      if (is_random(node)) {
        const auto* given = node.attributes.find_as<float>("seed");
        float seed = given != nullptr ? *given : spare();
        while (!taken_.insert(seed_bits(seed)).second) {
          seed = spare();
        }
        node.attributes["seed"] = seed;
      }
    }
    change_bodies(graph, [&](Graph& body) { assign(body); });
  }

 private:
  // Scattered, because ONNX Runtime draws related numbers from seeds such as 1 and 2.
  float spare() { return top_bits(split_seed(0, spares_++)); }

  std::set<uint32_t> taken_;
  uint64_t spares_ = 0;
};

// Sets each element to a function of 64 random bits. They come from its index on each axis, so
// that a longer axis changes none of the elements that were there.
template <typename Function>
void draw(const Call& call, Function function) {
  const uint64_t node_seed =
      split_seed(mix(call.seed), seed_bits(call.node.attributes.real("seed", 0)));
  const Shape shape = call.output().rank() == 0 ? Shape{1} : call.output().shape();
  const int64_t width = shape.back();
  const auto seed_of_row = [&](int64_t row) {
    uint64_t seed = node_seed;
    for (int axis = shape.rank() - 2; axis >= 0; --axis) {
      seed = split_seed(seed, row % shape[axis]);
      row /= shape[axis];
    }
    return seed;
  };
  call.context.pool.for_ranges(shape.count(), kDrawCost, [&](int64_t begin, int64_t end) {
    uint64_t seed = 0;
    for (int64_t i = begin; i < end; ++i) {
      seed = i == begin || i % width == 0 ? seed_of_row(i / width) : seed;
      call.output().data<float>()[i] = function(split_seed(seed, i % width));
    }
  });
}

void run_uniform(const Call& call) {
  const float low = call.node.attributes.real("low", 0);
  const float high = call.node.attributes.real("high", 1);
  draw(call, [=](uint64_t word) {
    const auto value = static_cast<float>(low + top_bits(word) * 0x1p-24 * (double{high} - low));
    return value == high ? std::nextafter(high, low) : value;
  });
}

// By the method of Box and Muller.
void run_normal(const Call& call) {
  const float mean = call.node.attributes.real("mean", 0);
  const float scale = call.node.attributes.real("scale", 1);
  draw(call, [=](uint64_t word) {
    constexpr uint64_t kLowBits = (uint64_t{1} << 40) - 1;
    const double fraction = static_cast<double>((word & kLowBits) + 1) * 0x1p-40;
    const auto angle = static_cast<float>(top_bits(word) * (std::numbers::pi * 0x1p-23));
    const double standard = std::sqrt(-2 * portable_log(fraction)) * portable_cos(angle);
    return static_cast<float>(mean + scale * standard);
  });
}

// Reads the attributes, so that one of the wrong type is refused at load.
DType random_dtype(const Inference& node) {
  for (const char* name : {"high", "low", "mean", "scale", "seed"}) {
    node.node.attributes.real(name, 0);
  }
  return DType::kFloat32;
}

}  // namespace

void assign_seeds(Graph& graph) {
  if (has_node(graph, is_random)) {
    SeedAssigner().assign(graph);
  }
}

void add_random_operators(OperatorTable& table) {
  table.add("RandomNormalLike", 1, 1, random_dtype, shape_of_first, run_normal,
            {.attributes = "dtype mean scale seed", .is_random = true});
  table.add("RandomUniformLike", 1, 1, random_dtype, shape_of_first, run_uniform,
            {.attributes = "dtype high low seed", .is_random = true});
}

}  // namespace samebits
