// What the parts of the extension module share: arrays as Tensors, and the eager context.
#pragma once
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "samebits/graph/graph.h"
#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace nb = nanobind;

namespace samebits {

using InputArray = nb::ndarray<nb::ro, nb::device::cpu>;
using Released = nb::call_guard<nb::gil_scoped_release>;

// Borrows a contiguous array and copies any other.
Tensor tensor_from_array(const InputArray& array);
// The array shares the tensor's elements and may change them.
nb::object array_from_tensor(const Tensor& tensor);

// Decodes a name that came from a file, and so may not be valid UTF-8.
inline nb::str text(std::string_view bytes) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "replace"));
}

// Each port's name, dtype and declared shape.
using DescribedShape =
    nb::typed<nb::tuple, std::optional<std::variant<int64_t, std::string>>, nb::ellipsis>;
using DescribedPorts =
    nb::typed<nb::list, std::tuple<std::string, std::string, std::optional<DescribedShape>>>;
DescribedPorts describe_ports(const Graph& graph, const std::vector<Port>& ports);

// The threads and the kernels for calls outside a Session. XLA's threads call these two too.
std::shared_ptr<ThreadPool> eager_pool();
const Kernels& backend_or_default(const std::optional<std::string>& name);
// Empty unless samebits.torch has been imported. Call it with the GIL held.
ThreadLender thread_lender();

// Calls body(context) without the GIL.
template <typename Body>
auto compute(Body body, const std::optional<std::string>& backend = {}) {
  const std::shared_ptr<ThreadPool> pool = eager_pool();
  const Context context{backend_or_default(backend), *pool};
  const BorrowingScope borrowing(thread_lender());
  const nb::gil_scoped_release released;
  return body(context);
}

// Turns function(context, arguments...) into a binding that takes only the arguments, and runs
// as compute() does. A lambda must capture nothing.
template <typename Result, typename... Arguments>
auto with_context(Result (*function)(const Context&, Arguments...)) {
  return [function](Arguments... arguments) {
    return compute([&](const Context& context) { return function(context, arguments...); });
  };
}
template <typename Lambda>
auto with_context(Lambda lambda) {
  return with_context(+lambda);
}

void allow_interrupts();
void bind_calibration(nb::module_& module);
void bind_conversion(nb::module_& module);
void bind_rules(nb::module_& module);
void bind_tasks(nb::module_& module);
void bind_generation(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_graphs(nb::module_& module);
void bind_machine(nb::module_& module);
void bind_models(nb::module_& module);
void bind_operators(nb::module_& module);
void bind_quantizer(nb::module_& module);
void bind_tensors(nb::module_& module);
void bind_training(nb::module_& module);
void bind_xla(nb::module_& module);

}  // namespace samebits

namespace nanobind::detail {

template <>
struct type_caster<samebits::Tensor> {
  NB_TYPE_CASTER(samebits::Tensor, const_name("numpy.typing.NDArray[typing.Any]"))

  // This gives no reason for failing: samebits._base.arrays has already refused bad arguments.
  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    samebits::InputArray array;
    try {
      if (!try_cast(source, array, false)) {
        return false;
      }
      value = samebits::tensor_from_array(array);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  static handle from_cpp(const samebits::Tensor& tensor, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    try {
      return samebits::array_from_tensor(tensor).release();
    } catch (const std::exception&) {
      return {};
    }
  }
};

}  // namespace nanobind::detail
