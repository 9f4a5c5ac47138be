#include "samebits/files/tensor_file.h"

#include <charconv>

#include "samebits/files/file.h"
#include "samebits/files/safetensors.h"

namespace samebits {

namespace {

constexpr const char* kVersionKey = "samebits.format_version";
constexpr std::string_view kKindSuffix = ".kind";
constexpr int64_t kBinWords = sizeof(Histogram::Bin) / sizeof(int64_t);

// The tensors and the metadata whose names start with an item's name and a dot.
class Parts {
 public:
  Parts(Safetensors& file, const std::string& name) : file_(file), prefix_(name + '.') {}

  void put_tensor(const char* part, Tensor tensor) {
    if (!file_.tensors.emplace(prefix_ + part, std::move(tensor)).second) {
      throw ValueError("the name '", prefix_, part,
                       "' is needed for a part of another item; rename it");
    }
  }
  void put_text(const char* key, std::string_view text) { file_.metadata[prefix_ + key] = text; }
  void put_number(const char* key, std::optional<int64_t> number) {
    if (number) {
      put_text(key, std::to_string(*number));
    }
  }

  // Takes the part out of the file, so that what is left at the end is plain tensors.
  Tensor take(const char* part, std::optional<DType> dtype = {}) {
    auto entry = file_.tensors.extract(prefix_ + part);
    if (entry.empty() || entry.mapped().dtype() != dtype.value_or(entry.mapped().dtype())) {
      throw ValueError("its part '", prefix_, part, "' is missing or has the wrong dtype");
    }
    return std::move(entry.mapped());
  }
  float take_scalar(const char* part) {
    return *take(part, DType::kFloat32).reshaped({}).data<float>();
  }
  const std::string& text(const char* key) const {
    const auto found = file_.metadata.find(prefix_ + key);
    if (found == file_.metadata.end()) {
      throw ValueError("its metadata lacks '", prefix_, key, "'");
    }
    return found->second;
  }
  std::optional<int64_t> number(const char* key) const {
    if (!file_.metadata.contains(prefix_ + key)) {
      return std::nullopt;
    }
    const std::string& digits = text(key);
    int64_t value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc() || end != digits.data() + digits.size()) {
      throw ValueError("its '", prefix_, key, "' is '", digits, "', which is not a whole number");
    }
    return value;
  }

  void put_layout(const char* kind, const Format& type, const Granularity& granularity) {
    put_text("kind", kind);
    put_text("dtype", type.name);
    put_number("axis", granularity.axis);
    put_number("tile_size", granularity.tile_size);
  }
  Granularity granularity() const { return {number("axis"), number("tile_size")}; }

