// A list of kernel calls over numbered buffers, described once and then run for each step.
//
// Every shape is checked as an operation is added and every index as a step is run, so that no input can make a
// kernel read or write out of bounds. Mistakes throw std::invalid_argument.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "cpu/aligned.h"
#include "cpu/kernels.h"
#include "cpu/moe.h"
#include "require.h"

namespace stoker {

struct Linear {
    Matrix weights;
    std::vector<float> bias;  // may be empty
};

struct KvPool {
    uint8_t* data;
    size_t pages, block_bytes;
};

struct Sequence {
    int count, position;
    std::span<const int32_t> pages;
    std::span<uint8_t> slot;
    int settled, settling;  // as in Span
};

struct Columns {
    int buffer, first, count;
};

struct DeltaNetWeights {
    int key_size, value_size;
    std::vector<float> convolution, decay_rates, decay_biases;
    std::vector<int32_t> key_head_of;
};

constexpr int kNoBuffer = -1;
constexpr int kMaxWindowedSpan = 256;  // what a ring holds beyond its window

// Rows that a step brings along, for consecutive tokens of one sequence.
struct Insert {
    int first_row, count, width;
    const float* data;
    bool joint;  // their tokens attend to each other in both directions
};

struct Step {
    std::span<const int32_t> tokens;
    std::vector<Sequence> sequences;  // their counts add up to the tokens
    std::span<const int32_t> selected;
    KvPool pool;
    std::vector<Insert> inserts;  // in order
};

class Program {
public:
    Program(const Kernels& kernels, Workers& workers) : kernels_(kernels), workers_(workers) {}
    Program(const Program&) = delete;

    // Each operation returns the buffer or buffers that hold its result.
    int embed(const Matrix& table);
    int zeros(int width);
    int insert(int buffer);  // in place: the step's inserts replace their rows
    int rotation(std::vector<float> frequencies, float magnitude);
    int rms_norm(int input, std::vector<float> weight, float epsilon);  // each run of as many columns as weights
    int layer_norm(int input, std::vector<float> weight, std::vector<float> bias, float epsilon);
    int pointwise(int input, float before, Activation activation, float after, int factors, int terms);
    int join(std::vector<Columns> parts);
    std::vector<int> project(int input, std::vector<Linear> linears, Activation activation);
    int gated(int input, Linear gate, Linear up, Activation activation);
    int add_projection(int residual, int input, Linear linear);  // in place
    int mix(int input, int scores, Experts experts);
    int select(int input);  // keeps the step's selected rows

    // Layers with a state, in `program_state.cpp`.
    int kv_cache(int heads, int head_size, int bits, int window);
    int attend(int cache, int queries, int keys, int values, int rotation, float scale, int first_position);
    int delta_net(int mixed, int decays, int strengths, DeltaNetWeights weights);
    int row_log(int width);
    int previous_rows(int log, int input);  // each token's predecessor's row; from the log for a span's first
    void log_rows(int log, int input);

    // The operations from here on run apart from those before, on the same states.
    void begin_section() { sections_.push_back(operations_.size()); }

    // The bytes in a page of keys and values, and in a sequence's slot, for all layers together.
    size_t block_bytes() const { return page_bytes_; }
    size_t slot_bytes() const { return slot_bytes_; }

    // Runs the section that makes buffer `result`. Its rows are valid until the next run.
    Rows run(const Step& step, int result);

    // No later buffer takes the memory of one that is retained, so its rows can be read until its section runs again.
    void retain(int buffer);
    Rows retained(int buffer) const;

private:
    struct Buffer {
        int width;
        bool selected;
        size_t first_use, last_use;
        size_t memory = 0;
        Rows rows{};
        bool retained = false, takes_inserts = false;
    };

    struct RowLog {
        size_t offset;
        int width;
    };

    size_t take_from_slot(size_t bytes);
    int add_buffer(int width, bool selected);
    const Buffer& use(int buffer);
    void add_projections(int input, std::vector<Linear> linears, std::vector<int> outputs, Combine combine,
                         Activation activation = Activation::Identity);
    void assign_memory();
    void check(const Step& step) const;
    void lay_out_spans(const Step& step);
    Rows rows(int buffer) const { return buffer == kNoBuffer ? Rows{} : buffers_[buffer].rows; }

    const Kernels& kernels_;
    Workers& workers_;
    std::vector<std::function<void(const Step&)>> operations_;
    std::vector<Buffer> buffers_;
    std::vector<AlignedMemory> memory_;
    std::vector<Span> spans_;
    std::vector<int32_t> horizons_;
    std::vector<size_t> sections_{0};
    std::vector<KvLayer> caches_;
    std::vector<RowLog> logs_;
    ExpertMixer mixer_;
    bool memory_assigned_ = false;
    int vocabulary_ = 0;
    size_t page_bytes_ = 0, slot_bytes_ = 0;
};

}  // namespace stoker
