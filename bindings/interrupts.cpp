// Runs Python's signal handlers during a long call, so that Ctrl-C raises KeyboardInterrupt there.
#include <pthread.h>

#include <atomic>

#include "bindings.h"
#include "samebits/base/interrupt.h"

namespace samebits {

namespace {

std::atomic<unsigned long> main_thread;

void run_signal_handlers() {
  // Python runs handlers on its main thread alone. The calls that keep the GIL are short, and the
  // conversions among them cannot pass an exception on.
  if (PyThread_get_thread_ident() != main_thread || PyGILState_Check() != 0) {
    return;
  }
  const nb::gil_scoped_acquire acquired;
  if (PyErr_CheckSignals() != 0) {
    throw nb::python_error();
  }
}

}  // namespace

void allow_interrupts() {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
  set_interrupt_handler(run_signal_handlers);
}

}  // namespace samebits
