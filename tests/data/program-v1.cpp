// Written against the C++ headers of release 0.1. It must build with every later release unchanged.
#include <samebits/calib/calibrate.h>
#include <samebits/io/onnx.h>
#include <samebits/io/tensor_file.h>
#include <samebits/kernels/backends.h>
#include <samebits/ops/linear.h>
#include <samebits/ops/quantize.h>
#include <samebits/quantize/quantize_model.h>
#include <samebits/runtime/decoder.h>
#include <samebits/tensor/qtensor.h>
#include <samebits/tensor/qtype.h>

#include <iostream>

using namespace samebits;

int main(int /*count*/, char** arguments) {
  ThreadPool pool(1);
  const Context context{default_backend(), pool};
  const QType& type = qtype_named("int4");
  const QTensor q = quantize(context, Tensor::of(std::vector<float>{1, -1}), type, {}, "absmax");
  const Tensor codes = int_repr(q);
  std::cout << q.type().name << ' ' << codes.integer_at(0) << ' ' << codes.integer_at(1) << ' ';

  ModelQuantizer quantizer(context, arguments[1]);
  std::vector<LayerChoice> choices;
  for (const Layer& layer : quantizer.layers()) {
    choices.push_back(default_choice(layer, 4, Activations::kDynamic));
    choices.back().tile_size = 32;
  }
  quantizer.choose(context, choices);
  quantizer.write(context, arguments[2], {}, {.smoothing = false});

  Session session(read_onnx(arguments[2]).graph, context);
  std::cout << session.run({}, {{"x", Tensor::zeros(DType::kFloat32, {1, 64})}})[0].count();
}