 private:
  Safetensors& file_;
  std::string prefix_;
};

template <typename T>
std::vector<T> list_of(const Tensor& tensor) {
  return {tensor.data<T>(), tensor.data<T>() + tensor.count()};
}

void put(Parts parts, const QTensor& q) {
  parts.put_layout("qtensor", q.format(), q.grouping().granularity());
  parts.put_tensor("shape", Tensor::of(std::vector(q.shape().begin(), q.shape().end())));
  parts.put_tensor("codes", q.storage());
  parts.put_tensor("scale", q.scale());
  if (q.format().is_integer()) {
    parts.put_tensor("zero_point", q.zero_point());
  }
  if (q.format().has_tensor_scale) {
    parts.put_tensor("tensor_scale", Tensor::of(q.tensor_scale()));
  }
}

QTensor take_qtensor(Parts parts) {
  const Grouping grouping(Shape(list_of<int64_t>(parts.take("shape", DType::kInt64))),
                          parts.granularity());
  const Format& format = quantized_format(parts.text("dtype"));
  const Quantization quantization(
      format, grouping, parts.take("scale"),
      format.is_integer() ? parts.take("zero_point") : Tensor::zeros(DType::kInt32, {}), "",
      format.has_tensor_scale ? parts.take_scalar("tensor_scale") : 1);
  QTensor q(quantization, parts.take("codes"));
  check_reserved_codes(q);
  return q;
}

// The groups' summaries follow one another in one list of words, and `ends` says where each stops.
void put_summaries(Parts& parts, const std::vector<Summary>& summaries) {
  std::vector<int64_t> words;
  std::vector<int64_t> ends;
  for (const Summary& summary : summaries) {
    words.insert(words.end(), summary.squares.words.begin(), summary.squares.words.end());
    for (const Histogram::Bin& bin : summary.histogram.bins) {
      words.insert(words.end(), {bin.key, bin.count, bin.low_bits_sum});
    }
    ends.push_back(std::ssize(words));
  }
  parts.put_tensor("summaries", Tensor::of(words));
  parts.put_tensor("summary_ends", Tensor::of(ends));
}

std::vector<Summary> take_summaries(Parts& parts, Needs needs) {
  const auto words = list_of<int64_t>(parts.take("summaries", DType::kInt64));
  std::vector<Summary> summaries;
  int64_t at = 0;
  for (const int64_t end : list_of<int64_t>(parts.take("summary_ends", DType::kInt64))) {
    if (end < at || end > std::ssize(words) ||
        (needs == Needs::kHistogram && (end - at) % kBinWords != 0)) {
      throw ValueError("the observer's state is damaged");
    }
    Summary& summary = summaries.emplace_back();
    if (needs != Needs::kHistogram) {
      summary.squares.words.assign(words.begin() + std::exchange(at, end), words.begin() + end);
    }
    for (; at < end; at += kBinWords) {
      summary.histogram.bins.push_back({words[at], words[at + 1], words[at + 2]});
    }
  }
  return summaries;
}

void put(Parts parts, const Observer& observer) {
  const ObserverSettings& settings = observer.settings();
  const ObserverState& state = observer.state();
  parts.put_layout("observer", *settings.type, settings.granularity);
  parts.put_text("calibration", settings.method.text());
  parts.put_number("batches", state.batches);
  parts.put_tensor("averaging_constant", Tensor::of(settings.averaging_constant.value_or(0)));
  parts.put_tensor("min_scale", Tensor::of(settings.min_scale));
  const Shape shape = state.batches > 0 ? state.parameter_shape : Shape{0};
  parts.put_tensor("min", Tensor::of(state.ranges.low).reshaped(shape));
  parts.put_tensor("max", Tensor::of(state.ranges.high).reshaped(shape));
  put_summaries(parts, state.summaries);
}

Observer take_observer(Parts parts) {
  const float constant = parts.take_scalar("averaging_constant");
  ObserverSettings settings{&integer_format(parts.text("dtype")), parts.granularity(),
                            CalibrationMethod(parts.text("calibration")),
                            constant == 0 ? std::nullopt : std::optional(constant),
                            parts.take_scalar("min_scale")};
  const Tensor low = parts.take("min", DType::kFloat32);
  ObserverState state{parts.number("batches").value_or(-1), low.shape()};
  state.ranges.low = list_of<float>(low);
  state.ranges.high = list_of<float>(parts.take("max", DType::kFloat32));
  state.summaries = take_summaries(parts, settings.method.needs());
  return Observer(std::move(settings), std::move(state));
}

Safetensors to_safetensors(const StoredItems& items) {
  Safetensors file;
  file.metadata[kVersionKey] = std::to_string(kTensorFormatVersion);
  // Plain tensors go first, so that a part which would take one's name is noticed.
  for (const auto& [name, item] : items) {
    if (const auto* tensor = std::get_if<Tensor>(&item)) {
      file.tensors[name] = *tensor;
    }
  }
  for (const auto& [name, item] : items) {
    if (const auto* q = std::get_if<QTensor>(&item)) {
      put({file, name}, *q);
    } else if (const auto* observer = std::get_if<Observer>(&item)) {
      put({file, name}, *observer);
    }
  }
  return file;
}

StoredItems take_quantized_items(Safetensors& file) {
  const std::string& version = file.metadata.at(kVersionKey);
  if (version != std::to_string(kTensorFormatVersion)) {
    throw ValueError("it has format version ", version, ", and this samebits reads version ",
                     kTensorFormatVersion, "; upgrade samebits");
  }
  StoredItems items;
  for (const auto& [key, kind] : file.metadata) {
    if (!key.ends_with(kKindSuffix)) {
      continue;
    }
    const std::string name = key.substr(0, key.size() - kKindSuffix.size());
    if (kind != "qtensor" && kind != "observer") {
      throw ValueError("the item '", name, "' is of the unknown kind '", kind, "'");
    }
    items.emplace(name, kind == "qtensor" ? Stored(take_qtensor({file, name}))
                                          : Stored(take_observer({file, name})));
  }
  return items;
}

}  // namespace

StoredItems items_from_bytes(std::string_view bytes) {
  Safetensors file = parse_safetensors(bytes);
  StoredItems items =
      file.metadata.contains(kVersionKey) ? take_quantized_items(file) : StoredItems();
  for (const auto& [name, tensor] : file.tensors) {
    if (!items.emplace(name, tensor).second) {
      throw ValueError("it holds '", name, "' twice");
    }
  }
  return items;
}

std::string items_to_bytes(const StoredItems& items) {
  std::string bytes;
  write_safetensors(to_safetensors(items), [&](std::string_view piece) { bytes += piece; });
  return bytes;
}

void save_items(const StoredItems& items, const std::filesystem::path& path) {
  AtomicFile file(path);
  write_safetensors(to_safetensors(items), [&](std::string_view piece) { file.write(piece); });
  file.commit();
}

StoredItems load_items(const std::filesystem::path& path) {
  const MappedFile file(path);
  try {
    return items_from_bytes(file.bytes());
  } catch (const Error& error) {
    throw ValueError(error.in_file(path));
  }
}

}  // namespace samebits
