// The changes to logits that depend on the earlier tokens. They read no logits, so every backend uses them.
// A list is valid until the same thread asks for another.
#pragma once

#include "../sampling.h"

namespace stoker {

// Lists each token that gets the repetition penalty, with what the frequency and presence penalties then add.
std::span<const LogitEdit> repetition_edits(const Draw& draw, size_t vocabulary);

// Penalizes each token that would extend a repetition, by the length of the longest one.
std::span<const LogitEdit> dry_edits(const Draw& draw, size_t vocabulary);

}  // namespace stoker
