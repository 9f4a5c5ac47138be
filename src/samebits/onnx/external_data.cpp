#include "samebits/onnx/external_data.h"

#include <algorithm>
#include <array>

#include "samebits/base/limits.h"
#include "samebits/files/file.h"
#include "samebits/files/wire.h"
#include "samebits/onnx/model.h"

namespace samebits::onnx {

namespace fs = std::filesystem;

namespace {

enum class Proto : uint8_t { kModel, kFunction, kGraph, kNode, kAttribute, kTensor };

struct NestedProto {
  Proto outer;
  uint64_t field;
  Proto inner;
};

// Every way from a model to a tensor that the parser reads.
constexpr std::array<NestedProto, 9> kNestedProtos{{
    {Proto::kModel, ModelField::kGraph, Proto::kGraph},
    {Proto::kModel, ModelField::kFunction, Proto::kFunction},
    {Proto::kFunction, FunctionField::kNode, Proto::kNode},
    {Proto::kFunction, FunctionField::kDefault, Proto::kAttribute},
    {Proto::kGraph, GraphField::kNode, Proto::kNode},
    {Proto::kGraph, GraphField::kInitializer, Proto::kTensor},
    {Proto::kNode, NodeField::kAttribute, Proto::kAttribute},
    {Proto::kAttribute, AttributeField::kTensor, Proto::kTensor},
    {Proto::kAttribute, AttributeField::kGraph, Proto::kGraph},
}};

void collect_locations(std::string_view message, Proto kind, int64_t graphs_around,
                       std::set<std::string>& locations) {
  if (kind == Proto::kTensor && integer_of(message, TensorField::kDataLocation) != 0) {
    for_fields(message, TensorField::kExternalData, [&](const WireField& pair) {
      if (text_of(pair.view(), PairField::kKey) == "location") {
        locations.insert(text_of(pair.view(), PairField::kValue));
      }
    });
  }
  if (kind == Proto::kGraph && graphs_around++ > kDeepestNesting) {
    return;
  }
  for (const NestedProto& nested : kNestedProtos) {
    if (nested.outer == kind) {
      for_fields(message, nested.field, [&](const WireField& field) {
        collect_locations(field.view(), nested.inner, graphs_around, locations);
      });
    }
  }
}

bool is_inside(const fs::path& file, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), file.begin(), file.end()).first ==
         folder.end();
}

// The folder of what a link names, which may be a link again; for any other file, its own folder.
fs::path linked_folder(const fs::path& file) {
  const fs::path target = fs::is_symlink(file) ? file.parent_path() / fs::read_symlink(file) : file;
  return fs::canonical(target.parent_path());
}

// In Hugging Face's cache, a model and its data are links into CACHE/REPOSITORY/blobs. A file there
// may in turn be a link to CACHE/blobs/XX/HASH, which all repositories share.
bool is_blob_beside(const fs::path& model, const fs::path& named, const fs::path& real) {
  const fs::path blobs = linked_folder(model);
  const fs::path shared = blobs.parent_path().parent_path() / "blobs";
  return real.parent_path() == fs::canonical(model).parent_path() || real.parent_path() == blobs ||
         (fs::is_symlink(model) && linked_folder(named) == blobs &&
          real.parent_path().parent_path() == shared);
}

}  // namespace

std::set<std::string> external_locations(const fs::path& model) {
  const MappedFile file(model);
  std::set<std::string> locations;
  try {
    collect_locations(file.bytes(), Proto::kModel, 0, locations);
  } catch (const ModelError&) {
    return locations;
  }
  return locations;
}

fs::path resolve_external(const fs::path& model, const std::string& location) {
  const fs::path folder = fs::canonical(fs::absolute(model).parent_path());
  const fs::path named = (folder / location).lexically_normal();
  const auto outside = [&] {
    return ValueError("its external data '", location,
                      "' is outside the model's folder, which is not allowed");
  };
  if (fs::path(location).is_absolute() || location.find('\0') != std::string::npos ||
      !is_inside(named, folder)) {
    throw outside();
  }
  std::error_code failure;
  fs::path real = fs::canonical(named, failure);
  if (failure) {
    throw ValueError("its external data file '", named.string(),
                     "' is missing; it must be kept beside the model");
  }
  if (!is_inside(real, folder) && !is_blob_beside(folder / model.filename(), named, real)) {
    throw outside();
  }
  return real;
}

}  // namespace samebits::onnx
