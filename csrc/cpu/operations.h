// The arguments of the CPU kernels: a step, and one struct for each kind of operation.
//
// src/stoker/graph/operations.py says what the operations do, and docs/numerics.md how they round. The kernels do not
// check their arguments: the graph has checked the shapes, and Program checks each step.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "../common/constants.h"
#include "thread_pool.h"

namespace stoker {

// A weight matrix, packed in strips.
struct Matrix {
    const uint8_t* data;
    Format format;
    int rows, columns;
    const float* bias;  // may be null
};

// Activations, with one row of floats per token. An operand that is absent has no width.
//
// Every row of floats, here or among an operation's constants, is padded with zeros to a multiple of kStripRows.
struct Rows {
    float* data;
    int count, width, stride;
};

static constexpr int padded(int width) { return (width + kStripRows - 1) / kStripRows * kStripRows; }

// The tokens that one sequence has in a step.
struct Span {
    int first_row, count;
    int position;  // of the first token
    const int32_t* block_table;
    uint8_t* slot;
    // The recurrent states in the slot cover `committed_len` tokens before the step, and `commit_to` tokens after it.
    int committed_len, commit_to;
    // For each token, the position of the last key that it attends to. The positions never decrease, and they stay
    // within the span. Null means causal attention.
    const int32_t* last_key_pos;
    int first_selected;  // the index of the first token whose row the step selects, or else `count`
};

// Embeddings that the caller supplies, such as an image's, for consecutive tokens of one sequence.
struct GivenRows {
    int first_row, count, width;
    const float* data;
    bool bidirectional;  // whether these tokens attend to each other in both directions
};

// A view of an array. Kernels cannot use std::span, for the reason that vec/vec.h gives.
template <class T> struct List {
    const T* data;
    int count;

    __attribute__((always_inline)) const T* begin() const { return data; }
    __attribute__((always_inline)) const T* end() const { return data + count; }
    __attribute__((always_inline)) const T& operator[](int i) const { return data[i]; }
};

constexpr int kRankGroup = 16;

// What a LoRA adapter adds to one matrix: b * diag(scales) * a. The values are int8 with 128 added, in words of n = 4,
// if the matrix is quantized. Otherwise they are fp16, and n is 1.
struct LowRank {
    int rank;  // It is a multiple of kRankGroup, and 0 if the adapter leaves the matrix alone.
    bool quantized;
    const uint8_t* a;  // [rank / kRankGroup][columns / n][kRankGroup][n]
    const uint8_t* b;  // [strip][rank / n][kStripRows][n]
    const float* scales;
};

struct AdapterRows {
    const LowRank* terms;  // by target
    List<int> rows;
};

// The adapters of a buffer's rows.
struct Adapters {
    List<AdapterRows> groups;
    const LowRank* const* terms_of_row;  // It has null for a row without an adapter, and is empty if `groups` is.
};

struct Step {
    ThreadPool& threads;
    const int32_t *tokens, *selected;
    List<Span> spans;
    const int* spans_by_prefix;  // their indices, sorted by block table, which brings common prefixes together
    List<GivenRows> input_embeds;
    const int32_t* positions;  // [token][axis], or null
    int position_axes;
    uint8_t* pool;
    size_t block_bytes;  // of the pool, for all layers together
    Adapters adapters, selected_adapters;  // The second is for the rows that GatherRows leaves.
};

struct KvCache {
    int heads, head_size, bits;
    int window, ring_blocks;  // Both are 0 for full attention.
    size_t offset, head_bytes;
    bool latent;
};

struct RowLog {
    int width;
    size_t offset;
};

struct Embed {
    Matrix table;
    const Rows& output;
};

struct Zeros {
    const Rows& output;
};

struct InputEmbeds {
    const Rows& x;
};

struct GatherRows {
    const Rows &x, &output;
};

struct ColumnRange {
    const Rows& x;
    int first, count;
};

struct Concat {
    List<ColumnRange> parts;
    const Rows& output;
};

struct RmsNorm {
    const Rows& x;
    const float* weight;
    int group_size;
    float epsilon;
    const Rows& output;
};

struct LayerNorm {
    const Rows& x;
    const float *weight, *bias;
    float epsilon;
    const Rows& output;
};

struct Pointwise {
    const Rows& x;
    float pre_scale;
    Activation activation;
    float post_scale;
    const Rows &times, &plus, &output;
};

struct Clamp {
    const Rows& x;
    float low, high;
    const Rows& output;
};

// How a product is written to its output.
enum class Epilogue {
    Store,  // output = activation(product)
    Add,    // output += product
    Gate,   // output = activation(first product) * second product, for two products with the same output
};

struct Product {
    Matrix matrix;
    const Rows& output;
    int target = -1;  // the index of its term in every adapter, if it can have one
};

// The graph's Linear, GatedLinear and AddLinear.
struct Matmul {
    const Rows& x;
    List<Product> products;
    Epilogue epilogue;
    Activation activation;
    bool gathered;  // whether x has only the step's selected rows
};

struct HeadLinear {
    const Rows& x;
    List<Matrix> matrices;
    const Rows& output;
};

struct Route {
    const Rows& scores;
    const float *scales, *bias;  // The bias may be null.
    bool sigmoid, normalize;
    float epsilon;
    int groups, top_groups;
    const Rows &chosen, &weights;
};

struct Expert {
    Matrix gate, up, down;
};

struct Experts {
    const Rows &x, &chosen, &weights;
    List<Expert> experts;
    Activation activation;
    const Rows& output;
};

struct RopeTable {
    const float* frequencies;
    List<int> axes;
    float magnitude, growth;
    int period;
    const Rows& output;
};

struct Rope {
    const Rows &x, &table;
    int head_size;
};

struct StoreKv {
    const Rows &keys, &values;
    KvCache cache;
};

struct Attention {
    const Rows& queries;
    KvCache cache;
    float scale;
    int first_position, end_position;
    bool selected_only, causal;
    int radius;
    float softcap;
    const float *sinks, *position_bias;  // Both may be null.
    int bias_distance;                   // A row of `position_bias` has 2 * bias_distance + 1 entries.
    const Rows& output;
};

struct Convolution {
    const Rows& x;
    const float *taps, *bias;  // The bias may be null.
    int tap_count;
    Activation activation;
    RowLog log;
    const Rows& output;
};

struct DeltaRule {
    const Rows &qkv, &decays, &beta;
    int key_heads, key_size, value_size;
    List<int> key_head_of;
    const float *decay_rates, *decay_biases;
    const float* skips;  // null, except for Mamba-2
    size_t state_offset;
    RowLog log;
    const Rows& output;
};

struct PreviousRows {
    const Rows& x;
    RowLog log;
    const Rows& output;
};

struct LogRows {
    const Rows& x;
    RowLog log;
};

#define STOKER_OPERATIONS(X)                                                                                    \
    X(Embed) X(Zeros) X(InputEmbeds) X(GatherRows) X(Concat) X(RmsNorm) X(LayerNorm) X(Pointwise) X(Matmul)     \
    X(Route) X(Experts) X(RopeTable) X(Rope) X(StoreKv) X(Attention) X(Convolution) X(DeltaRule) X(PreviousRows) \
    X(LogRows) X(HeadLinear) X(Clamp)

#define X(name) name,
enum class Opcode { STOKER_OPERATIONS(X) };
#undef X

struct Operation {
    Opcode code;
    const void* arguments;  // the struct of that name
};

}  // namespace stoker
