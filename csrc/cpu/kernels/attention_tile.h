// The unit of attention's work: a tile of a few queries, and one segment of keys at a fixed absolute position.
#pragma once

#include "kv.h"

namespace stoker {
namespace {

// The row stride of the arrays on the stack. With a power of two, the rows would compete for a few cache sets.
constexpr int kLocalStride = scalar_max(kSegmentKeys, kMaxHeadSize) + 16;

// Scores are scaled by this, so that the softmax can use powers of two.
INLINE float score_scale(const Attention& a) { return a.scale * 1.44269504f; }

// Returns the position of the first key that the query at `position` attends to.
INLINE int first_key_pos(const Attention& a, int position) {
    return scalar_min(position, scalar_max(a.first_position, a.cache.window ? position + 1 - a.cache.window : 0));
}

// One query head of one token.
struct Query {
    int first_key, last_key;  // the positions that it attends to
    const float* input;
    float* output;

    INLINE int first_segment() const { return first_key / kSegmentKeys; }
    INLINE int last_segment() const { return last_key / kSegmentKeys; }
};

// The queries of one span that share one KV head. They are numbered in the order [token][query head].
struct Queries {
    const Step& step;
    const Attention& a;
    const Span& span;
    int head;       // the KV head
    int gqa_ratio;  // query heads per KV head

    INLINE Query operator[](int index) const {
        int token = index / gqa_ratio;
        int position = span.position + token;
        int row = span.first_row + token;
        int column = (head * gqa_ratio + index % gqa_ratio) * a.cache.head_size;
        return {first_key_pos(a, position), span.last_key_pos ? span.last_key_pos[token] : position,
                row_at(a.queries, row) + column, row_at(a.output, row) + column};
    }
};

// The keys of a segment that one query attends to, counted from the segment's start.
struct KeyRange {
    int begin, end;

    INLINE bool empty() const { return begin >= end; }
    // Returns `x`, the vector of the keys from `i` on, with `otherwise` for the keys outside the range.
    INLINE Floats mask(int i, Floats x, float otherwise) const {
        if (i >= begin && i + kLanes <= end) return x;
        return (lane_numbers() >= begin - i) & (lane_numbers() < end - i) ? x : splat(otherwise);
    }
};

// At most kAttentionRows consecutive queries, and one segment. Keys and blocks count from the segment's start.
struct Tile {
    const Queries& q;
    const Query* queries;
    int rows, segment;
    int size;                    // of a head
    int remaining;               // the keys that the last query attends to, in this segment and later ones
    int keys;                    // those in this segment
    int first_block, end_block;  // the blocks that any query attends to

    INLINE Tile(const Queries& q, const Query* queries, int rows, int segment)
        : q(q), queries(queries), rows(rows), segment(segment), size(q.a.cache.head_size),
          remaining(queries[rows - 1].last_key + 1 - segment * kSegmentKeys),
          keys(scalar_max(0, scalar_min(remaining, kSegmentKeys))), first_block(range(0).begin / kKvBlockTokens),
          end_block(divide_up(keys, kKvBlockTokens)) {}

    INLINE KeyRange range(int row) const {
        int start = segment * kSegmentKeys;
        return {scalar_max(0, queries[row].first_key - start), scalar_min(queries[row].last_key + 1 - start, keys)};
    }
    template <class Kv> INLINE Kv block(int index) const {
        return {head_in_block(q.step, q.a.cache, q.span, segment * kSegmentBlocks + index, q.head), size};
    }
};

struct Softmax {
    float largest;  // the largest score
    float total;    // the sum of 2^(score - largest)
};

// What a tile computes for each of its queries.
struct TileResult {
    alignas(64) float sums[kAttentionRows][kLocalStride];  // the values, weighted by 2^(score - largest)
    Softmax softmax[kAttentionRows];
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
