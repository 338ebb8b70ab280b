// Attention's two products, for a tile of 16 queries and one segment of keys, with 8 and with 16 bits.
//
// A thread block has a warp for each KV block of the segment. Lane 4 * g + t works on the queries g and g + 8. For the
// scores it has the keys 8 * t to 8 * t + 7 of its warp's KV block. For the weighted values it has kOwnDimensions.
#pragma once

#include "kv.h"

namespace stoker {
namespace {

constexpr int kTileQueries = 16;
constexpr int kColumnTiles = kSize <= 64 ? 1 : kSize <= 128 ? 2 : kSize <= 256 ? 4 : 8;  // of 8 dimensions, per warp
constexpr int kOwnDimensions = 2 * kColumnTiles;
constexpr int kMaxPairSum = 255;

using Scores = float[2][8];
using ValueSums = float[2][kOwnDimensions];

INLINE int own_query(int half) { return (lane_index() >> 2) + 8 * half; }
INLINE int quad_lane() { return lane_index() & 3; }
INLINE int first_own_key() { return warp_index() * kKvBlockTokens + 8 * quad_lane(); }
INLINE int first_own_dimension() { return (warp_index() * 4 + quad_lane()) * kOwnDimensions; }

// One query head of one token. Beyond the span's last, a query attends to nothing.
struct Query {
    int begin, end;  // the positions that it attends to
    int index;       // in the step, in the order [token][query head]
    int position;

    INLINE bool exists() const { return end > 0; }
    INLINE bool attends(int segment) const {
        return begin < (segment + 1) * kSegmentKeys && segment * kSegmentKeys < end;
    }
};

// The rows are padded, so that a warp's accesses fall into different banks.
struct AttentionMemory {
    Query queries[kTileQueries];
    alignas(16) float query_values[kTileQueries][kSize + 16];
    alignas(16) float weights[kTileQueries][kSegmentKeys + 16];
    alignas(16) float maxima[kTileQueries][kSegmentBlocks];
    // Only 8-bit attention uses the rest.
    alignas(16) int8_t query_codes[kTileQueries][Head::kCount * kWarpLanes + 16];
    alignas(16) uint8_t weight_codes[kTileQueries][kSegmentKeys + 16];
    alignas(16) float weight_scales[kTileQueries][kSegmentBlocks];
    float query_scales[kTileQueries];
};

// The keys of a segment that any of the tile's queries attends to, counted from the segment's start.
struct Segment {
    const KvHead& head;
    int begin, end;
    // Lane i has that of the segment's block i. A block outside the range repeats one inside, and its keys are masked.
    int physical_block;

    template <class Kv> INLINE const Kv& block(int index) const {
        return head.block<Kv>(shuffle(physical_block, index));
    }
};

// Reads the tensor instruction's first operand: 32 bytes of each query's row.
template <class Byte, int Width>
INLINE void load_operand(int (&a)[4], const Byte (&rows)[kTileQueries][Width], int at) {
    UNROLL for (int i = 0; i < 4; ++i) {
        a[i] = load<int, 1>(rows[own_query(i % 2)] + at + i / 2 * 16 + 4 * quad_lane())[0];
    }
}

struct AttentionInt8 {
    Vector<float, 8> value_scales;

    static INLINE void prepare(AttentionMemory& memory, int query, Head& head, float score_scale) {
        head.each([&](int i, float value) { memory.query_values[query][i] = value; });
        float scale = head.quantize([&](int i, int code) { memory.query_codes[query][i] = int8_t(code); });
        if (lane_index() == 0) memory.query_scales[query] = scale * (score_scale / float(kHadamardSize));
    }

    // Returns the 16-part sum of a query times the block's first key. The lane has the parts 4 * t to 4 * t + 3.
    static INLINE float times_first_key(const float* query, const KvInt8& block) {
        float parts[4] = {};
        UNROLL_BY(8) for (int i = 0; i < kSize; i += kSumParts) {
            auto first = load<uint16_t, 4>(block.first_key + i + 4 * quad_lane());
            auto own = load<float, 4>(query + i + 4 * quad_lane());
            UNROLL for (int j = 0; j < 4; ++j) parts[j] = fma(own[j], from_half(first[j]), parts[j]);
        }
        UNROLL for (float& part : parts) {
            part += swap_lanes(part, 2);
            part += swap_lanes(part, 1);
        }
        return (parts[0] + parts[2]) + (parts[1] + parts[3]);
    }

    INLINE void score(const AttentionMemory& memory, const Segment& segment, float score_scale, Scores& scores) {
        const KvInt8& block = segment.block<KvInt8>(warp_index());
        int g = lane_index() >> 2, t = quad_lane();
        for (int at = lane_index() * 128; at < kSize * kKvBlockTokens; at += kWarpLanes * 128) {
            prefetch(reinterpret_cast<const char*>(block.values) + at);
        }
        auto key_scales = load<float, 8>(block.key_scales + 8 * t);
        auto factors = load<float, 8>(block.first_key_factors + 8 * t);
        value_scales = load<float, 8>(block.value_scales + 8 * t);
        int dots[4][4] = {};  // Product j has the keys 4 * g + j as its columns.
        UNROLL_BY(4) for (int i = 0; i < kSize; i += 32) {
            int a[4];
            load_operand(a, memory.query_codes, i);
            bool whole = kSize % 32 == 0 || i + 32 <= kSize;
            auto low = load<uint32_t, 4>(block.keys[i / 4 + t][4 * g]);
            auto high = load<uint32_t, 4>(block.keys[i / 4 + t + (whole ? 4 : 0)][4 * g]);
            UNROLL for (int j = 0; j < 4; ++j) {
                mma<true>(dots[j], a, {int(low[j] ^ 0x80808080), whole ? int(high[j] ^ 0x80808080) : 0});
            }
        }
        UNROLL for (int half = 0; half < 2; ++half) {
            float offset = times_first_key(memory.query_values[own_query(half)], block) * score_scale;
            float query_scale = memory.query_scales[own_query(half)];
            UNROLL for (int key = 0; key < 8; ++key) {
                float dot = float(dots[key % 4][2 * half + key / 4]);
                scores[half][key] = fma(dot * key_scales[key], query_scale, factors[key] * offset);
            }
        }
    }

