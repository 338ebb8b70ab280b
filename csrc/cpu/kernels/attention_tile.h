// The unit of attention's work: a tile of a few queries, and one segment of keys at a fixed absolute position.
#pragma once

#include "kv.h"

namespace stoker {
namespace {

// The row stride of the arrays on the stack. With a power of two, the rows would compete for a few cache sets.
constexpr int kLocalStride = scalar_max(kSegmentKeys, kMaxHeadSize) + 16;

// Scores are scaled by this, so that the softmax can use powers of two.
INLINE float score_scale(const Attention& a) { return a.scale * kLog2E; }

// Returns the position of the first key that the query at `position` attends to.
INLINE int first_key_pos(const Attention& a, int position) {
    int first = scalar_max(a.first_position, a.cache.window ? position + 1 - a.cache.window : 0);
    return scalar_min(position, a.radius ? scalar_max(first, position - a.radius) : first);
}

// Returns the position of the last key that the span's token `index` attends to.
INLINE int last_key_pos(const Attention& a, const Span& span, int index) {
    if (a.end_position) return a.end_position - 1;
    int position = span.position + index;
    int ahead = span.last_key_pos && !a.causal ? span.last_key_pos[index] - position : 0;
    return position + (a.radius ? scalar_min(ahead, a.radius) : ahead);
}

// One query head of one token.
struct Query {
    const Span* span;
    int first_key, last_key;  // the positions that it attends to
    const float* input;
    float* output;
    int position, head;

    INLINE int first_segment() const { return first_key / kSegmentKeys; }
    INLINE int last_segment() const { return last_key / kSegmentKeys; }
};

// The keys and values of one KV head.
struct KvHead {
    const Step& step;
    const Attention& a;
    int index;
};

// One KV head's part of each block of a segment.
struct SegmentBlocks {
    const uint8_t* starts[kSegmentBlocks];
};

// The keys of a segment that one query attends to, counted from the segment's start.
struct KeyRange {
    int begin, end;

    INLINE bool empty() const { return begin >= end; }
    // Returns `x`, the vector of the keys from `i` on, with `otherwise` for the keys outside the range.
    INLINE Floats mask(int i, Floats x, float otherwise) const {
        if (i >= begin && i + kLanes <= end) return x;
        return ((lane_numbers() >= begin - i) & (lane_numbers() < end - i)) ? x : splat(otherwise);
    }
};

// Some queries and one segment. The queries are consecutive in one span, or else their spans share the segment's KV
// blocks. Keys and blocks count from the segment's start.
struct Tile {
    const KvHead& head;
    const Query* queries;
    const SegmentBlocks& upcoming;  // those that the thread reads next
    int rows, segment;
    int size;                    // of a head
    int remaining;               // the keys that the last query attends to, in this segment and later ones
    int keys;                    // those in this segment
    int first_block, end_block;  // the blocks that any query attends to

    INLINE Tile(const KvHead& head, const Query* queries, int rows, int segment, const SegmentBlocks& upcoming)
        : head(head), queries(queries), upcoming(upcoming), rows(rows), segment(segment), size(head.a.cache.head_size),
          remaining(queries[rows - 1].last_key + 1 - segment * kSegmentKeys),
          keys(scalar_max(0, scalar_min(remaining, kSegmentKeys))), first_block(range(0).begin / kKvBlockTokens),
          end_block(divide_up(keys, kKvBlockTokens)) {}

    INLINE KeyRange range(int row) const {
        int start = segment * kSegmentKeys;
        return {scalar_max(0, queries[row].first_key - start), scalar_min(queries[row].last_key + 1 - start, keys)};
    }
    template <class Kv> INLINE Kv block(int index) const {
        const Span& span = *queries[rows - 1].span;
        return {head_in_block(head.step, head.a.cache, span, segment * kSegmentBlocks + index, head.index), size};
    }
};

// The score of a masked key. It is finite, because a query may attend to no key of a tile.
constexpr float kMaskedScore = -__FLT_MAX__;

struct Softmax {
    float largest = kMaskedScore;  // the largest score
    float total = 0;               // the sum of 2^(score - largest)
};

// One query's result for some of its segments.
struct Partial {
    Softmax softmax;
    const float* sums;  // the values, weighted by 2^(score - largest)
    int spacing = 1;    // from one vector of those to the next, in vectors

    INLINE Floats sums_at(int i) const { return load(sums + i * spacing); }
};

// Adds the next segment's result to a query's `softmax` and `sums`, as in an online softmax.
INLINE void merge_partial(Softmax& softmax, float* sums, Partial next, int size) {
    float largest = scalar_max(softmax.largest, next.softmax.largest);
    Floats factors = exp2(Floats{softmax.largest, next.softmax.largest} - largest, kExp2Precise);
    softmax = {largest, softmax.total * factors[0] + next.softmax.total * factors[1]};
    for (int i = 0; i < size; i += kLanes) {
        write(sums + i, fma(load(sums + i), splat(factors[0]), next.sums_at(i) * factors[1]));
    }
}

// The results of a kernel that keeps each query in a row.
template <int RowCount> struct RowResults {
    alignas(64) float sums[RowCount][kLocalStride];
    Softmax softmax[RowCount];

    INLINE void clear(int rows, int size) {
        for (int r = 0; r < rows; ++r) {
            softmax[r] = {};
            for (int i = 0; i < size; i += kLanes) write(sums[r] + i, Floats{});
        }
    }
    INLINE void merge(const RowResults& next, int rows, int size) {
        for (int r = 0; r < rows; ++r) merge_partial(softmax[r], sums[r], {next.softmax[r], next.sums[r]}, size);
    }
    template <class Take> INLINE void consume(int rows, int, Take take) {
        for (int r = 0; r < rows; ++r) take(r, Partial{softmax[r], sums[r]});
    }
};

// Calls body.operator()<vectors>(first column) for register tiles that cover `width` columns.
template <int RowCount, class Body> INLINE void for_column_tiles(int width, Body body) {
    int column = 0;
    auto sweep = [&]<int Vectors>() INLINE_LAMBDA {
        for (; column + Vectors * kLanes <= width; column += Vectors * kLanes) {
            body.template operator()<Vectors>(column);
        }
    };
    // With few rows, taking more columns at once hides the latency of the multiplications.
    if constexpr (2 * RowCount <= kAttentionRows) sweep.template operator()<2 * kAttentionVectors>();
    sweep.template operator()<kAttentionVectors>();
    if constexpr (kAttentionVectors * kLanes > 16) sweep.template operator()<1>();  // Widths are multiples of 16.
}

}  // namespace
}  // namespace stoker
