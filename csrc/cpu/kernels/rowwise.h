// The kernels that process each token's row independently: norms, activation functions and pointwise arithmetic.
#pragma once

#include "rows.h"

namespace stoker {
namespace {

INLINE float sum_of_squares(const float* x, int count) {
    return sum_terms(0, count, [&](Floats sums, int i) INLINE_LAMBDA { return fma(load(x + i), load(x + i), sums); });
}

inline void run(const Step& step, const RmsNorm& op) {
    // The matrices have pushed these weights out of the caches, and in decoding every thread waits for this kernel.
    for (int i = 0; i < op.group_size; i += 16) __builtin_prefetch(op.weight + i);
    for_rows(step, op.x, [&](int row) {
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
    for_rows(step, op.x, [&](int row) {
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
    for_rows(step, op.output, [&](int row) {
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

inline void run(const Step& step, const Clamp& op) {
    for_rows(step, op.output, [&](int row) {
        for (int i = 0; i < op.output.width; i += kLanes) {
            Floats y = clamp(load(row_at(op.x, row) + i), op.low, op.high);
            write(row_at(op.output, row) + i, zero_padding(y, op.output.width - i));
        }
    });
}

}  // namespace
}  // namespace stoker
