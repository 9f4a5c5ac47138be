// samebits._core: the private extension module. python/samebits is the public interface.
#include "bindings.h"

namespace {

void raise(const char* class_name, const std::exception& error) {
  // Names inside a damaged file need not be UTF-8.
  const std::string_view text = error.what();
  const nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
  PyErr_SetObject(nb::module_::import_("samebits._base.errors").attr(class_name).ptr(),
                  message.ptr());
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
  }
}

}  // namespace

NB_MODULE(_core, module) {
  nb::register_exception_translator(translate);
  nb::set_leak_warnings(false);
  samebits::bind_machine(module);
  samebits::bind_rules(module);
  samebits::bind_tensors(module);
  samebits::bind_operators(module);
  samebits::bind_calibration(module);
  samebits::bind_training(module);
  samebits::bind_graphs(module);
  samebits::bind_models(module);
  samebits::bind_quantizer(module);
  samebits::bind_decoders(module);
  samebits::bind_tasks(module);
}
