// The changes to logits that depend on the earlier tokens.
#pragma once

#include "../sampling.h"

namespace stoker {

constexpr double kMaxFactor = 1e9;  // This limits penalties and temperatures, so that logits stay finite.

// Applies the repetition, frequency and presence penalties, and then DRY.
void penalize(const Draw& draw, std::span<float> logits);

}  // namespace stoker
