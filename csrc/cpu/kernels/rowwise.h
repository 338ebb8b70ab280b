// What treats each token's row on its own: norms and activation functions.
#pragma once

#include "../kernels.h"
#include "../vec/vec.h"

namespace stoker {
namespace {

INLINE float* row_of(const Rows& rows, int row) { return rows.data + size_t(row) * rows.stride; }

template <class Body> INLINE void for_rows(Workers& workers, int count, Body body) {
    constexpr int kRowsPerTask = 8;
    workers.run(divide_up(count, kRowsPerTask), [&](int task) {
        for (int row = task * kRowsPerTask; row < lesser((task + 1) * kRowsPerTask, count); ++row) body(row);
    });
}

// The normal distribution's share below x, to about 2e-7 (Abramowitz and Stegun, 26.2.17).
INLINE Floats normal_share(Floats x) {
    Floats t = 1.f / fma(magnitude(x), splat(0.2316419f), splat(1.f)), series = splat(1.330274429f);
    constexpr float coefficients[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    UNROLL for (float coefficient : coefficients) series = fma(series, t, splat(coefficient));
    Floats tail = 0.3989422804f * t * series * exponential(-0.5f * x * x);
    return x < 0.f ? tail : 1.f - tail;
}

INLINE Floats activate(Floats x, Activation activation) {
    switch (activation) {
        case Activation::Silu: return x / (1.f + exponential(-x));
        case Activation::Gelu: return x / (1.f + exponential(-1.5957691216f * (x + 0.044715f * x * x * x)));  // tanh form
        case Activation::Sigmoid: return 1.f / (1.f + exponential(-x));
        case Activation::Tanh: return 2.f / (1.f + exponential(-2.f * x)) - 1.f;
        case Activation::ErfGelu: return x * normal_share(x);
        case Activation::Relu: return max(x, Floats{});
        default: return x;
    }
}

INLINE float sum_of_squares(const float* x, int count) {
    Floats squares{};
    for (int i = 0; i < count; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
    return reduce_add(squares);
}

inline void rms_norm(Workers& workers, const Rows& input, const float* weight, int group, float epsilon,
                     const Rows& output) {
    for_rows(workers, input.count, [&](int row) {
        for (int first = 0; first < input.width; first += group) {
            const float* x = row_of(input, row) + first;
            float* y = row_of(output, row) + first;
            float factor = 1.f / __builtin_sqrtf(sum_of_squares(x, group) / float(group) + epsilon);
            for (int i = 0; i < group; i += kLanes) write(y + i, load(x + i) * factor * load(weight + i));
        }
    });
}

inline void layer_norm(Workers& workers, const Rows& input, const float* weight, const float* bias, float epsilon,
                       const Rows& output) {
    int width = input.width;
    for_rows(workers, input.count, [&](int row) {
        const float* x = row_of(input, row);
        float* y = row_of(output, row);
        Floats sums{};
        for (int i = 0; i < width; i += kLanes) sums += load(x + i);
        float mean = reduce_add(sums) / float(width);
        for (int i = 0; i < width; i += kLanes) write(y + i, lane_numbers() < width - i ? load(x + i) - mean : Floats{});
        float factor = 1.f / __builtin_sqrtf(sum_of_squares(y, width) / float(width) + epsilon);
        for (int i = 0; i < width; i += kLanes) write(y + i, fma(load(y + i) * factor, load(weight + i), load(bias + i)));
    });
}

inline void pointwise(Workers& workers, const Rows& input, float before, Activation activation, float after,
                      const Rows* factors, const Rows* terms, const Rows& output) {
    for_rows(workers, output.count, [&](int row) {
        const float* x = row_of(input, row);
        for (int i = 0; i < output.width; i += kLanes) {
            Floats y = activate((input.width == 1 ? splat(*x) : load(x + i)) * before, activation) * after;
            if (factors) y *= load(row_of(*factors, row) + i);
            if (terms) y += load(row_of(*terms, row) + i);
            write(row_of(output, row) + i, lane_numbers() < output.width - i ? y : Floats{});
        }
    });
}

}  // namespace
}  // namespace stoker
