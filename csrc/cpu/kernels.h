// The interface of the CPU kernels: argument structs, and one table of functions for each instruction set.
//
// The kernels are batch-invariant. Each output value is summed in one fixed order, whatever else is in the batch and
// however many threads run. They do not check their arguments; graph/program.h does.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "thread_pool.h"

namespace stoker {

constexpr int kStripRows = 32;  // see Matrix
constexpr int kKvBlockTokens = 32;
constexpr int kMaxHeadSize = 512;
constexpr int kMaxExpertGroupRows = 240;
constexpr int kMaxDraftTokens = 16;
constexpr int kMaxConvTaps = 4;
// A recurrent layer logs the inputs of this many recent positions, enough to replay the accepted draft tokens.
constexpr int kLoggedTokens = kMaxDraftTokens + kMaxConvTaps;

// GGUF's weight formats, each as X(name, values per quantization block, bytes per quantization block).
#define STOKER_FORMATS(X)                                                                                   \
    X(F32, 1, 4) X(F16, 1, 2) X(BF16, 1, 2) X(Q8_0, 32, 34) X(Q4_0, 32, 18) X(Q4_1, 32, 20) X(Q5_0, 32, 22) \
    X(Q5_1, 32, 24) X(IQ4_NL, 32, 18) X(IQ4_XS, 256, 136) X(Q4_K, 256, 144) X(Q5_K, 256, 176) X(Q6_K, 256, 210)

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

// A weight matrix, packed in "strips" of kStripRows rows. The last strip is padded with zeros.
//
// A strip holds the first quantization block of all its rows, then the second, and so on. Those blocks are interleaved
// field by field, so that one vector load gives the same field of neighbouring rows.
struct Matrix {
    const uint8_t* data;
    Format format;
    int rows, columns;
};

// Activations, with one row of floats per token. The stride is a multiple of 32, and the padding holds zeros.
struct Rows {
    float* data;
    int count, width, stride;
};

// Gelu is the tanh approximation, and ErfGelu the exact form.
enum class Activation { Identity, Silu, Gelu, Sigmoid, Tanh, ErfGelu, Relu };

// One of the matrices that a call of Kernels::linear applies to its input.
struct LinearOp {
    Matrix weights;
    const float* bias;  // null, or padded like the output
    Rows output;
    // Only for Epilogue::Store. It must map zero to zero, so that the output's padding stays zero.
    Activation activation = Activation::Identity;
};

// How the product of a matmul is written to its output.
enum class Epilogue {
    Store,   // output = product
    Add,     // output += product
    SwiGlu,  // output = silu(first product) * second product, for two ops with the same output
    GeGlu,   // output = gelu(first product) * second product, likewise
};

// Consecutive input rows that are multiplied by the weights of one expert.
struct ExpertGroup {
    int first_row;  // a multiple of Kernels::tile_tokens
    int count;      // at most kMaxExpertGroupRows
    Matrix first;
    Matrix second;  // only for a gated epilogue
};

// The tokens that one sequence contributes to a batch.
struct Span {
    int first_row, count;
    int position;  // of the first token
    const int32_t* block_table;
    uint8_t* slot = nullptr;  // the sequence's recurrent state slot, which also holds its sliding-window KV
    // The recurrent states in the slot cover `committed_len` tokens before the step, and `commit_to` tokens after it.
    int committed_len = 0;
    int commit_to = 0;
    // For each token, the position of the last key that it attends to. The positions never decrease, and they stay
    // within the span. Null means causal attention.
    const int32_t* last_key_pos = nullptr;
};

// One layer's KV cache. Within a KV block, each head has its keys as [dimension][token], then its values as
// [token][dimension]. With 8 bits, the keys and the values are each followed by one float scale per token.
//
// A sliding-window layer does not use the shared pool. It keeps a ring of KV blocks in each sequence's slot.
struct KvLayer {
    uint8_t* data;        // this layer's part of the pool's first KV block
    size_t block_stride;  // in bytes
    int heads, head_size, bits;
    int window = 0;  // 0 means full attention
    int ring_blocks = 0;
    size_t offset = 0;  // in bytes: within the slot for a sliding window, otherwise within a KV block of the pool
};

// Returns the size of one head's keys, or of its values, in one KV block.
static constexpr size_t kv_head_bytes(int head_size, int bits) {
    return kKvBlockTokens * (bits == 8 ? head_size + sizeof(float) : 2 * head_size);
}

struct Attention {
    // RoPE is applied to the queries and keys in place. If the queries have no width, the call only writes the cache.
    // If the keys have none, it only reads the cache.
    Rows queries, keys, values;
    Rows rope;  // For each token, the cosines and then the sines for a head's first dimensions. It may have no width.
    Rows output;
    KvLayer cache;
    float scale;
    const Span* spans;
    int span_count;
    int first_position = 0;  // A key before this position is masked for every query but its own.
};

// A Gated DeltaNet layer: a causal convolution, followed by the gated delta rule.
struct DeltaNet {
    Rows mixed_qkv;     // Each row holds all query heads, then the key heads, then the value heads.
    Rows decays, beta;  // the gates before their activations, with one column per value head
    Rows output;
    int key_heads, value_heads, key_size, value_size, taps;
    const float* convolution;  // [tap][channel], oldest tap first
    const float *decay_rates, *decay_biases;
    const int32_t* key_head_of;  // indexed by value head
    size_t slot_offset;
    const Span* spans;
    int span_count;
};

// In a slot, the layer keeps each value head's state as [group of 32 columns][key dimension][column]. The input log
// follows: a ring of kLoggedTokens rows, each with a token's `mixed_qkv` and then each value head's decay and beta.
static constexpr size_t delta_state_floats(const DeltaNet& d) {
    return size_t(d.value_heads) * d.key_size * d.value_size;
}
static constexpr size_t delta_log_stride(const DeltaNet& d) {
    return d.mixed_qkv.width + (2 * d.value_heads + 15) / 16 * 16;
}

struct Kernels {
    const char* name;
    int tile_tokens;  // the tokens in one register tile of the matmul
    void (*embed)(ThreadPool&, const Matrix& table, const int32_t* tokens, const Rows& output);
    // Normalizes each group of `group_size` columns separately, with the same weights.
    void (*rms_norm)(ThreadPool&, const Rows& input, const float* weight, int group_size, float epsilon,
                     const Rows& output);
    // `weight` and `bias` must be padded with zeros.
    void (*layer_norm)(ThreadPool&, const Rows& input, const float* weight, const float* bias, float epsilon,
                       const Rows& output);
    // output = activation(pre_scale * input) * post_scale * times + plus
    // `times` and `plus` may be null. An input of one column is broadcast.
    void (*pointwise)(ThreadPool&, const Rows& input, float pre_scale, Activation, float post_scale, const Rows* times,
                      const Rows* plus, const Rows& output);
    void (*linear)(ThreadPool&, const Rows& input, const LinearOp* ops, int count, Epilogue);
    void (*grouped_linear)(ThreadPool&, const Rows& input, const ExpertGroup* groups, int count, Epilogue,
                           const Rows& output);
    void (*attend)(ThreadPool&, const Attention&);
    void (*delta_net)(ThreadPool&, const DeltaNet&);
    // Quantizes whole strips of weights, minimizing the squared error weighted by each column's `importance`.
    // Returns false if the format has no encoder.
    bool (*encode)(ThreadPool&, const Rows& weights, const float* importance, Format, uint8_t* packed);
};

// Returns the kernel tables that this processor can run, fastest first, followed by a null pointer.
const Kernels* const* supported_kernels();

}  // namespace stoker
