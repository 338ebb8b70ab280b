// Attention in floats, over a 16-bit KV cache.
#pragma once

#include "attention_scores.h"

namespace stoker {
namespace {

// Computes the sum over i of factors[row][i] * elements[i], for `Vectors` vectors of columns. Adds it to output[row] if
// `accumulate` is set, and otherwise stores it there.
template <int RowCount, int Vectors>
INLINE void weighted_sum(const float* factors, int count, const uint16_t* elements, int stride, bool accumulate,
                         float* output, const uint16_t* prefetch) {
    Floats sums[RowCount][Vectors];
    UNROLL for (int r = 0; r < RowCount; ++r) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
            sums[r][v] = accumulate ? load(output + r * kLocalStride + v * kLanes) : Floats{};
        }
    }
    for (int i = 0; i < count; ++i, elements += stride, prefetch += Vectors * kLanes) {
        UNROLL for (int at = 0; at < Vectors * kLanes; at += 32) prefetch_l2(prefetch + at);
        Floats lanes[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) lanes[v] = load_f16(elements + v * kLanes);
        UNROLL for (int r = 0; r < RowCount; ++r) {
            Floats factor = splat(factors[r * kLocalStride + i]);
            UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(factor, lanes[v], sums[r][v]);
        }
    }
    UNROLL for (int r = 0; r < RowCount; ++r) {
        UNROLL for (int v = 0; v < Vectors; ++v) write(output + r * kLocalStride + v * kLanes, sums[r][v]);
    }
}

// Multiplies [RowCount][count] factors by the [count][width] elements of one KV block: queries by keys, or softmax
// weights by values. It prefetches as many bytes from `prefetch` as it reads from `elements`.
template <int RowCount>
__attribute__((noinline)) void multiply_f16_block(const float* factors, int count, const uint16_t* elements, int width,
                                                  bool accumulate, float* output, const uint16_t* prefetch) {
    for_column_tiles<RowCount>(width, [&]<int Vectors>(int column) INLINE_LAMBDA {
        weighted_sum<RowCount, Vectors>(factors, count, elements + column, width, accumulate, output + column,
                                        prefetch + column * count);
    });
}

// Replaces one query's scores with 2^(score - largest), or with zero where it does not attend.
INLINE Softmax softmax_in_floats(const Tile& tile, KeyRange range, float* scores) {
    int first = tile.first_block * kKvBlockTokens;
    Floats largest = splat(kMaskedScore);
    for (int i = first; i < range.end; i += kLanes) {
        largest = max(largest, range.mask(i, load(scores + i), kMaskedScore));
    }
    largest = reduce_max(largest);
    float total = sum_terms(first, tile.keys, [&](Floats sums, int i) INLINE_LAMBDA {
        Floats weights = range.mask(i, exp2(load(scores + i) - largest, kExp2Precise), 0);
        write(scores + i, weights);
        return sums + weights;
    });
    return {largest[0], total};
}

INLINE void scale_queries(const Attention& a, const Query* queries, int rows, float (*scaled)[kLocalStride]) {
    float scale = score_scale(a);
    for (int r = 0; r < rows; ++r) {
        const float* input = queries[r].input;
        for (int i = 0; i < a.cache.head_size; i += kLanes) write(scaled[r] + i, load(input + i) * scale);
    }
}

struct AttentionF16 {
    static constexpr int kRows = kAttentionRows, kTiles = 4;
    using Results = RowResults<kRows>;
    alignas(64) float scaled[kRows][kLocalStride];

    INLINE void prepare(const Attention& a, const Query* queries, int rows) { scale_queries(a, queries, rows, scaled); }

    void attend(const Tile& tile, Results& results) const {
        auto block_at = [&](int block) INLINE_LAMBDA { return tile.block<KvF16>(block); };
        auto multiply = [&](auto... arguments) INLINE_LAMBDA {
            with_count<kAttentionRows>(tile.rows, [&]<int Count>() INLINE_LAMBDA {
                multiply_f16_block<Count>(arguments...);
            });
        };
        alignas(64) float scores[kRows][kLocalStride];
        for (int block = tile.first_block; block < tile.end_block; ++block) {
            auto* next = block + 1 < tile.end_block ? block_at(block + 1).keys : block_at(tile.first_block).values;
            multiply(scaled[0], tile.size, block_at(block).keys, kKvBlockTokens, /*accumulate=*/false,
                     scores[0] + block * kKvBlockTokens, next);
        }
        for (int r = 0; r < tile.rows; ++r) {
            if (adjusts_scores(tile.head.a)) adjust_scores(tile, r, scores[r]);
            results.softmax[r] = softmax_in_floats(tile, tile.range(r), scores[r]);
        }
        for (int block = tile.first_block; block < tile.end_block; ++block) {
            auto* values = block_at(block).values;
            auto* next = block + 1 < tile.end_block   ? block_at(block + 1).values
                         : tile.remaining > tile.keys ? block_at(block + 1).keys  // those of the next segment
                                                      : values;
            int first = block * kKvBlockTokens;
            multiply(scores[0] + first, scalar_min(kKvBlockTokens, tile.keys - first), values, tile.size,
                     /*accumulate=*/block > tile.first_block, results.sums[0], next);
        }
    }

    static INLINE void finish(float*, int) {}
};

}  // namespace
}  // namespace stoker
