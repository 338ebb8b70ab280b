// The noise that the sampler adds to each logit.
#pragma once

#include "math.h"

namespace stoker {
namespace {

INLINE Words hash_ids(Ints ids, uint32_t first_key, uint32_t second_key) {
    Words h = (Words(ids) ^ first_key) * 0x9e3779b1u;
    h = ((h ^ h >> 16) + second_key) * 0x21f0aaadu;
    return (h ^ h >> 15) * 0x735a2d97u;
}

// Returns the integer part of 2^31 * v, where v is a token's uniform number.
INLINE Floats coarse_uniform(Ints ids, uint64_t key) {
    return to_floats(Ints(hash_ids(ids, uint32_t(key), uint32_t(key >> 32)) >> 1));
}

// Returns -log(-log(1 - v)). A small v gives a large value, so the floats are finest where an unlikely token can win.
INLINE Floats gumbel_noise(Ints ids, uint64_t key) {
    Floats fraction = to_floats(Ints(hash_ids(ids, uint32_t(key >> 32), uint32_t(key)) >> 8 | 1)) * 0x1p-24f;
    Floats v = min((coarse_uniform(ids, key) + fraction) * 0x1p-31f, splat(1 - 0x1p-24f));
    constexpr float kTaylor[] = {1.f / 4, 1.f / 3, 1.f / 2, 1.f};
    return -log(v < 0x1p-6f ? v * polynomial(v, kTaylor) : -log(1.f - v));
}

// The noise is below -log v, and a float's bits, read as a number with 23 binary places, are at most 127 + its log2.
INLINE Floats gumbel_bound(Ints ids, uint64_t key) {
    return 0.6932f * (127 + 31) - to_floats(Ints(as_words(coarse_uniform(ids, key)))) * (0.6931f * 0x1p-23f);
}

}  // namespace
}  // namespace stoker
