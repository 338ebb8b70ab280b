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

// Calls body(row) for `count` rows, each of which is about as much work as a norm of `width` floats. A task has enough
// floats to outweigh the cost of a job. Subject to that, each thread gets a task, and tasks have about 8 rows.
template <class Body> INLINE void for_rows(const Step& step, int count, int width, Body body) {
    constexpr int kMinTaskFloats = 4096, kMaxTaskRows = 8;
    int worthwhile = count / divide_up(kMinTaskFloats, width);
    int tasks = scalar_max(1, scalar_min(worthwhile, scalar_max(step.threads.size(), count / kMaxTaskRows)));
    step.threads.run(tasks, [&](int task) {
        int end = int(int64_t(count) * (task + 1) / tasks);
        for (int row = int(int64_t(count) * task / tasks); row < end; ++row) body(row);
    });
}

template <class Body> INLINE void for_rows(const Step& step, const Rows& rows, Body body) {
    for_rows(step, rows.count, rows.stride, body);
}

}  // namespace
}  // namespace stoker
