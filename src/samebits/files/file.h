// Reading a file without copying it, and writing one without ever leaving half of it.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "samebits/tensor/tensor.h"

namespace samebits {

class MappedFile : public std::enable_shared_from_this<MappedFile> {
 public:
  // Throws FileError.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return bytes_; }

  // The tensor that `part` holds, copied only if it is not aligned. It keeps the mapping alive.
  // Dropping it takes its pages out of the process's memory, so that a weight and its packed form
  // are never both resident for long.
  Tensor tensor(std::string_view part, DType dtype, const Shape& shape) const;

 private:
  std::string_view bytes_;
};

// If the tensor lies in a mapped file, takes its pages out of the process's memory until they are
// read again.
void release_pages(const Tensor& tensor);

// Writes under a temporary name; commit() puts the file in place. Without that, nothing changes.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::string_view bytes);
  // Gets the bytes to the disk, after which commit() can no longer run out of space.
  void flush();
  void commit();

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
};

}  // namespace samebits
