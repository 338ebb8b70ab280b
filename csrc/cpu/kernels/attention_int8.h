// What the decode and prefill kernels of 8-bit attention share. In both, the two products are int8 dot products.
#pragma once

#include "../vec/dot.h"
#include "attention_scores.h"

namespace stoker {
namespace {

// Softmax weights are unsigned bytes. A block's weights are scaled so that the largest sum of two neighbours is this,
// which cannot saturate AVX2's dot product. A weight that dominates its block, where rounding matters most, thus gets
// nearly all 8 bits.
constexpr int kMaxPairSum = 255;
constexpr int kWeightOffset = kMixedSignDot ? 0 : -128;  // makes the weights signed, if the dot product needs that
constexpr int kBlockWords = kKvBlockTokens / 4;  // in one query's weights for a block

struct QueryInt8 {
    alignas(64) int8_t codes[kMaxHeadSize];
    int32_t start;  // the start of each sum, which makes up for the 128 that is added to the keys
    float scale;

    INLINE void quantize(const Attention& a, const float* query) {
        int size = a.cache.head_size;
        Words sums{};  // A NaN rounds to any integer, so the sum must be free to wrap around.
        scale = quantize_head(query, size, [&](int i, Ints rounded) INLINE_LAMBDA {
            store_i8(codes + i, rounded);
            sums += Words(rounded);
        });
        start = kSignedDot ? 0 : int32_t(-128u * reduce_add(sums)[0]);
        scale *= score_scale(a) / float(hadamard_size(size));
    }
};

// Returns what kWeightOffset adds to a block's weighted sums, for the vector of dimensions at `column`.
INLINE Ints offset_sums(const uint8_t* values, int size, int column) {
    Ints sums{};
    if constexpr (kWeightOffset != 0) {
        Ints offsets = splat(int32_t(uint8_t(kWeightOffset) * 0x01010101u));
        UNROLL for (int word = 0; word < kBlockWords; ++word) {
            sums = dot<7>(sums, offsets, read<Ints>(values + 4 * (word * size + column)));
        }
    }
    return sums;
}

// Prefetches the KV blocks that the thread reads next, at an even rate, so that memory traffic overlaps with all of a
// tile's arithmetic. It takes a cache line from each block in turn, since several streams get more bandwidth.
class KvPrefetcher {
public:
    // The tile's calls of `advance` add up to `work_per_block` for each of its own blocks.
    INLINE KvPrefetcher(const Tile& tile, int work_per_block)
        : upcoming_(tile.upcoming),
          rate_(int(tile.head.a.cache.head_bytes) * kOne / (work_per_block * (tile.end_block - tile.first_block))) {}

    INLINE void advance(int work) {
        for (due_ += work * rate_; offset_ * kOne < due_; offset_ += 64) {
            UNROLL for (const uint8_t* block : upcoming_.starts) prefetch_l2(block + offset_);
        }
    }

private:
    static constexpr int kOne = 1 << 12;  // `rate_` and `due_` count bytes in fixed point.
    const SegmentBlocks& upcoming_;
    int rate_, due_ = 0, offset_ = 0;
};

struct AttentionInt8 {
    // Undoes the rotation of the values.
    static INLINE void finish(float* output, int size) {
        hadamard(output, output, size);
        for (int i = 0; i < size; i += kLanes) write(output + i, load(output + i) * (1.f / float(hadamard_size(size))));
    }
};

}  // namespace
}  // namespace stoker
