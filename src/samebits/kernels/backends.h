// Chooses a table of kernels at run time.
#pragma once
#include <string_view>
#include <vector>

#include "samebits/kernels/kernels.h"

namespace samebits {

// The backends that this CPU can run, best first.
std::vector<const Kernels*> usable_backends();

// Throws ValueError unless `name` is usable here.
const Kernels& find_backend(std::string_view name);

// The one that SAMEBITS_BACKEND names, or else the best.
const Kernels& default_backend();

// Offers one more backend, last. The tests add their emulation of a CPU this way, at start-up.
void add_backend(const Kernels& kernels);

}  // namespace samebits
