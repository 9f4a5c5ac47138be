// What the C++ tests share.
#pragma once
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "samebits/kernels/backends.h"
#include "samebits/ops/fingerprint.h"

namespace samebits {

// Calls body(context) for every backend at 1, 2 and 5 threads.
template <typename Body>
void on_every_backend(Body body) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (const Kernels* kernels : usable_backends()) {
      SCOPED_TRACE(concat(kernels->name, ", ", threads, " threads"));
      body(Context{*kernels, pool});
    }
  }
}

class ScratchFolder {
 public:
  ScratchFolder() {
    std::string pattern = testing::TempDir() + "samebits-XXXXXX";
    path_ = mkdtemp(pattern.data());
  }
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((path_ / name).parent_path());
    std::ofstream(path_ / name) << text;
  }

 private:
  std::filesystem::path path_;
};

}  // namespace samebits
