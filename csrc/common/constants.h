// The sizes and names that all backends share.
#pragma once

namespace stoker {

// A weight matrix is packed in "strips" of kStripRows rows. The last strip is padded with zeros.
//
// A strip holds the first quantization block of all its rows, then the second, and so on. Those blocks are interleaved
// field by field, so that one vector load gives the same field of neighbouring rows.
constexpr int kStripRows = 32;
constexpr int kQuantGroup = 32;  // the inputs of a matmul that share a scale
constexpr int kSumParts = 16;    // A sum of floats is kept in this many parts, each of every 16th term.
constexpr int kKvBlockTokens = 32;
constexpr int kSegmentKeys = 256;  // Attention takes one softmax for each segment.
constexpr int kSegmentBlocks = kSegmentKeys / kKvBlockTokens;
constexpr int kMaxHeadSize = 576;
constexpr int kMaxDraftTokens = 16;
constexpr int kMaxConvTaps = 4;
// A log holds this many recent positions, so that a convolution can go on after any of the draft tokens.
constexpr int kLoggedTokens = kMaxDraftTokens + kMaxConvTaps;
// The most tokens that a sequence with a slot can have in one step, unless its graph raises that for an image. A
// sliding window's ring has as much spare room.
constexpr int kMaxWindowedSpan = 256;

// GGUF's weight formats, each as X(name, values per quantization block, bytes per quantization block).
#define STOKER_FORMATS(X)                                                                                   \
    X(F32, 1, 4) X(F16, 1, 2) X(BF16, 1, 2) X(Q8_0, 32, 34) X(Q4_0, 32, 18) X(Q4_1, 32, 20) X(Q5_0, 32, 22) \
    X(Q5_1, 32, 24) X(IQ4_NL, 32, 18) X(IQ4_XS, 256, 136) X(Q4_K, 256, 144) X(Q5_K, 256, 176) X(Q6_K, 256, 210) \
    X(MXFP4, 32, 17) X(Q2_K, 256, 84) X(Q3_K, 256, 110) X(IQ3_S, 256, 110) X(IQ3_XXS, 256, 98) X(IQ2_S, 256, 82) \
    X(IQ2_XS, 256, 74) X(IQ2_XXS, 256, 66) X(IQ1_M, 256, 56) X(IQ1_S, 256, 50)

#define X(name, values, bytes) name,
enum class Format { STOKER_FORMATS(X) };
#undef X

struct FormatInfo {
    const char* name;
    int values, bytes;  // per quantization block
};
#define X(name, values, bytes) {#name, values, bytes},
constexpr FormatInfo kFormats[] = {STOKER_FORMATS(X)};
#undef X

enum class Activation { Identity, Silu, Gelu, Sigmoid, Tanh, ErfGelu, Relu, ClampedSwiglu };

// Near 1.5 * 2^23, consecutive floats differ by exactly 1. Adding a small integer to the bits adds it to the value.
constexpr float kIntegerFloat = 0x1.8p23f;
constexpr int kIntegerFloatBits = 0x4b400000;

constexpr double kUnitMass = 0x1p40;  // The sampler's sums are in fixed point, with this value for 1.
constexpr float kSigmaRange = 256;    // For top-n-sigma, no logit counts as further below the best than this.
constexpr double kMaxFactor = 1e9;    // This limits penalties and temperatures, so that logits stay finite.
constexpr double kGreedyBelow = 1e-6;
constexpr int kNotFinite = -1;  // The sampler returns this if the logits are not finite.

}  // namespace stoker
