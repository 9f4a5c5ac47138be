#include "samebits/quantize/samples.h"

#include <algorithm>

#include "samebits/ops/cast.h"

namespace samebits {

Tensor unpadded_rows(const Tensor& tensor, const Feeds& feeds) {
  const int last = std::max(tensor.rank() - 1, 0);
  const int64_t size = tensor.shape().count(last, tensor.rank());
  Tensor rows = tensor.reshaped({tensor.shape().count(0, last), size});
  const auto found = feeds.find("attention_mask");
  if (found == feeds.end() || found->second.count() != rows.shape()[0] || tensor.rank() > 3 ||
      found->second.rank() != 2) {
    return rows;
  }
  ThreadPool alone(1);
  const Tensor mask = cast(alone, found->second, DType::kBool);
  Tensor kept(rows.dtype(),
              {std::count(mask.data<uint8_t>(), mask.data<uint8_t>() + mask.count(), 1), size});
  const int64_t bytes = size * size_of(rows.dtype());
  std::byte* to = kept.data();
  for (int64_t row = 0; row < mask.count(); ++row) {
    if (mask.data<uint8_t>()[row] != 0) {
      to = std::copy_n(rows.data() + row * bytes, bytes, to);
    }
  }
  return kept;
}

RangeCollector::RangeCollector(const Context& context, const Graph& graph,
                               const std::map<ValueId, ObserverSettings>& wanted)
    : session_(with_outputs(graph, wanted), context.pool.threads(), context.kernels) {
  for (const auto& [value, settings] : wanted) {
    observers_.emplace(value, Observer(settings));
  }
}

void RangeCollector::observe(const Feeds& feeds) {
  const std::vector<Tensor> tensors = session_.run({}, feeds);
  size_t index = 0;
  for (auto& [value, observer] : observers_) {
    try {
      observer.update(session_.context(), unpadded_rows(tensors[index], feeds));
      ++index;
    } catch (const ValueError&) {
      throw ValueError("on this data the model's tensor '", session_.graph().outputs[index].name,
                       "' holds NaN or infinity; calibration needs finite values");
    }
  }
  has_data_ = true;
}

CodeGrid RangeCollector::grid_of(ValueId value) const {
  Observer observer = observers_.at(value);
  if (!has_data_ && observer.settings().method.reads_data()) {
    throw ValueError(
        "static activations need data to calibrate on: a folder of images, a file of texts, an "
        ".npz file, or an iterable of {input name: array}");
  }
  if (observer.state().batches == 0) {  // the tensor was always empty, or the range is fixed
    observer.update(session_.context(), Tensor::of(0.0F));
  }
  const Calibration found = observer.calibrate(session_.context());
  return {*found.scale.data<float>(),
          *found.zero_point.data<int32_t>() +
              (observer.settings().type->is_signed() ? kCodeOffset : 0)};
}

}  // namespace samebits