    static INLINE float weigh(float difference) { return exp2(difference, kExp2Coarse); }

    // Quantizes a query's weights, of which a masked key's is 0. Such a key's value scale may be anything.
    INLINE void keep(AttentionMemory& memory, int query, Vector<float, 8> weights) const {
        float heaviest = 1e-32f;
        UNROLL for (int key = 0; key < 8; ++key) {
            weights[key] = weights[key] == 0 ? 0 : weights[key] * value_scales[key];
        }
        UNROLL for (int key = 0; key < 8; key += 2) heaviest = max_magnitude(heaviest, weights[key] + weights[key + 1]);
        heaviest = max_magnitude(heaviest, swap_lanes(heaviest, 1));
        float scale = max_magnitude(heaviest, swap_lanes(heaviest, 2)) * (1.f / kMaxPairSum), inverse = 1 / scale;
        Vector<uint8_t, 8> codes;
        UNROLL for (int key = 0; key < 8; ++key) codes[key] = uint8_t(round_to_int(weights[key] * inverse));
        store(memory.weight_codes[query] + first_own_key(), codes);
        if (quad_lane() == 0) memory.weight_scales[query][warp_index()] = scale;
    }

    static INLINE void sum_values(const AttentionMemory& memory, const Segment& segment, ValueSums& sums) {
        // Product j has the dimensions column + j as its columns. Those beyond the head are never stored.
        int column = min((warp_index() * 8 + (lane_index() >> 2)) * kColumnTiles, kSize - kColumnTiles);
        UNROLL_BY(16 / kColumnTiles) for (int index = 0; index < kSegmentBlocks; ++index) {
            const KvInt8& block = segment.block<KvInt8>(index);
            auto low = load<int, kColumnTiles>(block.values[quad_lane()][column]);
            auto high = load<int, kColumnTiles>(block.values[quad_lane() + 4][column]);
            int a[4];
            load_operand(a, memory.weight_codes, index * kKvBlockTokens);
            UNROLL for (int j = 0; j < kColumnTiles; ++j) {
                int dots[4] = {kIntegerFloatBits, kIntegerFloatBits, kIntegerFloatBits, kIntegerFloatBits};
                mma<false>(dots, a, {low[j], high[j]});
                UNROLL for (int i = 0; i < 4; ++i) {
                    float& sum = sums[i / 2][i % 2 * kColumnTiles + j];
                    sum = fma(as_floats(dots[i]) - kIntegerFloat, memory.weight_scales[own_query(i / 2)][index], sum);
                }
            }
        }
    }
};

struct AttentionF16 {
    static INLINE void prepare(AttentionMemory& memory, int query, Head& head, float score_scale) {
        head.each([&](int i, float value) { memory.query_values[query][i] = value * score_scale; });
    }

    static INLINE void score(const AttentionMemory& memory, const Segment& segment, float, Scores& scores) {
        const KvF16& block = segment.block<KvF16>(warp_index());
        UNROLL_BY(8) for (int i = 0; i < kSize; ++i) {
            auto keys = load<uint16_t, 8>(block.keys[i] + 8 * quad_lane());
            UNROLL for (int half = 0; half < 2; ++half) {
                float query = memory.query_values[own_query(half)][i];
                UNROLL for (int key = 0; key < 8; ++key) {
                    scores[half][key] = fma(query, from_half(keys[key]), scores[half][key]);
                }
            }
        }
    }

    static INLINE float weigh(float difference) { return exp2(difference, kExp2Precise); }
    static INLINE void keep(AttentionMemory&, int, Vector<float, 8>) {}

    static INLINE void sum_values(const AttentionMemory& memory, const Segment& segment, ValueSums& sums) {
        int column = min(first_own_dimension(), kSize - kOwnDimensions);
        for (int index = segment.begin / kKvBlockTokens; index * kKvBlockTokens < segment.end; ++index) {
            const KvF16& block = segment.block<KvF16>(index);
            int first = index * kKvBlockTokens;
            UNROLL_BY(16 / kColumnTiles) for (int key = 0; key < min(kKvBlockTokens, segment.end - first); ++key) {
                auto values = load<uint16_t, kOwnDimensions>(block.values[key] + column);
                UNROLL for (int half = 0; half < 2; ++half) {
                    float weight = memory.weights[own_query(half)][first + key];
                    UNROLL for (int i = 0; i < kOwnDimensions; ++i) {
                        sums[half][i] = fma(weight, from_half(values[i]), sums[half][i]);
                    }
                }
            }
        }
    }
};

}  // namespace
}  // namespace stoker
