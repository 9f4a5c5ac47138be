#include "samebits/files/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "samebits/base/checked.h"
#include "samebits/base/interrupt.h"

namespace samebits {

namespace {

// A signal does not cut a write to a file short, so a long one is made in pieces.
constexpr size_t kWrittenAtOnce = size_t{1} << 24;

std::string last_error() {
  const int number = errno;
  const std::string words = std::generic_category().message(number);
  return number == ENOSPC || number == EDQUOT ? "the disk is full (" + words + ")" : words;
}

struct PageLease {
  void operator()(const void* /*part*/) const {
    if (first < last) {
      madvise(const_cast<char*>(file->bytes().data()) + first, last - first, MADV_DONTNEED);
    }
  }

  std::shared_ptr<const MappedFile> file;
  int64_t first;
  int64_t last;
};

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    throw FileError({.action = "read", .path = path, .reason = last_error()});
  }
  struct stat status {};
  std::string problem;
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
    problem = "it is not a regular file";
  } else if (status.st_size > 0) {
    void* start = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (start == MAP_FAILED) {
      problem = last_error();
    } else {
      bytes_ = {static_cast<const char*>(start), static_cast<size_t>(status.st_size)};
    }
  }
  close(descriptor);
  if (!problem.empty()) {
    throw FileError({.action = "read", .path = path, .reason = problem});
  }
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) {
    munmap(const_cast<char*>(bytes_.data()), bytes_.size());
  }
}

Tensor MappedFile::tensor(std::string_view part, DType dtype, const Shape& shape) const {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t start = part.data() - bytes_.data();
  const int64_t first = round_up(start, page);
  const int64_t last = (start + std::ssize(part)) / page * page;
  const std::shared_ptr<const void> lease(part.data(), PageLease{shared_from_this(), first, last});
  if (reinterpret_cast<uintptr_t>(part.data()) % size_of(dtype) != 0) {
    return Tensor::copy_of(dtype, shape, part.data());
  }
  return {dtype, shape, part.data(), lease};
}

void release_pages(const Tensor& tensor) {
  if (const auto* lease = std::get_deleter<PageLease>(tensor.owner())) {
    (*lease)(tensor.data());
  }
}

AtomicFile::AtomicFile(std::filesystem::path path) : path_(std::move(path)) {
  constexpr mode_t kReadWriteForAll = 0666;
  std::error_code ignored;
  const auto status = std::filesystem::status(path_, ignored);
  if (std::filesystem::exists(status) && !std::filesystem::is_regular_file(status)) {
    throw FileError(
        {.action = "write", .path = path_, .reason = "it exists and is not a regular file"});
  }
  for (int attempt = 0; descriptor_ < 0; ++attempt) {
    temporary_ = path_.parent_path() / concat(".samebits-", getpid(), '-', attempt, ".partial");
    descriptor_ =
        open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kReadWriteForAll);
    if (descriptor_ < 0 && errno != EEXIST) {
      fail();
    }
  }
  if (std::filesystem::exists(status)) {
    std::filesystem::permissions(temporary_, status.permissions(), ignored);
  }
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) {
    close(descriptor_);
    unlink(temporary_.c_str());
  }
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    poll_interrupt();
    const ssize_t written =
        ::write(descriptor_, bytes.data(), std::min(bytes.size(), kWrittenAtOnce));
    if (written < 0 && errno != EINTR) {
      fail();
    }
    bytes.remove_prefix(written < 0 ? 0 : written);
  }
}

void AtomicFile::flush() {
  if (fsync(descriptor_) != 0) {
    fail();
  }
}

void AtomicFile::commit() {
  flush();
  if (rename(temporary_.c_str(), path_.c_str()) != 0) {
    fail();
  }
  close(descriptor_);
  descriptor_ = -1;
}

void AtomicFile::fail() const {
  const std::string reason = last_error();
  throw FileError({.action = "write", .path = path_, .reason = reason});
}

}  // namespace samebits
