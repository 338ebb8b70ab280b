// Attention over an 8-bit KV cache, in which both products are int8 dot products.
#pragma once

#include "../vec/dot.h"
#include "attention_tile.h"

namespace stoker {
namespace {

// Softmax weights are unsigned bytes. A block's weights are scaled so that the largest sum of two neighbours is this,
// which cannot saturate AVX2's dot product. A weight that dominates its block, where rounding matters most, thus gets
// nearly all 8 bits.
constexpr int kMaxPairSum = 255;
constexpr int kWeightOffset = kMixedSignDot ? 0 : -128;  // makes the weights signed, if the dot product needs that
constexpr int kBlockVectors = kKvBlockTokens / kLanes;

struct QueryInt8 {
    alignas(64) int8_t codes[kMaxHeadSize];
    int32_t start;  // the start of each sum, which makes up for the 128 that is added to the keys
    float scale;
};

// One query's softmax weights for a segment, times the values' scales. Each block has a scale of its own.
struct WeightsInt8 {
    alignas(64) int8_t codes[kSegmentKeys];
    float scales[kSegmentBlocks];
};

INLINE void prefetch_bytes(const uint8_t* from, int count) {
    UNROLL for (int at = 0; at < count; at += 64) __builtin_prefetch(from + at, 0, 2);
}

// Writes the dot products of the queries with one block's keys, times the keys' scales. Prefetches the block's values.
template <int RowCount>
__attribute__((noinline)) void multiply_keys(const QueryInt8* queries, const KvInt8& block, int size, float* scores) {
    const uint8_t* ahead = block.values;
    for_column_tiles<RowCount>(kKvBlockTokens, [&]<int Vectors>(int token) INLINE_LAMBDA {
        Ints sums[RowCount][Vectors];
        UNROLL for (int r = 0; r < RowCount; ++r) {
            UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = splat(queries[r].start);
        }
        for (int i = 0; i < size; i += 16, ahead += 16 * Vectors * kLanes) {
            prefetch_bytes(ahead, 16 * Vectors * kLanes);
            const uint8_t* keys = block.keys + i * kKvBlockTokens + 4 * token;
            auto lanes = [&](int word, int v) INLINE_LAMBDA {
                return dot_operand(read<Ints>(keys + 4 * (word * kKvBlockTokens + v * kLanes)));
            };
            add_dots<8, 4, CodesIn::Lanes>(sums, 0, lanes, queries->codes + i, sizeof *queries);
        }
        UNROLL for (int v = 0; v < Vectors; ++v) {
            Floats scales = load(block.key_scales + token + v * kLanes);
            UNROLL for (int r = 0; r < RowCount; ++r) {
                write(scores + r * kLocalStride + token + v * kLanes, to_floats(sums[r][v]) * scales);
            }
        }
    });
}

// Adds the weighted values of block `index` to the sums. Prefetches as many bytes from `ahead` as it reads.
template <int RowCount>
__attribute__((noinline)) void multiply_values(const WeightsInt8* weights, int index, const uint8_t* values, int size,
                                               float* output, const uint8_t* ahead) {
    constexpr int kWords = kKvBlockTokens / 4;
    for_column_tiles<RowCount>(size, [&]<int Vectors>(int column) INLINE_LAMBDA {
        prefetch_bytes(ahead + column * kKvBlockTokens, Vectors * kLanes * kKvBlockTokens);
        auto lanes = [&](int word, int v) INLINE_LAMBDA {
            return read<Ints>(values + 4 * (word * size + column + v * kLanes));
        };
        Ints sums[RowCount][Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) {
            Ints excess{};  // what kWeightOffset adds to each sum
            if constexpr (kWeightOffset != 0) {
                Ints offsets = splat(int32_t(uint8_t(kWeightOffset) * 0x01010101u));
                UNROLL for (int word = 0; word < kWords; ++word) excess = dot<7>(excess, offsets, lanes(word, v));
            }
            UNROLL for (int r = 0; r < RowCount; ++r) sums[r][v] = -excess;
        }
        const int8_t* codes = weights->codes + index * kKvBlockTokens;
        add_dots<7, kWords, CodesIn::Rows>(sums, 0, lanes, codes, sizeof *weights);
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
    const float* unrounded_query;
    KeyRange range;
    float* scores;

    INLINE Floats mask(int i, Floats x, float otherwise) const { return Whole ? x : range.mask(i, x, otherwise); }

    template <class Body> INLINE void for_blocks(Body body) const {
        UNROLL for (int block = 0; block < kSegmentBlocks; ++block) {
            if (Whole || (block >= tile.first_block && block < tile.end_block)) body(block, block * kKvBlockTokens);
        }
    }

    // Scales the scores, adds the part that comes from each block's first key, and returns the largest score.
    INLINE Floats finish_scores(const QueryInt8& query) const {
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
        for (Floats& vector : first_scores.vectors) vector *= score_scale(tile.q.a);

        Floats largest[kBlockVectors];
        for (Floats& vector : largest) vector = splat(-__builtin_inff());
        for_blocks([&](int block, int first) INLINE_LAMBDA {
            UNROLL for (int v = 0; v < kBlockVectors; ++v) {
                int i = first + v * kLanes;
                Floats offset = load(blocks[block].first_key_factors + v * kLanes) * first_scores[block];
                Floats score = fma(load(scores + i), splat(query.scale), offset);
                write(scores + i, score);
                largest[v] = max(largest[v], mask(i, score, -__builtin_inff()));
            }
        });
        UNROLL for (int v = 1; v < kBlockVectors; ++v) largest[0] = max(largest[0], largest[v]);
        return reduce_max(largest[0]);
    }

    INLINE Softmax operator()(const QueryInt8& query, WeightsInt8& out) const {
        Floats largest = finish_scores(query);
        Floats totals[kSumVectors] = {};
        Floats heaviest[kSegmentBlocks];
        for (Floats& vector : heaviest) vector = splat(1e-32f);
        for_blocks([&](int block, int first) INLINE_LAMBDA {
            UNROLL for (int v = 0; v < kBlockVectors; ++v) {
                int i = first + v * kLanes;
                Floats weights = exp2(load(scores + i) - largest, kExp2Coarse);
                totals[v % kSumVectors] += mask(i, weights, 0);
                weights = mask(i, weights * load(blocks[block].value_scales + v * kLanes), 0);
                write(scores + i, weights);
                Floats pairs = weights + swap_lanes<1>(weights);
                heaviest[block] = Whole && v == 0 ? pairs : max_magnitude(heaviest[block], pairs);
            }
        });
        Reduced<kSegmentBlocks> scales(heaviest, [](Floats a, Floats b) INLINE_LAMBDA { return max_magnitude(a, b); });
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

struct AttentionInt8 {
    using Prepared = QueryInt8;

    static INLINE void prepare(const Attention& a, const float* query, Prepared& to) {
        int size = a.cache.head_size;
        Words sums{};  // A NaN rounds to any integer, so the sum must be free to wrap around.
        float scale = quantize_head(query, size, [&](int i, Ints rounded) INLINE_LAMBDA {
            store_i8(to.codes + i, rounded);
            sums += Words(rounded);
        });
        to.start = kSignedDot ? 0 : int32_t(-128u * reduce_add(sums)[0]);
        to.scale = scale * (score_scale(a) / float(hadamard_size(size)));
    }

    static void attend(const Tile& tile, const Prepared* queries, TileResult& result) {
        KvInt8 blocks[kSegmentBlocks];
        alignas(64) float scores[kAttentionRows][kLocalStride];
        WeightsInt8 weights[kAttentionRows];
        for (int block = tile.first_block; block < tile.end_block; ++block) {
            blocks[block] = tile.block<KvInt8>(block);
            __builtin_prefetch(blocks[block].value_scales);
            with_count<kAttentionRows>(tile.rows, [&]<int Count>() INLINE_LAMBDA {
                multiply_keys<Count>(queries, blocks[block], tile.size, scores[0] + block * kKvBlockTokens);
            });
        }
        for (int r = 0; r < tile.rows; ++r) {
            KeyRange range = tile.range(r);
            const float* input = tile.queries[r].input;
            result.softmax[r] = range.end - range.begin == kSegmentKeys
                                    ? SoftmaxInt8<true>{tile, blocks, input, range, scores[r]}(queries[r], weights[r])
                                    : SoftmaxInt8<false>{tile, blocks, input, range, scores[r]}(queries[r], weights[r]);
            for (int i = 0; i < tile.size; i += kLanes) write(result.sums[r] + i, Floats{});
        }
        for (int block = tile.first_block; block < tile.end_block; ++block) {
            int next = block + kSegmentBlocks;  // the same block of the next segment
            const uint8_t* ahead = tile.block<KvInt8>(next * kKvBlockTokens < tile.remaining ? next : block).keys;
            with_count<kAttentionRows>(tile.rows, [&]<int Count>() INLINE_LAMBDA {
                multiply_values<Count>(weights, block, blocks[block].values, tile.size, result.sums[0], ahead);
            });
        }
    }

    // Undoes the rotation of the values.
    static INLINE void finish(float* output, int size) {
        hadamard(output, output, size);
        for (int i = 0; i < size; i += kLanes) write(output + i, load(output + i) * (1.f / float(hadamard_size(size))));
    }
};

}  // namespace
}  // namespace stoker
