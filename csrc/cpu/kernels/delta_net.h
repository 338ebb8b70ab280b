// Gated DeltaNet. The recurrence runs token by token, so the result does not depend on how a prefill is chunked.
//
// Draft tokens run on a temporary copy of the state. The next step replays the accepted ones from the slot's input log.
#pragma once

#include "rowwise.h"

namespace stoker {
namespace {

constexpr int kStateColumns = 32;

// Addresses the rows of one span by position. `prepared` is scratch memory with a row for each position from
// `committed_len` to the end of the span. A row holds the convolved channels, and then each value head's Gates.
struct DeltaRows {
    const DeltaNet& d;
    const Span& span;
    float* prepared;

    INLINE int end() const { return span.position + span.count; }
    INLINE float* state() const { return reinterpret_cast<float*>(span.slot + d.slot_offset); }
    INLINE float* prepared_row(int position) const {
        return prepared + (position - span.committed_len) * delta_log_stride(d);
    }
    INLINE float* logged(int position) const {
        return state() + delta_state_floats(d) + position % kLoggedTokens * delta_log_stride(d);
    }
    INLINE float* input_row(const Rows& rows, int position) const {
        return row_at(rows, span.first_row + position - span.position);
    }
};

// Prepares one head, which has `size` channels from `channel` on: it applies the convolution and SiLU, and scales the
// result to an L2 norm of `length`, unless that is 0. Then it logs the head's latest inputs.
inline void convolve(const DeltaRows& rows, int channel, int size, float length) {
    const DeltaNet& d = rows.d;
    auto input = [&](int at) {
        return (at < rows.span.position ? rows.logged(at) : rows.input_row(d.mixed_qkv, at)) + channel;
    };
    for (int position = rows.span.committed_len; position < rows.end(); ++position) {
        const float* taps[kMaxConvTaps];
        int first_tap = scalar_max(0, d.taps - 1 - position);
        for (int tap = first_tap; tap < d.taps; ++tap) taps[tap] = input(position - d.taps + 1 + tap);
        float* output = rows.prepared_row(position) + channel;
        for (int i = 0; i < size; i += kLanes) {
            Floats sum{};
            for (int tap = first_tap; tap < d.taps; ++tap) {
                sum = fma(load(taps[tap] + i), load(d.convolution + tap * d.mixed_qkv.width + channel + i), sum);
            }
            write(output + i, activate(sum, Activation::Silu));
        }
        if (length == 0) continue;
        float factor = length / __builtin_sqrtf(sum_of_squares(output, size) + 1e-6f);
        for (int i = 0; i < size; i += kLanes) write(output + i, load(output + i) * factor);
    }
    for (int position = scalar_max(rows.span.position, rows.end() - kLoggedTokens); position < rows.end(); ++position) {
        __builtin_memcpy(rows.logged(position) + channel, input(position), size * sizeof(float));
    }
}

struct Gates {
    float decay, beta;
};

// Computes and logs one value head's gates for the new tokens. For replayed tokens, it reads them from the log.
inline void prepare_gates(const DeltaRows& rows, int head) {
    const DeltaNet& d = rows.d;
    for (int position = rows.span.committed_len; position < rows.end(); ++position) {
        float* logged = rows.logged(position) + d.mixed_qkv.width + 2 * head;
        if (position >= rows.span.position) {
            float x = rows.input_row(d.decays, position)[head] + d.decay_biases[head];
            float softplus = x > 20 ? x : __builtin_log1pf(__builtin_expf(x));
            // The lower bound keeps the state from decaying straight into denormals, which are slow.
            float decay = __builtin_expf(scalar_max(d.decay_rates[head] * softplus, -40.f));
            float beta = 1 / (1 + __builtin_expf(-rows.input_row(d.beta, position)[head]));
            write(logged, Gates{decay, beta});
        }
        write(rows.prepared_row(position) + d.mixed_qkv.width + 2 * head, read<Gates>(logged));
    }
}

// Runs the delta rule for kStateColumns columns of one value head's state S. For each token:
//   delta = beta * (value - decay * key S);  S = decay * S + outer(key, delta);  output = query S
inline void run_recurrence(const DeltaRows& rows, int head, int column) {
    constexpr int kVectors = kStateColumns / kLanes;
    const DeltaNet& d = rows.d;
    int query_at = d.key_head_of[head] * d.key_size;
    int key_at = query_at + d.key_heads * d.key_size;
    int output_at = head * d.value_size + column;
    int value_at = 2 * d.key_heads * d.key_size + output_at;
    alignas(64) float draft_state[kMaxHeadSize * kStateColumns];
    float* state = rows.state() + size_t(output_at) * d.key_size;

    for (int position = rows.span.committed_len; position < rows.end(); ++position) {
        const float* row = rows.prepared_row(position);
        const float* query = row + query_at;
        const float* key = row + key_at;
        const float* old = state;
        if (position == rows.span.commit_to) state = draft_state;  // From here on, the slot's state stays as it is.
        auto [decay, beta] = read<Gates>(row + d.mixed_qkv.width + 2 * head);

        Floats delta[kVectors] = {};
        Floats output[kVectors] = {};
        for (int i = 0; i < d.key_size; ++i) {
            UNROLL for (int v = 0; v < kVectors; ++v) {
                delta[v] = fma(load(old + i * kStateColumns + v * kLanes), splat(key[i]), delta[v]);
            }
        }
        UNROLL for (int v = 0; v < kVectors; ++v) {
            delta[v] = (load(row + value_at + v * kLanes) - delta[v] * decay) * beta;
        }
        for (int i = 0; i < d.key_size; ++i) {
            Floats key_i = splat(key[i]);
            Floats query_i = splat(query[i]);
            UNROLL for (int v = 0; v < kVectors; ++v) {
                Floats updated = fma(delta[v], key_i, load(old + i * kStateColumns + v * kLanes) * decay);
                write(state + i * kStateColumns + v * kLanes, updated);
                output[v] = fma(updated, query_i, output[v]);
            }
        }
        if (position < rows.span.position) continue;  // A replayed token has no output.
        UNROLL for (int v = 0; v < kVectors; ++v) {
            write(rows.input_row(d.output, position) + output_at + v * kLanes, output[v]);
        }
    }
}

inline void delta_net(ThreadPool& threads, const DeltaNet& d) {
    auto rows_before = [&](int index) {
        size_t total = 0;
        for (const Span* span = d.spans; span < d.spans + index; ++span) {
            total += span->position + span->count - span->committed_len;
        }
        return total;
    };
    size_t scratch_bytes = rows_before(d.span_count) * delta_log_stride(d) * sizeof(float);
    float* scratch = static_cast<float*>(threads.scratch(scratch_bytes));
    auto rows_of = [&](int index) {
        return DeltaRows{d, d.spans[index], scratch + rows_before(index) * delta_log_stride(d)};
    };

    int heads = 2 * d.key_heads + d.value_heads;  // query heads, then key heads, then value heads
    threads.run(d.span_count * heads, [&](int task) {
        DeltaRows rows = rows_of(task / heads);
        int head = task % heads;
        int value_head = head - 2 * d.key_heads;
        if (value_head < 0) {
            float length = head < d.key_heads ? 1 / __builtin_sqrtf(float(d.key_size)) : 1;
            return convolve(rows, head * d.key_size, d.key_size, length);
        }
        convolve(rows, 2 * d.key_heads * d.key_size + value_head * d.value_size, d.value_size, 0);
        prepare_gates(rows, value_head);
    });
    threads.run(d.span_count * d.value_heads, [&](int task) {
        DeltaRows rows = rows_of(task / d.value_heads);
        for (int column = 0; column < d.value_size; column += kStateColumns) {
            run_recurrence(rows, task % d.value_heads, column);
        }
    });
}

}  // namespace
}  // namespace stoker
