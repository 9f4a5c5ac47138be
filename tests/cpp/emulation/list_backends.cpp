// Prints the backends that the library finds on this CPU, best first, with no emulated one added.
#include <iostream>

#include "samebits/kernels/backends.h"

int main() {
  for (const samebits::Kernels* kernels : samebits::usable_backends()) {
    std::cout << kernels->name << '\n';
  }
}
