// Elementary functions in float64 from +, -, *, / and sqrt alone, because the platform's functions
// differ between machines. Rounded to float32 they are within 1 ulp.
#pragma once
#include <cstdint>

namespace samebits {

double portable_log(double x);
// log(1 + x), also where that sum would round x away.
double portable_log1p(double x);
double portable_pow(double base, double exponent);
double portable_sin(float x);
double portable_cos(float x);
// sin(2 pi part / whole) for a part that is not negative; exact at each quarter turn.
double portable_sin_of_turn(int64_t part, int64_t whole);
double portable_tan(float x);
double portable_atan(double x);
double portable_asin(double x);
double portable_acos(double x);
double portable_sinh(double x);
double portable_cosh(double x);
double portable_asinh(double x);
double portable_acosh(double x);
double portable_atanh(double x);

}  // namespace samebits
