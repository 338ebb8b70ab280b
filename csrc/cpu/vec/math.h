// Sums and elementary functions with the same bits on every processor. docs/numerics.md defines them.
#pragma once

#include "vec.h"

namespace stoker {
namespace {

// A sum of floats is kept in this many parts, each of every 16th term. They are added by halves at the end.
constexpr int kSumParts = 16;
constexpr int kSumVectors = kSumParts / kLanes;

// Adds the halves of a sum's parts until one vector is left, which `reduce_add` can finish.
INLINE Floats add_halves(Floats (&parts)[kSumVectors]) {
    UNROLL for (int half = kSumVectors / 2; half > 0; half /= 2) {
        UNROLL for (int v = 0; v < half; ++v) parts[v] += parts[v + half];
    }
    return parts[0];
}

// Sums the terms from `begin` to `end`, both rounded outwards to a multiple of kSumParts. add(sums, i) returns `sums`
// plus the vector of terms that starts at i.
template <class Add> INLINE float sum_terms(int begin, int end, Add add) {
    Floats parts[kSumVectors] = {};
    for (int i = begin / kSumParts * kSumParts; i < end; i += kSumParts) {
        UNROLL for (int v = 0; v < kSumVectors; ++v) parts[v] = add(parts[v], i + v * kLanes);
    }
    return reduce_add(add_halves(parts))[0];
}

// The coefficients go from the highest power down to the constant.
template <int Count> INLINE Floats polynomial(Floats x, const float (&coefficients)[Count]) {
    Floats sum = splat(coefficients[0]);
    UNROLL for (int i = 1; i < Count; ++i) sum = fma(sum, x, splat(coefficients[i]));
    return sum;
}

// Returns x * 2^n, given n + kIntegerFloat, whose low bits hold n.
INLINE Floats times_power_of_two(Floats x, Floats shifted) { return Floats(Words(x) + (Words(shifted) << 23)); }

// Returns e^x to about 3 ulp. x is clamped to +-60, so that products of the result do not become slow denormals.
INLINE Floats exp(Floats x) {
    x = clamp(x, -60.f, 60.f);
    // e^x = 2^n * e^r, where n = round(x / ln 2) and r = x - n * ln 2.
    Floats shifted = fma(x, splat(1.44269504f), splat(kIntegerFloat));
    Floats n = shifted - kIntegerFloat;
    Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
    constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
    return times_power_of_two(polynomial(r, kTaylor), shifted);
}

// Polynomials for 2^x from -0.5 to 0.5, with relative errors of about 2e-7 and 1e-4.
constexpr float kExp2Precise[] = {1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f,
                                  0.240226507f,   0.693147181f,   1.f};
constexpr float kExp2Coarse[] = {5.50089e-2f, 0.242211f, 0.693283f, 1.f};

// Returns 2^x for an x that is not positive, as in a softmax. x is raised to at least -60.
template <int Count> INLINE Floats exp2(Floats x, const float (&coefficients)[Count]) {
    x = max(splat(-60.f), x);
    Floats shifted = x + kIntegerFloat;
    return times_power_of_two(polynomial(x - (shifted - kIntegerFloat), coefficients), shifted);
}

// Returns the natural logarithm, to about 3 ulp, of an x that is positive, finite and not a denormal.
INLINE Floats log(Floats x) {
    // x = 2^n * m, where m is within a factor of sqrt(2) of 1. Then log m = 2 * atanh((m - 1) / (m + 1)).
    Ints n = Ints(Words(x) - 0x3f3504f3) >> 23;
    Floats m = Floats(Words(x) - (Words(n) << 23));
    Floats z = (m - 1.f) / (m + 1.f);
    constexpr float kTaylor[] = {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f};
    return fma(to_floats(n), splat(0.693147181f), z * polynomial(z * z, kTaylor));
}

struct CosineAndSine {
    float cosine, sine;
};

// The arithmetic is in doubles, because RoPE's angles reach millions of radians.
INLINE CosineAndSine cos_sin(float angle) {
    constexpr double kIntegerDouble = 0x1.8p52;
    double shifted = double(angle) * 0.6366197723675814 + kIntegerDouble;
    double quarter_turns = shifted - kIntegerDouble;
    // pi / 2 is split, so that the first product is exact.
    double r = (double(angle) - quarter_turns * 0x1.921fb5p0) - quarter_turns * 1.5893254773528196e-8;
    double cosine = 1, sine = 1;
    UNROLL for (int k = 12; k > 0; k -= 2) {
        cosine = 1 - r * r * (1. / (k * (k - 1))) * cosine;
        sine = 1 - r * r * (1. / (k * (k + 1))) * sine;
    }
    float c = float(cosine), s = float(sine * r);
    uint32_t quadrant = uint32_t(read<uint64_t>(&shifted));
    float sign = quadrant & 2 ? -1.f : 1.f;
    return {sign * (quadrant & 1 ? -s : c), sign * (quadrant & 1 ? c : s)};
}

}  // namespace
}  // namespace stoker
