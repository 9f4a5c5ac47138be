// Codes of some Format, with the scales and zero points that give them values.
#pragma once
#include "samebits/formats/format.h"
#include "samebits/formats/grouping.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// Everything about a quantized tensor but its codes.
class Quantization {
 public:
  // For a caller's parameters, which are checked and copied. `scale` is float32 and positive.
  // `zero_point` holds integers, or float32 for PyTorch's float zero points; a single one serves
  // every group. Afterwards it is int32 or float32, of the scale's shape. Errors put `prefix`
  // before the two names, as in "output_scale". A format with a scale_table takes its uint8 codes
  // as `scale`.
  Quantization(const Format& format, const Grouping& grouping, const Tensor& scale,
               const Tensor& zero_point, const std::string& prefix = "", float tensor_scale = 1);
  // For a model's weights, whose parameters are kept as small as they come and may have any value.
  // Each has an element for each group: a scale of any floating dtype, and a zero point of any
  // integer one. No zero points means 0, and a plain format, or one in blocks, has no scales
  // either.
  static Quantization as_stored(const Format& format, const Grouping& grouping, const Tensor& scale,
                                const Tensor& zero_point = {}, float tensor_scale = 1);

  const Format& format() const { return *format_; }
  const Format& type() const { return *format_; }  // release 0.1's name
  const Grouping& grouping() const { return grouping_; }
  const Granularity& granularity() const { return grouping_.granularity(); }
  const Shape& shape() const { return grouping_.shape(); }
  const Tensor& scale() const { return scale_; }
  const Tensor& zero_point() const { return zero_point_; }
  float tensor_scale() const { return tensor_scale_; }
  bool has_float_zero_point() const {
    return zero_point_ && zero_point_.dtype() == DType::kFloat32;
  }

  float scale_of(int64_t group) const;
  // Every scale_of(), in the shape of scale(). It may share its elements with that.
  Tensor float_scales() const;
  // These two are for integer zero points.
  int64_t zero_point_of(int64_t group) const {
    return zero_point_ ? zero_point_.integer_at(group) : 0;
  }
  bool has_nonzero_zero_point() const;

 private:
  Quantization(const Format& format, const Grouping& grouping)
      : format_(&format), grouping_(grouping) {}

  const Format* format_;
  Grouping grouping_;
  Tensor scale_;
  Tensor zero_point_;
  float tensor_scale_ = 1;
};

class QTensor : public Quantization {
 public:
  // `storage` is any tensor of the right number of bytes: the codes in row-major order, packed
  // without gaps. It is shared, not copied.
  QTensor(const Quantization& quantization, const Tensor& storage);
  // From one code an element, of dtype format().unpacked. Unless they are packed, they are shared.
  static QTensor of_codes(const Quantization& quantization, const Tensor& codes);
  // Shares a float32, float16 or bfloat16 tensor's elements.
  static QTensor of_floats(const Tensor& values);

  // uint8, with one axis.
  const Tensor& storage() const { return storage_; }
  // Of the codes, the scales and the zero points.
  int64_t stored_bytes() const;
  // The codes, one an element, of dtype format().unpacked. Unless they are packed, they are shared.
  Tensor codes() const;
  // Shares a part of the first axis. `first` is a multiple of 8, so that it starts at a whole byte.
  // A part of a trellis has the same values only if `first` is a multiple of kTrellisOutputs.
  QTensor rows(int64_t first, int64_t count) const;

 private:
  Tensor storage_;
};

// Throws ValueError unless the format can have its scales in these groups.
void check_grouping(const Format& format, const Grouping& grouping);
// For a tensor from a file: throws ValueError if a code of it, or of its scales, is reserved.
void check_reserved_codes(const QTensor& q);

}  // namespace samebits
