// The constructors that take a path. The runtime itself knows only graphs.
#include "samebits/onnx/onnx.h"
#include "samebits/runtime/decoder.h"

namespace samebits {

Session::Session(const std::filesystem::path& path, int64_t threads, const Kernels& kernels)
    : Session(read_onnx(path).graph, threads, kernels) {}

Decoder::Decoder(const std::filesystem::path& path, int64_t context, int64_t threads,
                 const Kernels& kernels)
    : Decoder(read_onnx(path).graph, path.string(), context, threads, kernels) {}

}  // namespace samebits
