// Observers, range searches, packed tables, and the files that hold tensors and observers.
#include "bindings.h"
#include "samebits/calib/greedy_search.h"
#include "samebits/calib/observer.h"
#include "samebits/calib/pack_table.h"
#include "samebits/files/tensor_file.h"

namespace samebits {

namespace {

void make_observer(Observer* self, std::string_view dtype, std::optional<int64_t> axis,
                   std::optional<int64_t> tile_size, std::string_view calibration,
                   std::optional<double> averaging_constant, double min_scale) {
  new (self) Observer({&integer_format(dtype),
                       {axis, tile_size},
                       CalibrationMethod(calibration),
                       averaging_constant,
                       static_cast<float>(min_scale)});
}

nb::typed<nb::dict, nb::str, nb::object> describe(const Observer& observer) {
  const ObserverSettings& settings = observer.settings();
  nb::dict described;
  described["dtype"] = settings.type->name;
  described["axis"] = settings.granularity.axis;
  described["tile_size"] = settings.granularity.tile_size;
  described["calibration"] = settings.method.text();
  described["averaging_constant"] = settings.averaging_constant;
  described["batches"] = observer.state().batches;
  return described;
}

std::pair<Tensor, Tensor> search_values(const Context& context, const Tensor& x, int64_t numel,
                                        int64_t n_bins, double ratio, int64_t bit_width) {
  const RowRanges ranges = choose_qparams_optimized(context, x, numel, {n_bins, ratio, bit_width});
  return {ranges.max, ranges.min};
}

std::pair<Tensor, Tensor> search_rows(const Context& context, const Tensor& table, int64_t n_bins,
                                      double ratio, int64_t bit_width) {
  const RowRanges ranges = choose_qparams_rowwise(context, table, {n_bins, ratio, bit_width});
  return {ranges.max, ranges.min};
}

Tensor look_up_bags(const Context& context, const Tensor& packed, int64_t bits,
                    const Tensor& indices, const Tensor& offsets, std::string_view mode,
                    const std::optional<Tensor>& weights, bool include_last_offset) {
  return embedding_bag(context, packed, bits, indices, offsets,
                       {mode, weights.value_or(Tensor()), include_last_offset});
}

}  // namespace

void bind_calibration(nb::module_& module) {
  nb::class_<Observer>(module, "Observer")
      .def("__init__", make_observer)
      .def("update", with_context([](const Context& context, Observer& observer, const Tensor& x) {
             observer.update(context, x);
           }))
      .def("merge", &Observer::merge)
      .def("copy", [](const Observer& observer) { return observer; })
      .def("calibrate", with_context([](const Context& context, const Observer& observer) {
             const auto [low, high, scale, zero_point] = observer.calibrate(context);
             return std::tuple(low, high, scale, zero_point);
           }))
      .def("quantize", with_context([](const Context& context, const Observer& observer,
                                       const Tensor& x) { return observer.quantize(context, x); }))
      .def("describe", describe);

  module.def("choose_qparams_optimized", with_context(search_values));
  module.def("choose_qparams_rowwise", with_context(search_rows));
  module.def("pack_rowwise", with_context(pack_rowwise));
  module.def("unpack_rowwise", with_context(unpack_rowwise));
  module.def("embedding_bag", with_context(look_up_bags));

  module.def("save_items", save_items, Released());
  module.def("load_items", [](const std::filesystem::path& path) {
    StoredItems items = [&] {
      const nb::gil_scoped_release released;
      return load_items(path);
    }();
    nb::typed<nb::dict, nb::str, Stored> objects;
    for (auto& [name, item] : items) {
      objects[text(name)] = std::move(item);
    }
    return objects;
  });
  module.def("item_to_bytes", [](const Stored& item) {
    const std::string bytes = items_to_bytes({{"item", item}});
    return nb::bytes(bytes.data(), bytes.size());
  });
  module.def("item_from_bytes", [](const nb::bytes& bytes) {
    return nb::borrow<nb::any>(
        nb::cast(items_from_bytes({bytes.c_str(), bytes.size()}).at("item")));
  });
}

}  // namespace samebits
