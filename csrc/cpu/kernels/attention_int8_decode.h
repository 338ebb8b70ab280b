// 8-bit attention for a few queries. A vector's lanes belong to different keys, or to different dimensions of a value.
#pragma once

#include "attention_int8.h"

namespace stoker {
namespace {

constexpr int kBlockVectors = kKvBlockTokens / kLanes;
// For the prefetcher, work is counted in bytes of keys and values. Each pass of one query's softmax over a block takes
// about as long as this many.
constexpr int kSoftmaxPasses = 3, kSoftmaxPassWork = 256;

// One query's softmax weights for a segment, times the values' scales. Each block has a scale of its own.
struct WeightsInt8 {
    alignas(64) int8_t codes[kSegmentKeys];
    float scales[kSegmentBlocks];
};

// Writes the dot products of the queries with one block's keys, times the keys' scales.
template <int RowCount>
__attribute__((noinline)) void multiply_keys(const QueryInt8* queries, const KvInt8& block, int size, float* scores,
                                             KvPrefetcher& ahead) {
    for_column_tiles<RowCount>(kKvBlockTokens, [&]<int Vectors>(int token) INLINE_LAMBDA {
        Ints sums[RowCount][Vectors];
        UNROLL for (int r = 0; r < RowCount; ++r) {
            UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = splat(queries[r].start);
        }
        for (int i = 0; i < size; i += 16) {
            ahead.advance(16 * Vectors * kLanes);
            const uint8_t* keys = block.keys + i * kKvBlockTokens + 4 * token;
            auto lanes = [&](int word, int v) INLINE_LAMBDA {
                return dot_operand(read<Ints>(keys + 4 * (word * kKvBlockTokens + v * kLanes)));
            };
            add_dots<8, 4, CodesIn::Lanes>(sums, 0, lanes, {queries->codes + i, sizeof *queries});
        }
        UNROLL for (int v = 0; v < Vectors; ++v) {
            Floats scales = load(block.key_scales + token + v * kLanes);
            UNROLL for (int r = 0; r < RowCount; ++r) {
                write(scores + r * kLocalStride + token + v * kLanes, to_floats(sums[r][v]) * scales);
            }
        }
    });
}

// Adds the weighted values of block `index` to the sums.
template <int RowCount>
__attribute__((noinline)) void multiply_values(const WeightsInt8* weights, int index, const uint8_t* values, int size,
                                               float* output, KvPrefetcher& ahead) {
    for_column_tiles<RowCount>(size, [&]<int Vectors>(int column) INLINE_LAMBDA {
        ahead.advance(kKvBlockTokens * Vectors * kLanes);
        auto lanes = [&](int word, int v) INLINE_LAMBDA {
            return read<Ints>(values + 4 * (word * size + column + v * kLanes));
        };
        Ints sums[RowCount][Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) {
            Ints excess = offset_sums(values, size, column + v * kLanes);
            UNROLL for (int r = 0; r < RowCount; ++r) sums[r][v] = -excess;
        }
        const int8_t* codes = weights->codes + index * kKvBlockTokens;
        add_dots<7, kBlockWords, CodesIn::Rows>(sums, 0, lanes, {codes, sizeof *weights});
        UNROLL for (int r = 0; r < RowCount; ++r) {
            Floats scale = splat(weights[r].scales[index]);
            UNROLL for (int v = 0; v < Vectors; ++v) {
                float* sum = output + r * kLocalStride + column + v * kLanes;
                write(sum, fma(to_floats(sums[r][v]), scale, load(sum)));
            }
        }
    });
}

// The parts of a segment's softmax for one query. If `Whole`, it attends to every key, and nothing is masked.
template <bool Whole> struct SoftmaxInt8 {
    const Tile& tile;
    const KvInt8* blocks;
    int row;
    KeyRange range;
    float* scores;
    KvPrefetcher& ahead;

    INLINE void prefetch() const { ahead.advance((tile.end_block - tile.first_block) * kSoftmaxPassWork); }
    INLINE Floats mask(int i, Floats x, float otherwise) const { return Whole ? x : range.mask(i, x, otherwise); }

    template <class Body> INLINE void for_blocks(Body body) const {
        UNROLL for (int block = 0; block < kSegmentBlocks; ++block) {
            if (Whole || (block >= tile.first_block && block < tile.end_block)) body(block, block * kKvBlockTokens);
        }
    }

    // Scales the scores, adds the part that comes from each block's first key, and returns the largest score.
    INLINE Floats finish_scores(const QueryInt8& query) const {
        const float* unrounded_query = tile.queries[row].input;
        Floats parts[kSegmentBlocks][kSumVectors] = {};
        for (int i = 0; i < tile.size; i += kSumParts) {
            UNROLL for (int v = 0; v < kSumVectors; ++v) {
                int at = i + v * kLanes;
                Floats query_part = load(unrounded_query + at);
                for_blocks([&](int block, int) INLINE_LAMBDA {
                    parts[block][v] = fma(query_part, load_f16(blocks[block].first_key + at), parts[block][v]);
                });
            }
        }
        Floats products[kSegmentBlocks];
        UNROLL for (int block = 0; block < kSegmentBlocks; ++block) products[block] = add_halves(parts[block]);
        Reduced<kSegmentBlocks> first_scores(products, [](Floats a, Floats b) INLINE_LAMBDA { return a + b; });
        for (Floats& vector : first_scores.vectors) vector *= score_scale(tile.head.a);

        Floats largest[kBlockVectors];
        for (Floats& vector : largest) vector = splat(kMaskedScore);
        prefetch();
        for_blocks([&](int block, int first) INLINE_LAMBDA {
            UNROLL for (int v = 0; v < kBlockVectors; ++v) {
                int i = first + v * kLanes;
                Floats offset = load(blocks[block].first_key_factors + v * kLanes) * first_scores[block];
                Floats score = fma(load(scores + i), splat(query.scale), offset);
                write(scores + i, score);
                largest[v] = max(largest[v], mask(i, score, kMaskedScore));
            }
        });
        UNROLL for (int v = 1; v < kBlockVectors; ++v) largest[0] = max(largest[0], largest[v]);
        return reduce_max(largest[0]);
    }

    INLINE Softmax operator()(const QueryInt8& query, WeightsInt8& out) const {
        Floats largest = finish_scores(query);
        if (adjusts_scores(tile.head.a)) largest = adjust_scores(tile, row, scores);
        prefetch();
        Floats totals[kSumVectors] = {};
        Floats largest_pair[kSegmentBlocks];
        for (Floats& vector : largest_pair) vector = splat(1e-32f);
        for_blocks([&](int block, int first) INLINE_LAMBDA {
            UNROLL for (int v = 0; v < kBlockVectors; ++v) {
                int i = first + v * kLanes;
                Floats weights = exp2(load(scores + i) - largest, kExp2Coarse);
                totals[v % kSumVectors] += mask(i, weights, 0);
                weights = mask(i, weights * load(blocks[block].value_scales + v * kLanes), 0);
                write(scores + i, weights);
                Floats pairs = weights + swap_lanes<1>(weights);
                largest_pair[block] = Whole && v == 0 ? pairs : max_magnitude(largest_pair[block], pairs);
            }
        });
        prefetch();
        auto larger = [](Floats a, Floats b) INLINE_LAMBDA { return max_magnitude(a, b); };
        Reduced<kSegmentBlocks> scales(largest_pair, larger);
        for (Floats& vector : scales.vectors) vector *= 1.f / kMaxPairSum;
        Reduced<kSegmentBlocks> inverses = scales;
        for (Floats& vector : inverses.vectors) vector = 1.f / vector;
        for_blocks([&](int block, int first) INLINE_LAMBDA {
            out.scales[block] = scales[block];
            UNROLL for (int i = first; i < first + kKvBlockTokens; i += kLanes) {
                store_i8(out.codes + i, round_to_ints(load(scores + i) * inverses[block]) + kWeightOffset);
            }
        });
        return {largest[0], reduce_add(add_halves(totals))[0]};
    }
};

struct AttentionInt8Decode : AttentionInt8 {
    static constexpr int kRows = scalar_min(kAttentionRows, 8), kTiles = 1;
    using Results = RowResults<kRows>;
    QueryInt8 queries[kRows];

