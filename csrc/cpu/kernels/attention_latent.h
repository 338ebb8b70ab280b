// Latent attention: the arithmetic of attention_f16.h, over a cache whose keys are also its values.
#pragma once

#include "attention_f16.h"

namespace stoker {
namespace {

// A block must be transposed to serve as keys. A tile has many queries, so that they share that work.
struct AttentionLatent {
    static constexpr int kRows = 24, kTiles = 1;
    using Results = RowResults<kRows>;
    alignas(64) float scaled[kRows][kLocalStride];

    INLINE void prepare(const Attention& a, const Query* queries, int rows) { scale_queries(a, queries, rows, scaled); }

    void attend(const Tile& tile, Results& results) const {
        auto multiply = [&](const float* factors, int count, const uint16_t* elements, int width, bool accumulate,
                            float* output, const uint16_t* prefetch) {
            for (int row = 0; row < tile.rows; row += kAttentionRows) {
                with_count<kAttentionRows>(tile.rows - row, [&]<int Count>() INLINE_LAMBDA {
                    multiply_f16_block<Count>(factors + row * kLocalStride, count, elements, width, accumulate,
                                              output + row * kLocalStride, prefetch);
                });
            }
        };
        auto values_at = [&](int block) { return tile.block<KvLatent>(scalar_min(block, tile.end_block - 1)).values; };
        alignas(64) float scores[kRows][kLocalStride];
        for (int block = tile.first_block; block < tile.end_block; ++block) {
            alignas(64) uint16_t keys[kMaxHeadSize * kKvBlockTokens];
            tile.block<KvLatent>(block).transpose_to(keys, tile.size);
            multiply(scaled[0], tile.size, keys, kKvBlockTokens, /*accumulate=*/false,
                     scores[0] + block * kKvBlockTokens, values_at(block + 1));
        }
        for (int r = 0; r < tile.rows; ++r) {
            if (adjusts_scores(tile.head.a)) adjust_scores(tile, r, scores[r]);
            results.softmax[r] = softmax_in_floats(tile, tile.range(r), scores[r]);
        }
        for (int block = tile.first_block; block < tile.end_block; ++block) {
            int first = block * kKvBlockTokens;
            multiply(scores[0] + first, scalar_min(kKvBlockTokens, tile.keys - first), values_at(block), tile.size,
                     /*accumulate=*/block > tile.first_block, results.sums[0], values_at(block + 1));
        }
    }

    static INLINE void finish(float*, int) {}
};

}  // namespace
}  // namespace stoker
