// A graph that is compiled for the CPU: its buffers, and the operations of each section.
//
// It checks the indices of each step, so that no input can make a kernel read or write out of bounds. A failed check
// throws std::invalid_argument.
#pragma once

#include <span>
#include <vector>

#include "aligned.h"
#include "kernels.h"

namespace stoker {

// One sequence of a step, before it is checked. Span documents the fields.
struct Sequence {
    int count, position;
    std::span<const int32_t> block_table;
    uint8_t* slot;
    size_t slot_bytes;
    int committed_len, commit_to;
};

struct Program;

// A LoRA adapter's terms, which have been checked against the matrices of one program.
struct Adapter {
    const Program* program;
    std::vector<LowRank> terms;  // by target
    std::shared_ptr<void> memory;
};

// A step before it is checked. src/stoker/runtimes/native/backend.py documents the fields.
struct StepInput {
    std::span<const int32_t> tokens, selected;
    std::vector<Sequence> sequences;
    std::vector<GivenRows> input_embeds;
    std::span<const int32_t> positions;
    uint8_t* pool;
    size_t pool_blocks, block_bytes;
    std::span<const Adapter* const> adapters{};
};

// What a section's operations need of a step. It is `StepLimits` of src/stoker/graph/graph.py.
struct StepLimits {
    size_t vocab_size;
    int input_embeds_width, position_axes;
    size_t block_bytes, slot_bytes;
    int max_span, end_position;
};

// Every backend checks its steps with this. It reads neither the pool nor a slot.
void check_step(const StepLimits& limits, const StepInput& input);

struct Program {
    struct Buffer {
        int width;
        bool gathered;  // whether it has a row for each selected row, instead of for each token
        size_t section;
        size_t allocation;
        Rows rows{};
    };

    struct Section {
        std::vector<Operation> operations;
        StepLimits limits;
    };

    Program(const Kernels& kernels, ThreadPool& threads) : kernels(kernels), threads(threads) {}
    Program(const Program&) = delete;

    void run(size_t section, const StepInput& input);

    const Kernels& kernels;
    ThreadPool& threads;
    std::vector<Buffer> buffers;  // Operations refer to these, so they must not move.
    std::vector<Section> sections;
    std::vector<Matrix> targets;  // the matrices that an adapter can have a term for
    std::vector<AlignedMemory> allocations;
    std::vector<std::shared_ptr<void>> constants;  // This owns all else that the operations point to.
};

}  // namespace stoker
