// The kernels that only move values.
#pragma once

#include "rows.h"

namespace stoker {
namespace {

inline void run(const Step& step, const Zeros& op) {
    for_rows(step, op.output, [&](int row) {
        __builtin_memset(row_at(op.output, row), 0, op.output.width * sizeof(float));
    });
}

inline void run(const Step& step, const InputEmbeds& op) {
    for (const GivenRows& given : step.input_embeds) {
        for_rows(step, given.count, given.width, [&](int row) {
            copy_floats(row_at(op.x, given.first_row + row), given.data + size_t(row) * given.width, given.width);
        });
    }
}

inline void run(const Step& step, const GatherRows& op) {
    for_rows(step, op.output, [&](int row) {
        copy_floats(row_at(op.output, row), row_at(op.x, step.selected[row]), op.x.width);
    });
}

inline void run(const Step& step, const Concat& op) {
    for_rows(step, op.output, [&](int row) {
        float* to = row_at(op.output, row);
        for (const ColumnRange& part : op.parts) {
            copy_floats(to, row_at(part.x, row) + part.first, part.count);
            to += part.count;
        }
    });
}

inline void run(const Step& step, const PreviousRows& op) {
    for_rows(step, op.output, [&](int row) {
        const Span& span = span_of(step, row);
        int index = row - span.first_row;
        bool in_step = index > 0 && op.x.width;
        const float* previous = in_step ? row_at(op.x, row - 1) : logged_row(span, op.log, span.position + index - 1);
        copy_floats(row_at(op.output, row), previous, op.log.width);
    });
}

inline void run(const Step& step, const LogRows& op) {
    for (const Span& span : step.spans) {
        for (int i = scalar_max(0, span.count - kLoggedTokens); i < span.count; ++i) {
            copy_floats(logged_row(span, op.log, span.position + i), row_at(op.x, span.first_row + i), op.log.width);
        }
    }
}

}  // namespace
}  // namespace stoker
