// Rows of a packed matrix as floats, so that a tied embedding and output head are stored once.
#pragma once

#include "formats.h"

namespace stoker {
namespace {

template <class F> void decode_row(const Matrix& table, int row, float* output) {
    int lane = row % kLanes;
    Block block{table.data + row / kStripRows * strip_bytes<F>(table.columns), row % kStripRows - lane};
    for (int column = 0; column < table.columns; column += F::kValues, block.base += F::kBytes * kStripRows) {
        if constexpr (kIsFloat<F>) {
            output[column] = F::value(block)[lane];
        } else {
            for (int run = 0; run < F::kValues / F::kRun; ++run) {
                float scale = F::scale(block, run)[lane], minimum = F::kHasMinimum ? F::minimum(block, run)[lane] : 0;
                for (int word = run * F::kRun / 4; word < (run + 1) * F::kRun / 4; ++word) {
                    uint32_t codes = F::codes(block, word)[lane];
                    for (int i = 0; i < 4; ++i) {
                        output[column + 4 * word + i] = scale * float(int(codes >> 8 * i & 255) - F::kOffset) + minimum;
                    }
                }
            }
        }
    }
}

inline void embed(Workers& workers, const Matrix& table, const int32_t* tokens, const Rows& output) {
    workers.run(output.count, [&](int i) {
        float* row = output.data + size_t(i) * output.stride;
        with_format(table.format, [&]<class F>() { decode_row<F>(table, tokens[i], row); });
    });
}

}  // namespace
}  // namespace stoker
