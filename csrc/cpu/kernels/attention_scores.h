// Soft-capping and the position bias. They take a pass of their own over the scores, so that the models without them
// pay nothing.
#pragma once

#include "attention_tile.h"

namespace stoker {
namespace {

INLINE bool adjusts_scores(const Attention& a) { return a.softcap != 0 || a.position_bias; }

// lane_at(i) returns the query and the key's position that lane i of `scores` belongs to.
template <class LaneAt> INLINE Floats adjusted(const Attention& a, Floats scores, LaneAt lane_at) {
    if (a.softcap != 0) scores = soft_cap(scores, a.softcap * kLog2E);
    if (!a.position_bias) return scores;
    alignas(64) float biases[kLanes];
    int limit = a.bias_distance;
    UNROLL for (int i = 0; i < kLanes; ++i) {
        auto [query, key] = lane_at(i);
        int distance = scalar_max(-limit, scalar_min(key - query.position, limit));
        biases[i] = a.position_bias[query.head * padded(2 * limit + 1) + limit + distance];
    }
    return fma(load(biases), splat(kLog2E), scores);
}

struct QueryAndKey {
    const Query& query;
    int key;
};

// Adjusts the scores of one of the tile's queries, and returns the largest in every lane.
__attribute__((noinline)) Floats adjust_scores(const Tile& tile, int row, float* scores) {
    KeyRange range = tile.range(row);
    Floats largest = splat(kMaskedScore);
    for (int i = range.begin / kLanes * kLanes; i < range.end; i += kLanes) {
        Floats vector = adjusted(tile.head.a, load(scores + i), [&](int lane) INLINE_LAMBDA {
            return QueryAndKey{tile.queries[row], tile.segment * kSegmentKeys + i + lane};
        });
        write(scores + i, vector);
        largest = max(largest, range.mask(i, vector, kMaskedScore));
    }
    return reduce_max(largest);
}

}  // namespace
}  // namespace stoker
