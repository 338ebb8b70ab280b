// The sampler's passes over a row of logits, which are compiled for each instruction set.
#pragma once

#include <stdint.h>

#include "../common/constants.h"

namespace stoker {

constexpr int kLogitChunk = 128;
constexpr double kOddsError = 1.08;

// A row of logits, with the largest of each chunk of kLogitChunk. A pass skips the chunks that cannot matter.
struct Logits {
    const float* values;
    int count;
    const float* maxima;
};

// A place in the ranking, which is by descending logit and then by ascending id.
struct Rank {
    float logit;
    int32_t id;
};

// A token's probability is proportional to exp((logit - best) * scale).
struct Scaling {
    float best, scale;
};

struct Moments {
    int64_t count, sum, squares;
};

struct SamplingKernels {
    // Writes each chunk's maximum. Returns the largest, or NaN if any value is NaN.
    float (*maxima)(const float* values, int count, float* maxima);
    // Adds minus infinity to each value whose bit is clear.
    void (*mask)(float* values, int count, const uint8_t* bitmask);
    // Sums the masses of the tokens that rank before `end`.
    int64_t (*mass)(const Logits&, Scaling, Rank end);
    // Among the logits of at least `least`, returns the share of the probability that ranks before `token`. Its odds
    // are right only to within a factor of kOddsError, and its bits depend on the instruction set.
    double (*rough_share)(const Logits&, Scaling, float least, Rank token);
    // Sums (best - logit) / kSigmaRange, and its square, over the finite logits.
    Moments (*moments)(const Logits&, float best);
    // Draws among the tokens from `begin`, whose logit must be the best of the scaling, to just before `end`.
    // `bounds` caches an upper bound on each chunk's scores. It starts as infinities, and may be reused only with the
    // same logits, scaling and key.
    int32_t (*draw)(const Logits&, Scaling, Rank begin, Rank end, uint64_t key, float* bounds);
    void (*exp)(float* values, int count);
    float (*log)(float value);
};

}  // namespace stoker
