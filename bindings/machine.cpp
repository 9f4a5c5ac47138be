// The backends, the threads of eager calls, and measurements of the CPU's peak speed.
#include <dlfcn.h>

#include "bindings.h"
#include "samebits/base/cpu.h"
#include "samebits/base/fork.h"
#include "samebits/kernels/backends.h"
#include "samebits/ops/fingerprint.h"
#include "samebits/ops/matmul/packed_weight.h"

namespace samebits {

namespace {

// Puts `pool` in the shared pool's place, if `replaces` or if there is none, and returns what is
// there. No pool is started or stopped under the lock.
std::shared_ptr<ThreadPool> shared_pool(std::shared_ptr<ThreadPool> pool, bool replaces = false) {
  static std::shared_ptr<ThreadPool> slot;
  const std::lock_guard lock(fork_safe_mutex());
  if (replaces || !slot) {
    std::swap(slot, pool);
  }
  return slot;
}

// While it is set, the calling thread's eager calls use it in place of the shared pool.
std::shared_ptr<ThreadPool>& own_pool_slot() {
  thread_local std::shared_ptr<ThreadPool> pool;
  return pool;
}

// An OpenMP runtime hangs in a forked child, so the lender serves only the process that found it.
std::pair<ThreadLender, int> found_lender;

// `library` is loaded already. Without OpenMP among what it links to, nothing changes.
void borrow_threads_of(const std::filesystem::path& library) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* run = handle != nullptr ? dlsym(handle, "GOMP_parallel") : nullptr;
  if (void* threads = run != nullptr ? dlsym(handle, "omp_get_max_threads") : nullptr) {
    found_lender = {{reinterpret_cast<decltype(ThreadLender::run)>(run),
                     reinterpret_cast<decltype(ThreadLender::threads)>(threads)},
                    fork_generation()};
  }
}

// Returns the number that was set before.
std::optional<int64_t> exchange_own_threads(std::optional<int64_t> threads) {
  const std::shared_ptr<ThreadPool> old =
      std::exchange(own_pool_slot(), threads ? std::make_shared<ThreadPool>(*threads) : nullptr);
  return old ? std::optional<int64_t>(old->threads()) : std::nullopt;
}

std::vector<std::string> backend_names() {
  std::vector<std::string> names;
  for (const Kernels* kernels : usable_backends()) {
    names.emplace_back(kernels->name);
  }
  return names;
}

// Repeats a float product that fits in the cache, and returns the number of operations done. The
// caller times it, to find the kernel's peak speed. Kernels::int8_peak does the same for int8.
int64_t float_peak(int64_t rounds) {
  constexpr int64_t kRows = 24;
  constexpr int64_t kDepth = 256;
  constexpr int64_t kColumns = 64;
  const Tensor zeros = Tensor::zeros(DType::kFloat32, {kDepth, kColumns});
  Tensor output(DType::kFloat32, {kRows, kColumns});
  ThreadPool pool(1);
  const PackedWeight weight({default_backend(), pool}, QTensor::of_floats(zeros), 1, std::nullopt);
  for (int64_t round = 0; round < rounds; ++round) {
    weight.multiply({zeros.data<float>(), 0}, kRows, 0, kColumns,
                    {.output = output.data<float>(), .output_stride = kColumns});
  }
  return rounds * 2 * kRows * kDepth * kColumns;
}

}  // namespace

std::shared_ptr<ThreadPool> eager_pool() {
  if (own_pool_slot()) {
    return own_pool_slot();
  }
  const std::shared_ptr<ThreadPool> pool = shared_pool(nullptr);
  return pool ? pool : shared_pool(std::make_shared<ThreadPool>(default_thread_count()));
}

ThreadLender thread_lender() {
  return found_lender.second == fork_generation() ? found_lender.first : ThreadLender();
}

const Kernels& backend_or_default(const std::optional<std::string>& name) {
  return name ? find_backend(*name) : default_backend();
}

void bind_machine(nb::module_& module) {
  module.attr("ARITHMETIC_VERSION") = kArithmeticVersion;
  module.attr("MAX_RANK") = kMaxRank;
  module.def("backends", backend_names);
  module.def("default_backend", [] { return default_backend().name; });
  module.def("cpu_name", cpu_name);
  module.def("num_threads", [] { return eager_pool()->threads(); });
  module.def("set_num_threads",
             [](int64_t threads) { shared_pool(std::make_shared<ThreadPool>(threads), true); });
  module.def("borrow_threads_of", borrow_threads_of);
  module.def("exchange_own_threads", exchange_own_threads, nb::arg("threads").none());
  module.def("fingerprint",
             [](const std::string& backend) { return compute(arithmetic_fingerprint, backend); });
  module.def("later_fingerprint",
             [](const std::string& backend) { return compute(later_fingerprint, backend); });
  module.def("log_jobs", [](const nb::callable& work) {
    JobLog log;
    work();
    return log.jobs;
  });
  module.def("float_peak", float_peak);
  module.def("int8_peak", [](int64_t rounds) { return default_backend().int8_peak(rounds); });
}

}  // namespace samebits
