// samebits._core: the private extension module. python/samebits is the public interface.
#include "bindings.h"

namespace {

void raise(const char* class_name, const samebits::Error& error) {
  using namespace nb::literals;
  // Names inside a damaged file need not be UTF-8.
  const auto decoded = [](std::string_view text) {
    return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
  };
  const auto& [action, path, node, reason] = error.fields();
  const nb::object type = nb::module_::import_("samebits._base.errors").attr(class_name);
  const nb::object raised =
      type(decoded(error.what()), "action"_a = action, "path"_a = decoded(path),
           "node"_a = decoded(node), "reason"_a = decoded(reason));
  PyErr_SetObject(type.ptr(), raised.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const samebits::ValueError& error) {
    raise("InvalidValueError", error);
  } catch (const samebits::TypeError& error) {
    raise("InvalidTypeError", error);
  } catch (const samebits::ModelError& error) {
    raise("ModelError", error);
  } catch (const samebits::FileError& error) {
    raise("FileError", error);
  } catch (const std::bad_alloc&) {
    raise("OutOfMemoryError", samebits::Error("the system has no more memory for the process"));
  }
}

}  // namespace

NB_MODULE(_core, module) {
  nb::register_exception_translator(translate);
  nb::set_leak_warnings(false);
  samebits::allow_interrupts();
  samebits::bind_machine(module);
  samebits::bind_rules(module);
  samebits::bind_tensors(module);
  samebits::bind_operators(module);
  samebits::bind_calibration(module);
  samebits::bind_training(module);
  samebits::bind_graphs(module);
  samebits::bind_checkpoints(module);
  samebits::bind_models(module);
  samebits::bind_generation(module);
  samebits::bind_quantizer(module);
  samebits::bind_conversion(module);
  samebits::bind_xla(module);
  samebits::bind_tasks(module);
}
