// The kernels' interface: plain data, and one table of functions per instruction set.
//
// Every output value has one order of accumulation, whatever the other rows of its batch and the number of threads.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "thread_pool.h"

namespace stoker {

constexpr int kStripRows = 32;
constexpr int kPageTokens = 32;
constexpr int kMaxHeadSize = 512;
constexpr int kMaxGroupTokens = 240;
// A recurrent layer logs its inputs for so many positions, which lets it take back the last kMaxTentative tokens.
constexpr int kMaxTentative = 16, kMaxConvolution = 4, kLoggedTokens = kMaxTentative + kMaxConvolution;

// Name, values in a block, bytes in a block. The blocks are GGUF's.
#define STOKER_FORMATS(X)                                                                                  \
    X(F32, 1, 4) X(F16, 1, 2) X(BF16, 1, 2) X(Q8_0, 32, 34) X(Q4_0, 32, 18) X(Q4_1, 32, 20) X(Q5_0, 32, 22) \
    X(Q5_1, 32, 24) X(IQ4_NL, 32, 18) X(IQ4_XS, 256, 136) X(Q4_K, 256, 144) X(Q5_K, 256, 176) X(Q6_K, 256, 210)

#define X(name, values, bytes) name,
enum class Format { STOKER_FORMATS(X) };
#undef X

struct FormatInfo {
    const char* name;
    int values, bytes;
};
#define X(name, values, bytes) {#name, values, bytes},
constexpr FormatInfo kFormats[] = {STOKER_FORMATS(X)};
#undef X

// Weights in strips of 32 rows, the last one padded with zeros. A strip holds one block of each of its rows at a
// time, interleaved field by field, so that a vector load gives the same field of neighbouring rows.
struct Matrix {
    const uint8_t* data;
    Format format;
    int rows, columns;
};

// One row of floats per token. The stride is a multiple of 32, and the padding holds zeros.
struct Rows {
    float* data;
    int count, width, stride;
};

enum class Activation { Identity, Silu, Gelu, Sigmoid, Tanh, ErfGelu, Relu };

struct Projection {
    Matrix weights;
    const float* bias;  // null, or padded like the output
    Rows output;
    Activation activation = Activation::Identity;  // for Combine::Store. It must map zero to zero.
};

enum class Combine {
    Store,   // each output = its product
    Add,     // each output += its product
    SwiGlu,  // two projections with one output = silu(first) * second
    GeGlu,   // the same with gelu
};

// Rows that one expert multiplies. The first is a multiple of `Kernels::tile_tokens`.
struct Group {
    int first_row, count;
    Matrix first, second;  // the second only for a gated product
};

// The tokens of one sequence within a batch.
struct Span {
    int first_row, count, position;
    const int32_t* pages;
    uint8_t* slot = nullptr;  // the sequence's memory for layers that cannot rewind
    // The slot's recurrent states cover the tokens below `settled`, and afterwards those below `settling`.
    int settled = 0, settling = 0;
    // For each token, the last position that it attends to. They never fall, and stay within the span. Null if causal.
    const int32_t* horizons = nullptr;
};

// One layer's keys and values. Within a page, each head has its keys as [dimension][token], then its values as
// [token][dimension]. With 8 bits, a float scale per token follows each of the two.
// A layer with a window keeps its pages in each sequence's slot, as a ring.
struct KvLayer {
    uint8_t* data;
    size_t page_stride;
    int heads, head_size, bits;
    int window = 0, ring_pages = 0;
    size_t slot_offset = 0;
};

static constexpr size_t kv_half_bytes(int head_size, int bits) {
    return kPageTokens * (bits == 8 ? head_size + sizeof(float) : 2 * head_size);
}

struct Attention {
    // Queries and keys are rotated in place. Without queries nothing attends, and without keys nothing is stored.
    Rows queries, keys, values;
    Rows rotation;  // per token, cosines and then sines for the first dimensions of a head; may have no width
    Rows output;
    KvLayer cache;
    float scale;
    const Span* spans;
    int span_count;
    int first_position = 0;  // keys before it are seen only by their own query
};

// The gated delta rule behind a causal convolution. A row of `mixed` holds all queries, then keys, then values.
struct DeltaNet {
    Rows mixed, decays, strengths, output;
    int key_heads, value_heads, key_size, value_size, taps;
    const float* convolution;  // [tap][channel], oldest tap first
    const float *decay_rates, *decay_biases;
    const int32_t* key_head_of;  // for each value head
    size_t slot_offset;
    const Span* spans;
    int span_count;
};

// In a slot: each value head's state as [32 columns][key dimension][column], then the log of inputs.
static constexpr size_t delta_state_floats(const DeltaNet& d) { return size_t(d.value_heads) * d.key_size * d.value_size; }
static constexpr size_t delta_log_stride(const DeltaNet& d) { return d.mixed.width + (2 * d.value_heads + 15) / 16 * 16; }

struct Kernels {
    const char* name;
    int tile_tokens;
    void (*embed)(Workers&, const Matrix& table, const int32_t* tokens, const Rows& output);
    // Each run of `group` columns is normalized on its own, with the same weights.
    void (*rms_norm)(Workers&, const Rows& input, const float* weight, int group, float epsilon, const Rows& output);
    // The weights and biases are padded with zeros.
    void (*layer_norm)(Workers&, const Rows& input, const float* weight, const float* bias, float epsilon,
                       const Rows& output);
    // output = activation(before * input) * after * factors + terms. Either of those two may be null, and an input of
    // one column serves every column.
    void (*pointwise)(Workers&, const Rows& input, float before, Activation, float after, const Rows* factors,
                      const Rows* terms, const Rows& output);
    void (*project)(Workers&, const Rows& input, const Projection* projections, int count, Combine);
    void (*project_groups)(Workers&, const Rows& input, const Group* groups, int count, Combine, const Rows& output);
    void (*attend)(Workers&, const Attention&);
    void (*delta_net)(Workers&, const DeltaNet&);
    // Quantizes whole strips. `importance` weighs each column's error. False if the format has no encoder.
    bool (*encode)(Workers&, const Rows& weights, const float* importance, Format, uint8_t* packed);
};

// The instruction sets that this processor runs, best first, ending with a null.
const Kernels* const* supported_kernels();

}  // namespace stoker
