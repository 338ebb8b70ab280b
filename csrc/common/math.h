// The elementary functions and activations of docs/numerics.md.
//
// The headers in this folder serve every backend, which first defines the types Floats, Ints and Words and the
// functions on them: cpu/vec/vec.h as vectors, and cuda/scalars.h as single values.
#pragma once

#include "constants.h"

namespace stoker {
namespace {

// The coefficients go from the highest power down to the constant.
template <int Count> INLINE Floats polynomial(Floats x, const float (&coefficients)[Count]) {
    Floats sum = splat(coefficients[0]);
    UNROLL for (int i = 1; i < Count; ++i) sum = fma(sum, x, splat(coefficients[i]));
    return sum;
}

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
    Ints n = Ints(as_words(x) - 0x3f3504f3) >> 23;
    Floats m = as_floats(as_words(x) - (Words(n) << 23));
    Floats z = (m - 1.f) / (m + 1.f);
    constexpr float kTaylor[] = {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f};
    return fma(to_floats(n), splat(0.693147181f), z * polynomial(z * z, kTaylor));
}

// Returns the standard normal CDF to about 2e-7 (Abramowitz and Stegun, 26.2.17).
INLINE Floats normal_cdf(Floats x) {
    Floats t = 1.f / fma(abs(x), splat(0.2316419f), splat(1.f));
    constexpr float kSeries[] = {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    Floats tail = 0.3989422804f * t * polynomial(t, kSeries) * exp(-0.5f * x * x);
    return x < 0.f ? tail : 1.f - tail;
}

constexpr float kSwigluLimit = 7;

INLINE Floats activate(Floats x, Activation activation) {
    switch (activation) {
        case Activation::Silu: return x / (1.f + exp(-x));
        // 0.5 * (1 + tanh(y)) equals sigmoid(2 * y).
        case Activation::Gelu: return x / (1.f + exp(-1.5957691216f * (x + 0.044715f * x * x * x)));
        case Activation::Sigmoid: return 1.f / (1.f + exp(-x));
        case Activation::Tanh: return 2.f / (1.f + exp(-2.f * x)) - 1.f;
        case Activation::ErfGelu: return x * normal_cdf(x);
        case Activation::Relu: return max(x, Floats{});
        case Activation::ClampedSwiglu: x = min(splat(kSwigluLimit), x); return x / (1.f + exp(-1.702f * x));
        default: return x;
    }
}

constexpr float kLog2E = 1.44269504f;

// Limits x smoothly to +-cap.
INLINE Floats soft_cap(Floats x, float cap) { return activate(x * (1 / cap), Activation::Tanh) * cap; }

// Returns the factor that normalizes the weighted values of a softmax. A sink is one more score, with no value.
INLINE Floats inverse_total_with_sink(Floats largest, Floats total, float sink) {
    Floats score = splat(sink * kLog2E), top = max(largest, score);
    Floats kept = exp2(largest - top, kExp2Precise);
    return kept / (total * kept + exp2(score - top, kExp2Precise));
}

// Returns the factor by which a gated MLP multiplies its activated gate.
INLINE Floats gated_factor(Floats up, Activation activation) {
    return activation == Activation::ClampedSwiglu ? clamp(up, -kSwigluLimit, kSwigluLimit) + 1.f : up;
}

// Returns log(1 + e^x).
INLINE Floats softplus(Floats x) {
    Floats small = exp(-abs(x));
    Floats sum = 1.f + small;
    return max(x, Floats{}) + (log(sum) + (small - (sum - 1.f)) / sum);  // The last term makes up for rounding `sum`.
}

// Returns the factor by which a delta net's state decays. The lower bound avoids denormals, which are slow.
INLINE Floats delta_decay(Floats x, Floats rate) { return exp(max(splat(-40.f), rate * softplus(x))); }

// Returns the factor on a RoPE table after `periods` whole periods of positions.
INLINE Floats rope_growth(float growth, int periods) { return 1.f + growth * log(splat(1.f + float(periods))); }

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
