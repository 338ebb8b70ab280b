// The kernels that process each token's row independently: norms, activation functions and pointwise arithmetic.
#pragma once

#include "../kernels.h"
#include "../vec/math.h"

namespace stoker {
namespace {

INLINE float* row_at(const Rows& rows, int row) { return rows.data + size_t(row) * rows.stride; }

template <class Body> INLINE void for_rows(ThreadPool& threads, int count, Body body) {
    constexpr int kRowsPerTask = 8;
    threads.run(divide_up(count, kRowsPerTask), [&](int task) {
        for (int row = task * kRowsPerTask; row < scalar_min((task + 1) * kRowsPerTask, count); ++row) body(row);
    });
}

// Returns the standard normal CDF to about 2e-7 (Abramowitz and Stegun, 26.2.17).
INLINE Floats normal_cdf(Floats x) {
    Floats t = 1.f / fma(abs(x), splat(0.2316419f), splat(1.f));
    constexpr float kSeries[] = {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    Floats tail = 0.3989422804f * t * polynomial(t, kSeries) * exp(-0.5f * x * x);
    return x < 0.f ? tail : 1.f - tail;
}

INLINE Floats activate(Floats x, Activation activation) {
    switch (activation) {
        case Activation::Silu: return x / (1.f + exp(-x));
        // 0.5 * (1 + tanh(y)) equals sigmoid(2 * y).
        case Activation::Gelu: return x / (1.f + exp(-1.5957691216f * (x + 0.044715f * x * x * x)));
        case Activation::Sigmoid: return 1.f / (1.f + exp(-x));
        case Activation::Tanh: return 2.f / (1.f + exp(-2.f * x)) - 1.f;
        case Activation::ErfGelu: return x * normal_cdf(x);
        case Activation::Relu: return max(x, Floats{});
        default: return x;
    }
}

INLINE float sum_of_squares(const float* x, int count) {
    return sum_terms(0, count, [&](Floats sums, int i) INLINE_LAMBDA { return fma(load(x + i), load(x + i), sums); });
}

inline void rms_norm(ThreadPool& threads, const Rows& input, const float* weight, int group_size, float epsilon,
                     const Rows& output) {
    for_rows(threads, input.count, [&](int row) {
        for (int first = 0; first < input.width; first += group_size) {
            const float* x = row_at(input, row) + first;
            float* y = row_at(output, row) + first;
            float factor = 1.f / __builtin_sqrtf(sum_of_squares(x, group_size) / float(group_size) + epsilon);
            for (int i = 0; i < group_size; i += kLanes) write(y + i, load(x + i) * factor * load(weight + i));
        }
    });
}

inline void layer_norm(ThreadPool& threads, const Rows& input, const float* weight, const float* bias, float epsilon,
                       const Rows& output) {
    int width = input.width;
    for_rows(threads, input.count, [&](int row) {
        const float* x = row_at(input, row);
        float* y = row_at(output, row);
        float mean = sum_terms(0, width, [&](Floats sums, int i) { return sums + load(x + i); }) / float(width);
        for (int i = 0; i < width; i += kLanes) {
            write(y + i, lane_numbers() < width - i ? load(x + i) - mean : Floats{});  // The padding stays zero.
        }
        float factor = 1.f / __builtin_sqrtf(sum_of_squares(y, width) / float(width) + epsilon);
        for (int i = 0; i < width; i += kLanes) {
            write(y + i, fma(load(y + i) * factor, load(weight + i), load(bias + i)));
        }
    });
}

inline void pointwise(ThreadPool& threads, const Rows& input, float pre_scale, Activation activation, float post_scale,
                      const Rows* times, const Rows* plus, const Rows& output) {
    for_rows(threads, output.count, [&](int row) {
        const float* x = row_at(input, row);
        for (int i = 0; i < output.width; i += kLanes) {
            Floats y = activate((input.width == 1 ? splat(*x) : load(x + i)) * pre_scale, activation) * post_scale;
            if (times) y *= load(row_at(*times, row) + i);
            if (plus) y += load(row_at(*plus, row) + i);
            write(row_at(output, row) + i, lane_numbers() < output.width - i ? y : Floats{});
        }
    });
}

}  // namespace
}  // namespace stoker
