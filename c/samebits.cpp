#include "samebits.h"

#include <deque>

#include "guard.h"
#include "samebits/kernels/backends.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/ops/fingerprint.h"
#include "samebits/runtime/session.h"

namespace samebits {

namespace {

constexpr int32_t kUnknownSize = -1;

// Tensors as C sees them, with the names and shapes that they point to.
class TensorList {
 public:
  void add(const std::string& name, DType dtype, const std::optional<Shape>& shape,
           const void* data) {
    const auto& [own_name, own_shape] = storage_.emplace_back(name, shape.value_or(Shape()));
    tensors_.push_back({own_name.c_str(), static_cast<samebits_dtype>(onnx_code(dtype)),
                        shape ? shape->rank() : kUnknownSize, own_shape.begin(), data});
  }

  const std::vector<samebits_tensor>& tensors() const { return tensors_; }

 private:
  std::deque<std::pair<std::string, Shape>> storage_;
  std::vector<samebits_tensor> tensors_;
};

const samebits_tensor* as_array(const TensorList* list, size_t* count) {
  if (count != nullptr) {
    *count = list == nullptr ? 0 : list->tensors().size();
  }
  return list == nullptr ? nullptr : list->tensors().data();
}

std::optional<Shape> declared_shape(const Port& port) {
  if (!port.declared) {
    return std::nullopt;
  }
  Shape shape;
  for (const DeclaredDim& dim : *port.declared) {
    const auto* size = std::get_if<int64_t>(&dim);
    shape.push_back(size != nullptr ? *size : kUnknownSize);
  }
  return shape;
}

void describe(const Graph& graph, const std::vector<Port>& ports, TensorList& list) {
  for (const Port& port : ports) {
    list.add(port.name, graph.values[port.value].dtype, declared_shape(port), nullptr);
  }
}

Tensor borrow(const samebits_tensor& input) {
  if (input.rank < 0 || input.rank > kMaxRank) {
    throw ValueError("the input '", input.name, "' has rank ", input.rank,
                     "; it must be from 0 to ", kMaxRank);
  }
  const DType dtype = dtype_from_onnx(input.dtype);
  const Shape shape = input.rank == 0
                          ? Shape()
                          : Shape(std::span(required(input.shape, "an input's shape"), input.rank));
  if (shape.count() == 0) {
    return {dtype, shape};
  }
  const void* data = required(input.data, "an input's data");
  return reinterpret_cast<uintptr_t>(data) % size_of(dtype) == 0
             ? Tensor(dtype, shape, data)
             : Tensor::copy_of(dtype, shape, data);
}

}  // namespace
}  // namespace samebits

struct samebits_session {
  samebits::Session session;
  samebits::TensorList inputs = {};
  samebits::TensorList outputs = {};
};

struct samebits_result {
  std::vector<samebits::Tensor> tensors;
  samebits::TensorList outputs;
};

using namespace samebits;

int32_t samebits_api_version() { return 1000 * SAMEBITS_API_MAJOR + SAMEBITS_API_MINOR; }

int32_t samebits_arithmetic_version() { return kArithmeticVersion; }

const char* samebits_last_error() { return last_error.c_str(); }

samebits_status samebits_session_open(const char* path, int32_t threads,
                                      samebits_session** session) {
  return guarded([&] {
    *required(session, "session") = nullptr;
    std::unique_ptr<samebits_session> opened(new samebits_session{
        Session(required(path, "path"), threads == 0 ? default_thread_count() : threads,
                default_backend())});
    const Graph& graph = opened->session.graph();
    describe(graph, graph.inputs, opened->inputs);
    describe(graph, graph.outputs, opened->outputs);
    *session = opened.release();
  });
}

void samebits_session_close(samebits_session* session) { delete session; }

const samebits_tensor* samebits_session_inputs(const samebits_session* session, size_t* count) {
  return as_array(session == nullptr ? nullptr : &session->inputs, count);
}

const samebits_tensor* samebits_session_outputs(const samebits_session* session, size_t* count) {
  return as_array(session == nullptr ? nullptr : &session->outputs, count);
}

samebits_status samebits_session_run(samebits_session* session, const samebits_tensor* inputs,
                                     size_t input_count, samebits_result** result) {
  return guarded([&] {
    *required(result, "result") = nullptr;
    Feeds feeds;
    for (size_t index = 0; index < input_count; ++index) {
      const samebits_tensor& input = required(inputs, "inputs")[index];
      const char* name = required(input.name, "an input's name");
      if (!feeds.emplace(name, borrow(input)).second) {
        throw ValueError("the input '", name, "' is given twice");
      }
    }
    auto made = std::make_unique<samebits_result>();
    made->tensors = required(session, "session")->session.run({}, feeds);
    for (size_t index = 0; index < made->tensors.size(); ++index) {
      const Tensor& tensor = made->tensors[index];
      made->outputs.add(session->session.graph().outputs[index].name, tensor.dtype(),
                        tensor.shape(), tensor.data());
    }
    *result = made.release();
  });
}

const samebits_tensor* samebits_result_outputs(const samebits_result* result, size_t* count) {
  return as_array(result == nullptr ? nullptr : &result->outputs, count);
}

void samebits_result_free(samebits_result* result) { delete result; }
