// Addresses rows, in a buffer or in a log, and divides them among threads.
#pragma once

#include "../operations.h"
#include "../vec/math.h"

namespace stoker {
namespace {

INLINE float* row_at(const Rows& rows, int row) { return rows.data + size_t(row) * rows.stride; }

// `position` may be a little below 0. Those rows hold the zeros with which a slot starts.
INLINE float* logged_row(const Span& span, RowLog log, int position) {
    size_t index = (position % kLoggedTokens + kLoggedTokens) % kLoggedTokens;
    return reinterpret_cast<float*>(span.slot + log.offset) + index * log.width;
}

INLINE void copy_floats(float* to, const float* from, int count) { __builtin_memcpy(to, from, count * sizeof(float)); }

// Sets the lanes that lie in a row's padding to zero, given how many of the row's columns are left.
INLINE Floats zero_padding(Floats x, int columns) { return lane_numbers() < columns ? x : Floats{}; }

INLINE const Span& span_of(const Step& step, int row) {
    const Span* span = step.spans.data;
    while (row >= span->first_row + span->count) ++span;
    return *span;
}

template <class Body> INLINE void for_rows(const Step& step, int count, Body body) {
    constexpr int kRowsPerTask = 8;
    step.threads.run(divide_up(count, kRowsPerTask), [&](int task) {
        for (int row = task * kRowsPerTask; row < scalar_min((task + 1) * kRowsPerTask, count); ++row) body(row);
    });
}

}  // namespace
}  // namespace stoker
