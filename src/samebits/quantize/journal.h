// Keeps each finished layer on the disk, so that a job that was killed need not do it again.
#pragma once
#include <filesystem>

#include "samebits/quantize/quantized_layer.h"

namespace samebits {

struct Journal {
  // Null unless the folder has this layer, whole, from a job of the same identity.
  std::shared_ptr<const QuantizedLayer> read(const LayerJob& job) const;
  // Throws FileError.
  void write(const LayerJob& job) const;

  // It exists. If it is empty, nothing is kept.
  std::filesystem::path folder = {};
  // Stands for everything that the results depend on.
  std::string identity = {};
};

}  // namespace samebits
