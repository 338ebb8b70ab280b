// Rotary position embeddings (RoPE).
#pragma once

#include "rows.h"

namespace stoker {
namespace {

inline void run(const Step& step, const RopeTable& op) {
    constexpr int kFloatsPerAngle = 64;  // A cosine and a sine take as long as a norm does for this many.
    int half = op.axes.count;
    for_rows(step, op.output.count, kFloatsPerAngle * half, [&](int row) {
        const Span& span = span_of(step, row);
        float* table = row_at(op.output, row);
        for (int i = 0; i < half; ++i) {
            int position = step.positions ? step.positions[size_t(row) * step.position_axes + op.axes[i]]
                                          : span.position + row - span.first_row;
            auto [cosine, sine] = cos_sin(float(position) * op.frequencies[i]);
            float magnitude = op.magnitude * (op.growth ? rope_growth(op.growth, position / op.period)[0] : 1);
            table[i] = cosine * magnitude;
            table[half + i] = sine * magnitude;
        }
    });
}

INLINE void rotate_head(float* __restrict head, const float* __restrict table, int half) {
    for (int i = 0; i < half; ++i) {
        float first = head[i], second = head[half + i];
        float cosine = table[i], sine = table[half + i];
        head[i] = first * cosine - second * sine;
        head[half + i] = second * cosine + first * sine;
    }
}

inline void run(const Step& step, const Rope& op) {
    for_rows(step, op.x, [&](int row) {
        for (int first = 0; first < op.x.width; first += op.head_size) {
            rotate_head(row_at(op.x, row) + first, row_at(op.table, row), op.table.width / 2);
        }
    });
}

}  // namespace
}  // namespace stoker
