// Elementary functions in float64 from +, -, * and / alone, because the platform's functions differ
// between machines. Rounded to float32 they are within 1 ulp.
#pragma once

namespace samebits {

double portable_log(double x);
// log(1 + x), also where that sum would round x away.
double portable_log1p(double x);
double portable_pow(double base, double exponent);
double portable_sin(float x);
double portable_cos(float x);

}  // namespace samebits
