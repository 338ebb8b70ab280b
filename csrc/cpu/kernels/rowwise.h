// The kernels that process each token's row independently: norms, activation functions and pointwise arithmetic.
#pragma once

#include "rows.h"

namespace stoker {
namespace {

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

inline void run(const Step& step, const RmsNorm& op) {
    for_rows(step, op.x.count, [&](int row) {
        for (int first = 0; first < op.x.width; first += op.group_size) {
            const float* x = row_at(op.x, row) + first;
            float* y = row_at(op.output, row) + first;
            float factor = 1.f / __builtin_sqrtf(sum_of_squares(x, op.group_size) / float(op.group_size) + op.epsilon);
            for (int i = 0; i < op.group_size; i += kLanes) {
                write(y + i, zero_padding(load(x + i) * factor * load(op.weight + i), op.group_size - i));
            }
        }
    });
}

inline void run(const Step& step, const LayerNorm& op) {
    int width = op.x.width;
    for_rows(step, op.x.count, [&](int row) {
        const float* x = row_at(op.x, row);
        float* y = row_at(op.output, row);
        float mean = sum_terms(0, width, [&](Floats sums, int i) { return sums + load(x + i); }) / float(width);
        for (int i = 0; i < width; i += kLanes) write(y + i, zero_padding(load(x + i) - mean, width - i));
        float factor = 1.f / __builtin_sqrtf(sum_of_squares(y, width) / float(width) + op.epsilon);
        for (int i = 0; i < width; i += kLanes) {
            write(y + i, zero_padding(fma(load(y + i) * factor, load(op.weight + i), load(op.bias + i)), width - i));
        }
    });
}

inline void run(const Step& step, const Pointwise& op) {
    for_rows(step, op.output.count, [&](int row) {
        const float* x = row_at(op.x, row);
        for (int i = 0; i < op.output.width; i += kLanes) {
            Floats y = op.x.width == 1 ? splat(*x) : load(x + i);
            y = activate(y * op.pre_scale, op.activation) * op.post_scale;
            if (op.times.width) y *= load(row_at(op.times, row) + i);
            if (op.plus.width) y += load(row_at(op.plus, row) + i);
            write(row_at(op.output, row) + i, zero_padding(y, op.output.width - i));
        }
    });
}

}  // namespace
}  // namespace stoker
