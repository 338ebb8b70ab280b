// What the engine asks of a backend's sampler. src/stoker/runtimes/sampling.py documents the fields, and
// docs/numerics.md defines the results.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/draw.h"

namespace stoker {

constexpr size_t kMaxVocabulary = 1 << 22;  // This keeps sums of masses within 64 bits.

struct Draw {
    std::span<const float> logits;
    SamplerParams params;
    uint64_t seed, position;
    std::span<const int32_t> history;
    int64_t output_length;
    std::span<const int32_t> bias_ids;
    std::span<const float> bias_values;
    std::span<const int32_t> banned;
    std::span<const uint8_t> allowed, breakers;  // An empty bitmask was not given.
    int64_t since_breaker;
    int32_t first_timestamp;
};

struct Scoring {
    std::span<const float> logits;
    int32_t token;
    int top;
    std::span<const int32_t> ids;
};

struct SampleRequest {
    std::optional<Draw> draw;
    std::optional<Scoring> scoring;
};

struct Sample {
    int32_t token = 0;
    float logprob = 0;
    std::vector<int32_t> top_ids;
    std::vector<float> top_logprobs, id_logprobs;
};

inline bool has_token(std::span<const uint8_t> bitmask, size_t token) {
    return token / 8 < bitmask.size() && (bitmask[token / 8] >> token % 8 & 1);
}

}  // namespace stoker
