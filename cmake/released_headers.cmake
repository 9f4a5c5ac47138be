# Headers that a release installed under another path. Each entry is the released path, then the
# folder or the file that holds it now. The installed header of that path includes the new one.
set(released_headers
  io/file.h files   io/json_reader.h files   io/safetensors.h files   io/tensor_file.h files
  io/wire.h files   io/onnx.h onnx   io/onnx_model.h onnx/model.h
  ops/attention.h ops/attention   ops/linear.h ops/matmul   ops/matmul.h ops/matmul
  ops/convolution.h ops/conv   ops/patches.h ops/conv   ops/window.h ops/conv
  ops/window_pools.h ops/conv   ops/product_output.h ops/matmul
  ops/image.h ops/media   ops/interpolate.h ops/media   ops/remap.h ops/media
  ops/scores.h ops/pooling.h
  tensor/grouping.h formats   tensor/qtensor.h formats   tensor/qtype.h formats/format.h)

while(released_headers)
  list(POP_FRONT released_headers old new)
  if(NOT new MATCHES "\\.h$")
    cmake_path(GET old FILENAME name)
    cmake_path(APPEND new ${name})
  endif()
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/released/samebits/${old}
       CONTENT "#include \"samebits/${new}\"\n")
endwhile()
