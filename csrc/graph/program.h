// A model's compute graph: a list of operations over numbered buffers. It is built once, and run for every step.
//
// Shapes are checked when an operation is added, and indices when a step is run, so that no input can make a kernel
// read or write out of bounds. A failed check throws std::invalid_argument.
// src/stoker/_kernels.pyi documents the operations.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "cpu/aligned.h"
#include "cpu/kernels.h"
#include "cpu/moe.h"
#include "require.h"

namespace stoker {

constexpr int kNoBuffer = -1;
// The most tokens that a sequence with a slot can have in one step. A sliding window's ring has this much spare room.
constexpr int kMaxWindowedSpan = 256;

struct LinearWeights {
    Matrix weights;
    std::vector<float> bias;  // may be empty
};

struct ColumnRange {
    int buffer, first, count;
};

struct DeltaNetWeights {
    int key_size, value_size;
    std::vector<float> convolution, decay_rates, decay_biases;
    std::vector<int32_t> key_head_of;
};

// The KV blocks that all sequences share. A block holds kKvBlockTokens tokens of every full-attention layer.
struct KvPool {
    uint8_t* data;
    size_t num_blocks, block_bytes;
};

// One sequence of a step, before it is checked. Span documents the fields.
struct Sequence {
    int count, position;
    std::span<const int32_t> block_table;
    std::span<uint8_t> slot;
    int committed_len, commit_to;
};

// Embeddings that the caller supplies, such as an image's, for consecutive tokens of one sequence.
struct InputEmbeds {
    int first_row, count, width;
    const float* data;
    bool bidirectional;  // whether these tokens attend to each other in both directions
};

struct Step {
    std::span<const int32_t> tokens;
    std::vector<Sequence> sequences;    // Their counts add up to the number of tokens.
    std::span<const int32_t> selected;  // the rows that `gather_rows` keeps
    KvPool pool;
    std::vector<InputEmbeds> input_embeds;  // sorted by row
};

class Program {
public:
    Program(const Kernels& kernels, ThreadPool& threads) : kernels_(kernels), threads_(threads) {}
    Program(const Program&) = delete;

    // Each of these appends an operation, and returns the buffer or buffers that hold its result.
    int embed(const Matrix& table);
    int zeros(int width);
    int input_embeds(int buffer);  // in place
    int rope_table(std::vector<float> frequencies, float magnitude);
    int rms_norm(int input, std::vector<float> weight, float epsilon);
    int layer_norm(int input, std::vector<float> weight, std::vector<float> bias, float epsilon);
    int pointwise(int input, float pre_scale, Activation activation, float post_scale, int times, int plus);
    int concat(std::vector<ColumnRange> parts);
    std::vector<int> linear(int input, std::vector<LinearWeights> linears, Activation activation);
    int gated(int input, LinearWeights gate, LinearWeights up, Activation activation);
    int add_linear(int residual, int input, LinearWeights weights);  // in place
    int moe(int input, int scores, Experts experts);
    int gather_rows(int input);

    // These keep state between steps, and are defined in program_state.cpp. `kv_cache` and `row_log` return the number
    // of a new cache or log instead of a buffer.
    int kv_cache(int heads, int head_size, int bits, int window);
    int attend(int cache, int queries, int keys, int values, int rope, float scale, int first_position);
    int delta_net(int mixed_qkv, int decays, int beta, DeltaNetWeights weights);
    int row_log(int width);
    int previous_rows(int log, int input);
    void log_rows(int log, int input);

    // Starts a section, such as an MTP head. Sections are run separately. They share caches and logs, but no buffers.
    void begin_section() { sections_.push_back(operations_.size()); }

    // The sizes of one KV block and of one sequence's slot, for all layers together.
    size_t block_bytes() const { return block_bytes_; }
    size_t slot_bytes() const { return slot_bytes_; }

    // Runs the section that computes buffer `result`, and returns its rows. They are valid until the next run.
    Rows run(const Step& step, int result);

    // Stops later buffers from reusing this buffer's memory, so that it can be read until its section runs again.
    void retain(int buffer);
    Rows retained(int buffer) const;

private:
    struct Buffer {
        int width;
        bool gathered;               // whether it has a row for each of Step::selected, instead of for each token
        size_t first_use, last_use;  // indices into operations_
        size_t memory = 0;           // index into memory_
        Rows rows{};
        bool retained = false;
        bool takes_input_embeds = false;
    };

    // A ring in the slot that holds one row for each of the last kLoggedTokens positions.
    struct RowLog {
        size_t offset;
        int width;
    };

    size_t allocate_in_slot(size_t bytes);
    int add_buffer(int width, bool gathered);
    const Buffer& use(int buffer);
    void append_matmul(int input, std::vector<LinearWeights> linears, std::vector<int> outputs, Epilogue epilogue,
                       Activation activation = Activation::Identity);
    void assign_memory();
    void check(const Step& step) const;
    void build_spans(const Step& step);
    Rows rows(int buffer) const { return buffer == kNoBuffer ? Rows{} : buffers_[buffer].rows; }

    const Kernels& kernels_;
    ThreadPool& threads_;
    std::vector<std::function<void(const Step&)>> operations_;
    std::vector<Buffer> buffers_;
    std::vector<AlignedMemory> memory_;
    std::vector<Span> spans_;            // of the current step
    std::vector<int32_t> last_key_pos_;  // the storage behind Span::last_key_pos
    std::vector<size_t> sections_{0};    // the index of each section's first operation
    std::vector<KvLayer> caches_;
    std::vector<RowLog> logs_;
    MoeExecutor moe_;
    bool memory_assigned_ = false;
    int vocab_size_ = 0;  // the rows of the smallest embedding table
    size_t block_bytes_ = 0;
    size_t slot_bytes_ = 0;
};

}  // namespace stoker