    INLINE void prepare(const Attention& a, const Query* inputs, int rows) {
        for (int r = 0; r < rows; ++r) queries[r].quantize(a, inputs[r].input);
    }

    void attend(const Tile& tile, Results& results) const {
        KvInt8 blocks[kSegmentBlocks];
        alignas(64) float scores[kRows][kLocalStride];
        WeightsInt8 weights[kRows];
        KvPrefetcher ahead(tile, 2 * kKvBlockTokens * tile.size + kSoftmaxPasses * kSoftmaxPassWork * tile.rows);
        results.clear(tile.rows, tile.size);
        for (int block = tile.first_block; block < tile.end_block; ++block) {
            blocks[block] = tile.block<KvInt8>(block);
            with_count<kRows>(tile.rows, [&]<int Count>() INLINE_LAMBDA {
                multiply_keys<Count>(queries, blocks[block], tile.size, scores[0] + block * kKvBlockTokens, ahead);
            });
        }
        for (int r = 0; r < tile.rows; ++r) {
            KeyRange range = tile.range(r);
            results.softmax[r] =
                range.end - range.begin == kSegmentKeys
                    ? SoftmaxInt8<true>{tile, blocks, r, range, scores[r], ahead}(queries[r], weights[r])
                    : SoftmaxInt8<false>{tile, blocks, r, range, scores[r], ahead}(queries[r], weights[r]);
        }
        for (int block = tile.first_block; block < tile.end_block; ++block) {
            with_count<kRows>(tile.rows, [&]<int Count>() INLINE_LAMBDA {
                multiply_values<Count>(weights, block, blocks[block].values, tile.size, results.sums[0], ahead);
            });
        }
    }
};

}  // namespace
}  // namespace stoker
