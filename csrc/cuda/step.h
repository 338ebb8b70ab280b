// What the kernels share: a step, the rows of a buffer, and how a kernel is launched.
//
// src/stoker/runtimes/native/cuda/ packs these structs, and each kernel's arguments. The kernels read every count from
// the step, so that one CUDA graph serves all steps up to some size. A thread block beyond the count does nothing.
#pragma once

#include "scalars.h"

namespace stoker {

struct Shape {
    int threads;
    int shared_bytes = 0;
    int x = 1, y = 1;  // how many items of the launch's first two dimensions one thread block takes
    int min_blocks_per_sm = 1;  // It limits the registers of a thread.
};

constexpr int kMaxSharedBytes = 99 << 10;  // per thread block, on consumer GPUs

template <class T> INLINE T& shared() {
    static_assert(sizeof(T) <= kMaxSharedBytes);
    return *static_cast<T*>(shared_memory());
}

// Every kernel starts with this. It returns `has_work`. One thread block waits even without work, so that waiting for
// this kernel also waits for all earlier ones.
INLINE bool begin(bool has_work) {
    start_next_kernel();
    if (!has_work && block_x() + block_y() + block_z() == 0) wait_for_previous_kernel();
    return has_work;
}

INLINE bool begin_and_wait(bool has_work) {
    if (begin(has_work)) wait_for_previous_kernel();
    return has_work;
}

// An array in one upload, as its offset from the upload's start. An absent one has the offset 0.
template <class T> struct Uploaded {
    size_t offset;

    INLINE const T* in(const void* upload) const {
        return offset ? reinterpret_cast<const T*>(static_cast<const char*>(upload) + offset) : nullptr;
    }
};

// The tokens that one sequence has in a step. cpu/operations.h documents the fields.
struct Span {
    Uploaded<int> block_table;
    uint8_t* slot;
    int first_row, count, position, committed_len, commit_to;
};

// It lies at the start of its upload.
struct Step {
    int token_count, selected_count, span_count, position_axes;
    Uploaded<int> tokens, selected;
    Uploaded<Span> spans;
    // The following arrays are absent unless the step needs them.
    Uploaded<int> positions;     // [token][axis]
    Uploaded<int> last_key_pos;  // for each token, the position of the last key that it attends to
    Uploaded<int> embed_row;     // for each token, its row in `input_embeds`, or -1
    Uploaded<float> input_embeds;
    uint8_t* pool;
    size_t block_bytes;

    INLINE const Span& span(int index) const { return spans.in(this)[index]; }

    // Returns the index of the last span for which `is_reached(index)` holds.
    template <class Reached> INLINE int find_span(Reached is_reached) const {
        int low = 0;
        for (int high = span_count; high - low > 1;) {
            int middle = (low + high) / 2;
            if (is_reached(middle)) low = middle;
            else high = middle;
        }
        return low;
    }
    INLINE Span span_of(int row) const {
        return span(find_span([&](int index) { return span(index).first_row <= row; }));
    }
};

// One row of floats per token, without padding. An operand that is absent has no data.
struct Rows {
    float* data;
    const int* count;  // in the step
    int width, capacity;

    INLINE float* operator[](int row) const { return data + size_t(row) * width; }
};

// A ring in the slot.
struct RowLog {
    size_t offset, width;

    // `position` may be a little below 0. Those rows hold the zeros with which a slot starts.
    INLINE float* row(const Span& span, int position) const {
        return reinterpret_cast<float*>(span.slot + offset) + (position + kLoggedTokens) % kLoggedTokens * width;
    }
};

// A matmul's input in int8. Each array is in the order [group of 32 columns][row].
//
// The kernel that computes the rows often writes this too, which saves a launch. It does so if `codes` is not null.
struct QuantizedRows {
    int8_t* codes;  // A group's words are in the order 0, 4, 1, 5, 2, 6, 3, 7, in which `mma` takes them.
    float* scales;
    float* totals;  // scale * the sum of the codes, for formats with a minimum
    size_t rows;    // a multiple of 4

    // A warp quantizes one group, of which each lane has one value.
    INLINE void write(int row, int group, float value) const {
        float scale = quantization_scale(abs(value), 1e-20f);
        int code = round_to_int(value * (1 / scale));
        int sum = warp_sum(code);
        int lane = lane_index();
        size_t index = group * rows + row;
        codes[index * kQuantGroup + lane % 16 / 4 * 8 + lane / 16 * 4 + lane % 4] = int8_t(code);
        if (lane == 0) scales[index] = scale, totals[index] = scale * float(sum);
    }
};

// A kernel of this shape is launched over rows and columns, and has a thread for each value.
constexpr Shape kPerValue = {.threads = 128, .y = 128};
INLINE int own_column() { return block_y() * kPerValue.y + thread_index(); }

// A kernel of this shape is launched over rows and parts of a row, such as heads, and has a warp for each part.
constexpr Shape kPerPart = {.threads = 4 * kWarpLanes, .y = 4};
INLINE int own_part() { return block_y() * kPerPart.y + warp_index(); }

// Starts a kernel of the shape kPerValue. Returns whether this thread has a value of `rows`.
INLINE bool begin_value(const Rows& rows) {
    return begin_and_wait(block_x() < *rows.count && own_column() < rows.width);
}

}  // namespace stoker
