// The files in which a model keeps the data of its tensors.
#pragma once
#include <filesystem>
#include <set>
#include <string>

namespace samebits::onnx {

// The locations as the model writes them. None of them is opened or checked, so that a caller can
// fetch them first. A damaged model gives those before the damage, which reading it then reports.
std::set<std::string> external_locations(const std::filesystem::path& model);

// The real path of a location. Throws ValueError if it is missing or outside the model's folder.
std::filesystem::path resolve_external(const std::filesystem::path& model,
                                       const std::string& location);

}  // namespace samebits::onnx
