// DFT and STFT. A signal's last axis holds a real number, or a real and an imaginary part.
#include "samebits/nodes/rules.h"
#include "samebits/ops/fourier.h"

namespace samebits {

namespace {

enum DftInput : uint8_t { kDftLength = 1, kDftAxis };
enum StftInput : uint8_t { kFrameStep = 1, kWindow, kFrameLength };

// What one point of a transform costs, in elements of a plain loop.
constexpr int64_t kPointCost = 32;

constexpr auto whole_number = one_of<DType::kInt32, DType::kInt64>;
constexpr auto dft_dtype = like_first<one_of<DType::kFloat32>, whole_number, one_of<DType::kInt64>>;
constexpr auto stft_dtype =
    like_first<one_of<DType::kFloat32>, whole_number, as_first, whole_number>;

bool is_onesided(const Node& node) {
  return node.attributes.integer("onesided", node.op == "STFT" ? 1 : 0) != 0;
}
bool is_inverse(const Node& node) { return node.attributes.integer("inverse", 0) != 0; }

Dim single_number(const Inference& node, size_t index) {
  unify(product(node.shape(index)), 1);
  const std::optional<Dims> elements = node.elements(index);
  return elements ? elements->front() : Dim::unknown();
}

Dim positive(const Dim& size, const char* name) {
  if (size.is_constant() && size.value() < 1) {
    throw ValueError(name, " is ", size, "; it must be at least 1");
  }
  return size;
}

void check_parts(const Inference& node) {
  const Dims& shape = node.shape(0);
  if (shape.size() < 2 || (shape.back().is_constant() && shape.back() != 1 && shape.back() != 2)) {
    throw ValueError("the signal has shape ", shape,
                     "; its last axis must be 1 for real numbers or 2 for complex ones");
  }
  if (is_onesided(node.node) && shape.back() == (is_inverse(node.node) ? 1 : 2)) {
    throw ValueError("the signal has shape ", shape, "; with onesided it must be ",
                     is_inverse(node.node) ? "complex" : "real");
  }
}

Dim bins_of(const Node& node, const Dim& length) {
  if (!is_onesided(node) || is_inverse(node)) {
    return length;
  }
  return length.is_constant() ? length.value() / 2 + 1 : Dim::unknown();
}

int transformed_axis(int64_t given, int rank) {
  const int axis = normalize_axis(given, rank);
  if (axis == rank - 1) {
    throw ValueError("axis is ", given, ", which holds the real and imaginary parts");
  }
  return axis;
}

void dft_shapes(Inference& node) {
  check_parts(node);
  const bool gives_reals = is_onesided(node.node) && is_inverse(node.node);
  const Dim given_axis = node.has(kDftAxis) ? single_number(node, kDftAxis) : -2;
  Dims& shape = node.output().shape.emplace(given_axis.is_constant() ? node.shape(0)
                                                                     : unknown_dims(node.rank(0)));
  shape.back() = gives_reals ? 1 : 2;
  if (given_axis.is_constant()) {
    Dim& size = shape[transformed_axis(given_axis.value(), node.rank(0))];
    const Dim length = node.has(kDftLength) ? single_number(node, kDftLength)
                       : !gives_reals       ? size
                       : size.is_constant() ? Dim(size.value() - 1) * 2
                                            : Dim::unknown();
    size = bins_of(node.node, positive(length, "dft_length"));
  }
}

void check_frame_length(const Dim& window, const Dim& given) {
  if (window.is_constant() && given.is_constant() && window != given) {
    throw ValueError("frame_length is ", given, "; it must be the window's length, ", window);
  }
}

void stft_shapes(Inference& node) {
  const Dims& signal = node.shape(0);
  // PyTorch's exporter leaves out the last axis of a real signal, which ONNX Runtime allows.
  if (signal.size() == 3) {
    check_parts(node);
  } else if (signal.size() != 2) {
    throw ValueError("the signal has shape ", signal, "; it must be [batch, samples, 1 or 2]");
  }
  Dim length = node.has(kFrameLength) ? single_number(node, kFrameLength) : signal[1];
  if (node.has(kWindow)) {
    if (node.rank(kWindow) != 1) {
      throw ValueError("the window has shape ", node.shape(kWindow), "; it must be a list");
    }
    if (node.has(kFrameLength)) {
      check_frame_length(node.shape(kWindow)[0], length);
    }
    length = node.shape(kWindow)[0];
  }
  positive(length, "frame_length");
  const Dim step = positive(single_number(node, kFrameStep), "frame_step");
  Dim frames = Dim::unknown();
  if (signal[1].is_constant() && length.is_constant() && step.is_constant()) {
    if (length.value() > signal[1].value()) {
      throw ValueError("a frame has ", length, " samples, and the signal only ", signal[1]);
    }
    frames = (signal[1].value() - length.value()) / step.value() + 1;
  }
  node.output().shape = Dims{signal[0], frames, bins_of(node.node, length), 2};
}

// Where the numbers of one transform lie in a tensor.
struct Line {
  int64_t first;
  int64_t stride;
};

struct Transforms {
  int64_t count;
  int64_t length;
  // The numbers that each reads, after which zeros follow, and the numbers that each writes.
  int64_t given;
  int64_t bins;
  bool is_complex;
  const float* window;
  FunctionRef<Line(int64_t)> source;
  FunctionRef<Line(int64_t)> target;
};

// An inverse transform is a forward one between two conjugations.
void run_transforms(const Call& call, const Transforms& job) {
  const bool inverts = is_inverse(call.node);
  const bool gives_reals = inverts && is_onesided(call.node);
  const double sign = inverts ? -1 : 1;
  const double divisor = inverts ? static_cast<double>(job.length) : 1;
  const int64_t read = std::min(job.given, gives_reals ? job.length / 2 + 1 : job.length);
  const auto is_own_mirror = [&](int64_t k) { return k == 0 || 2 * k == job.length; };
  const FourierTransform transform(job.length);
  call.context.pool.for_ranges(job.count, job.length * kPointCost, [&](int64_t begin, int64_t end) {
    MemoryCharge charge;
    charge.add(transform.scratch_length() * int64_t{sizeof(Complex)});
    std::vector<Complex> values;
    values.reserve(transform.scratch_length());
    for (int64_t index = begin; index < end; ++index) {
      const Line from = job.source(index);
      values.assign(job.length, {});
      for (int64_t k = 0; k < read; ++k) {
        const float* x = call.input(0).data<float>() + from.first + k * from.stride;
        const double weight = job.window != nullptr ? job.window[k] : 1;
        values[k] = {x[0] * weight, job.is_complex ? sign * x[1] * weight : 0};
        if (gives_reals && !is_own_mirror(k)) {
          values[job.length - k] = values[k].conjugate();
        }
      }
      transform.apply(values);
      const Line to = job.target(index);
      for (int64_t k = 0; k < job.bins; ++k) {
        float* y = call.output().data<float>() + to.first + k * to.stride;
        y[0] = static_cast<float>(values[k].real / divisor);
        if (!gives_reals) {
          // Rounding noise in a part that must be 0 would decide between the phases pi and -pi.
          const bool is_real = !job.is_complex && is_own_mirror(k);
          y[1] = is_real ? 0 : static_cast<float>(sign * values[k].imaginary / divisor);
        }
      }
    }
  });
}

void run_dft(const Call& call) {
  const Shape& input = call.input(0).shape();
  const Shape& output = call.output().shape();
  const Tensor& given_axis = call.input(kDftAxis);
  const int axis = transformed_axis(given_axis ? given_axis.integer_at(0) : -2, input.rank());
  const int64_t inner = input.count(axis + 1, input.rank() - 1);
  const auto line_in = [&](const Shape& shape, int64_t index) {
    return Line{(index / inner * shape[axis] * inner + index % inner) * shape.back(),
                inner * shape.back()};
  };
  const int64_t length = call.input(kDftLength)  ? call.input(kDftLength).integer_at(0)
                         : is_inverse(call.node) ? output[axis]
                                                 : input[axis];
  run_transforms(call, {.count = input.count(0, axis) * inner,
                        .length = length,
                        .given = input[axis],
                        .bins = output[axis],
                        .is_complex = input.back() == 2,
                        .window = nullptr,
                        .source = [&](int64_t index) { return line_in(input, index); },
                        .target = [&](int64_t index) { return line_in(output, index); }});
}

void run_stft(const Call& call) {
  const Shape& signal = call.input(0).shape();
  const int64_t parts = signal.count(2, signal.rank());
  const int64_t frames = call.output().shape()[1];
  const int64_t bins = call.output().shape()[2];
  const int64_t step = call.input(kFrameStep).integer_at(0);
  const int64_t length = call.input(kWindow)        ? call.input(kWindow).count()
                         : call.input(kFrameLength) ? call.input(kFrameLength).integer_at(0)
                                                    : signal[1];
  if (call.input(kFrameLength)) {  // the plan may have known only the window's length
    check_frame_length(length, call.input(kFrameLength).integer_at(0));
  }
  const auto frame = [&](int64_t index) {
    return Line{(index / frames * signal[1] + index % frames * step) * parts, parts};
  };
  run_transforms(call, {.count = signal[0] * frames,
                        .length = length,
                        .given = length,
                        .bins = bins,
                        .is_complex = parts == 2,
                        .window = call.input(kWindow).data<float>(),
                        .source = frame,
                        .target = [&](int64_t index) {
                          return Line{index * bins * 2, 2};
                        }});
}

}  // namespace

void add_spectrum_operators(OperatorTable& table) {
  table.add("DFT", 1, 3, dft_dtype, dft_shapes, run_dft, {.attributes = "inverse onesided"});
  table.add("STFT", 2, 4, stft_dtype, stft_shapes, run_stft, {.attributes = "onesided"});
}

}  // namespace samebits
