// Quantizes a text encoder to int8, and prints the start of its first output for some token ids.
#include <samebits/api/quantize_model.h>
#include <samebits/kernels/backends.h>
#include <samebits/runtime/session.h>

#include <cstdio>

namespace sb = samebits;

int main(int count, char** arguments) try {
  if (count < 4) {
    std::fputs("usage: quantize_and_run FLOAT.onnx OUT.onnx TOKEN_ID...\n", stderr);
    return 2;
  }
  sb::ThreadPool pool(sb::default_thread_count());
  const sb::Context context{sb::default_backend(), pool};
  sb::quantize_model(context, arguments[1], arguments[2]);

  const sb::Shape shape{1, count - 3};
  sb::Tensor ids(sb::DType::kInt64, shape);
  for (int64_t i = 0; i < ids.count(); ++i) {
    ids.data<int64_t>()[i] = std::stoll(arguments[3 + i]);
  }
  const sb::Feeds feeds{
      {"input_ids", ids},
      {"attention_mask", sb::Tensor::filled<int64_t>(sb::DType::kInt64, shape, 1)},
      {"token_type_ids", sb::Tensor::zeros(sb::DType::kInt64, shape)}};

  sb::Session session(arguments[2], pool.threads(), context.kernels);
  const sb::Tensor hidden = session.run({}, feeds).front();
  for (int64_t i = 0; i < std::min<int64_t>(hidden.count(), 8); ++i) {
    std::printf("%.9g\n", hidden.data<float>()[i]);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
