// Logarithm and power in float64 from +, -, * and / alone, because the platform's functions differ
// between machines. Rounded to float32 they are within 1 ulp.
#pragma once

namespace samebits {

double portable_log(double x);
double portable_pow(double base, double exponent);

}  // namespace samebits
