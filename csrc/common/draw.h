// The scalar steps of drawing a token, which docs/numerics.md defines. A backend first declares the integer types.
#pragma once

#include "constants.h"

namespace stoker {

struct SamplerParams {
    double temperature, top_p, min_p, typical_p, tfs_z, top_n_sigma;
    double frequency_penalty, presence_penalty, repetition_penalty;
    double dry_multiplier, dry_base, xtc_probability, xtc_threshold, dynatemp_range, dynatemp_exponent;
    int64_t top_k, repeat_last_n, dry_allowed_length, dry_penalty_last_n;
};

// This is SplitMix64's step.
inline uint64_t mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

// What follows from a draw's parameters before any logit is read.
struct DrawPlan {
    uint64_t key;
    bool dynamic, applies_xtc;
    double temperature;
    double filter_temperature;  // With a dynamic temperature, the filters see the model's own distribution.
    bool greedy, needs_sort;

    DrawPlan(const SamplerParams& params, uint64_t seed, uint64_t position)
        : key(mix(mix(seed) ^ position)), dynamic(params.dynatemp_range > 0),
          applies_xtc(params.xtc_threshold <= 0.5 && double(mix(key) >> 11) * 0x1p-53 < params.xtc_probability),
          temperature(params.temperature < kMaxFactor ? params.temperature : kMaxFactor),
          filter_temperature(dynamic ? 1 : temperature), greedy(filter_temperature < kGreedyBelow || params.top_k == 1),
          needs_sort(params.top_k > 0 || params.tfs_z < 1 || params.typical_p < 1 || applies_xtc || dynamic) {}

    // Returns the temperature that lies at this share of the dynamic range.
    double dynamic_temperature(double range, float share) const {
        double low = temperature > range ? temperature - range : 0;
        return low + (temperature + range - low) * share;
    }
};

inline float apply_repetition_penalty(float logit, double penalty) {
    float factor = float(penalty > 1 / kMaxFactor ? penalty : 1 / kMaxFactor);
    const float by_sign[] = {logit * factor, logit / factor};  // A branch would often be mispredicted.
    return by_sign[logit > 0];
}

// An amount to add to one token's logit.
struct LogitEdit {
    int token;
    float amount;
};

}  // namespace stoker
