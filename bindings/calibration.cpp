// Observers, range searches, packed tables, and the files that hold tensors and observers.
#include "bindings.h"
#include "samebits/calib/greedy_search.h"
#include "samebits/calib/observer.h"
#include "samebits/calib/pack_table.h"
#include "samebits/files/tensor_file.h"

namespace samebits {

namespace {

using namespace nb::literals;

void make_observer(Observer* self, std::string_view dtype, std::optional<int64_t> axis,
                   std::optional<int64_t> tile_size, std::string_view calibration,
                   std::optional<double> averaging_constant, double min_scale) {
  new (self) Observer({&integer_format(dtype),
                       {axis, tile_size},
                       CalibrationMethod(calibration),
                       averaging_constant,
                       static_cast<float>(min_scale)});
}

nb::dict describe(const Observer& observer) {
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

void bind_observer(nb::module_& module) {
  nb::class_<Observer>(module, "Observer")
      .def("__init__", make_observer, "dtype"_a, "axis"_a.none(), "tile_size"_a.none(),
           "calibration"_a, "averaging_constant"_a.none(), "min_scale"_a)
      .def("update",
           [](Observer& observer, const Tensor& x) {
             compute([&](const Context& context) { observer.update(context, x); });
           })
      .def("merge", &Observer::merge)
      .def("copy", [](const Observer& observer) { return observer; })
      .def("calibrate",
           [](const Observer& observer) {
             const Calibration result =
                 compute([&](const Context& context) { return observer.calibrate(context); });
             return nb::make_tuple(result.low, result.high, result.scale, result.zero_point);
           })
      .def("quantize",
           [](const Observer& observer, const Tensor& x) {
             return compute([&](const Context& context) { return observer.quantize(context, x); });
           })
      .def("describe", describe);
}

std::pair<Tensor, Tensor> as_pair(const RowRanges& ranges) { return {ranges.max, ranges.min}; }

void bind_tables(nb::module_& module) {
  module.def("choose_qparams_optimized",
             [](const Tensor& x, int64_t numel, int64_t n_bins, double ratio, int64_t bit_width) {
               return as_pair(compute([&](const Context& context) {
                 return choose_qparams_optimized(context, x, numel, {n_bins, ratio, bit_width});
               }));
             });
  module.def("choose_qparams_rowwise",
             [](const Tensor& table, int64_t n_bins, double ratio, int64_t bit_width) {
               return as_pair(compute([&](const Context& context) {
                 return choose_qparams_rowwise(context, table, {n_bins, ratio, bit_width});
               }));
             });
  module.def("pack_rowwise",
             [](const Tensor& table, int64_t bits, std::string_view method, int64_t first_row) {
               return compute([&](const Context& context) {
                 return pack_rowwise(context, table, bits, method, first_row);
               });
             });
  module.def("unpack_rowwise", [](const Tensor& packed, int64_t bits) {
    return compute([&](const Context& context) { return unpack_rowwise(context, packed, bits); });
  });
  module.def(
      "embedding_bag",
      [](const Tensor& packed, int64_t bits, const Tensor& indices, const Tensor& offsets,
         std::string_view mode, const std::optional<Tensor>& weights, bool include_last_offset) {
        return compute([&](const Context& context) {
          return embedding_bag(context, packed, bits, indices, offsets,
                               {mode, weights.value_or(Tensor()), include_last_offset});
        });
      },
      "packed"_a, "bits"_a, "indices"_a, "offsets"_a, "mode"_a, "weights"_a.none(),
      "include_last_offset"_a);
}

Stored stored_from(nb::handle item) {
  if (nb::isinstance<QTensor>(item)) {
    return nb::cast<const QTensor&>(item);
  }
  return nb::isinstance<Observer>(item) ? Stored(nb::cast<const Observer&>(item))
                                        : Stored(nb::cast<Tensor>(item));
}

nb::object object_from(Stored& item) {
  return std::visit([](auto& held) { return nb::cast(std::move(held)); }, item);
}

void bind_files(nb::module_& module) {
  module.def("save_items", [](const std::map<std::string, nb::object>& objects,
                              const std::filesystem::path& path) {
    StoredItems items;
    for (const auto& [name, object] : objects) {
      items.emplace(name, stored_from(object));
    }
    save_items(items, path);
  });
  module.def("load_items", [](const std::filesystem::path& path) {
    nb::dict objects;
    for (auto& [name, item] : load_items(path)) {
      objects[text(name)] = object_from(item);
    }
    return objects;
  });
  module.def("item_to_bytes", [](nb::handle item) {
    const std::string bytes = items_to_bytes({{"item", stored_from(item)}});
    return nb::bytes(bytes.data(), bytes.size());
  });
  module.def("item_from_bytes", [](const nb::bytes& bytes) {
    return object_from(items_from_bytes({bytes.c_str(), bytes.size()}).at("item"));
  });
}

}  // namespace

void bind_calibration(nb::module_& module) {
  bind_observer(module);
  bind_tables(module);
  bind_files(module);
}

}  // namespace samebits
