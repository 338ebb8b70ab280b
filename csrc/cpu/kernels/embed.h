// The embedding lookup. It dequantizes rows of a packed matrix, so that tied embeddings and the LM head share one copy.
#pragma once

#include "formats.h"
#include "rows.h"

namespace stoker {
namespace {

template <class F> void decode_row(const Matrix& table, int row, float* output) {
    int lane = row % kLanes;  // A format reads kLanes rows at once, of which only this one is used.
    QuantBlock block{table.data + row / kStripRows * strip_bytes<F>(table.columns), row % kStripRows - lane};
    for (int column = 0; column < table.columns; column += F::kValues, block.base += F::kBytes * kStripRows) {
        if constexpr (kIsFloat<F>) {
            output[column] = F::value(block)[lane];
        } else {
            for (int sub = 0; sub < F::kValues / F::kSubValues; ++sub) {
                float scale = F::scale(block, sub)[lane];
                float minimum = F::kHasMinimum ? F::minimum(block, sub)[lane] : 0;
                for (int word = sub * F::kSubValues / 4; word < (sub + 1) * F::kSubValues / 4; ++word) {
                    uint32_t codes = F::codes(block, word)[lane];
                    for (int i = 0; i < 4; ++i) {
                        int code = codes >> 8 * i & 255;
                        output[column + 4 * word + i] = scale * float(code - F::kOffset) + minimum;
                    }
                }
            }
        }
    }
}

inline void run(const Step& step, const Embed& op) {
    step.threads.run(op.output.count, [&](int i) {
        with_format(op.table.format, [&]<class F>() { decode_row<F>(op.table, step.tokens[i], row_at(op.output, i)); });
    });
}

}  // namespace
}  // namespace stoker
