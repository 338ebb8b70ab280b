// Sums and elementary functions with the same bits on every processor. docs/numerics.md defines them.
#pragma once

#include "vec.h"
// This needs the names of vec.h.
#include "../../common/math.h"

namespace stoker {
namespace {

constexpr int kSumVectors = kSumParts / kLanes;

// Adds the halves of a sum's parts until one vector is left, which `reduce_add` can finish.
INLINE Floats add_halves(Floats (&parts)[kSumVectors]) {
    UNROLL for (int half = kSumVectors / 2; half > 0; half /= 2) {
        UNROLL for (int v = 0; v < half; ++v) parts[v] += parts[v + half];
    }
    return parts[0];
}

// Sums the terms from `begin` to `end`, both rounded outwards to a multiple of kSumParts. add(sums, i) returns `sums`
// plus the vector of terms that starts at i.
template <class Add> INLINE float sum_terms(int begin, int end, Add add) {
    Floats parts[kSumVectors] = {};
    for (int i = begin / kSumParts * kSumParts; i < end; i += kSumParts) {
        UNROLL for (int v = 0; v < kSumVectors; ++v) parts[v] = add(parts[v], i + v * kLanes);
    }
    return reduce_add(add_halves(parts))[0];
}

}  // namespace
}  // namespace stoker
