// The gated delta rule, token by token, so that no chunking can change a bit.
//
// Tentative tokens run on a copy of the state. Those that are kept are replayed from the log in the next step.
#pragma once

#include "rowwise.h"

namespace stoker {
namespace {

constexpr int kStateColumns = 32;

// A span's tokens from its first unsettled one on. A row has the convolved channels, then each head's decay and strength.
struct DeltaRows {
    const DeltaNet& d;
    const Span& span;
    float* prepared;

    INLINE int end() const { return span.position + span.count; }
    INLINE float* state() const { return reinterpret_cast<float*>(span.slot + d.slot_offset); }
    INLINE float* at(int position) const { return prepared + (position - span.settled) * delta_log_stride(d); }
    INLINE float* logged(int position) const {
        return state() + delta_state_floats(d) + position % kLoggedTokens * delta_log_stride(d);
    }
    INLINE float* in(const Rows& rows, int position) const {
        return row_of(rows, span.first_row + position - span.position);
    }
};

// `length` is what a query or key is scaled to. A value has none.
inline void convolve(const DeltaRows& rows, int channel, int size, float length) {
    const DeltaNet& d = rows.d;
    auto input = [&](int at) { return (at < rows.span.position ? rows.logged(at) : rows.in(d.mixed, at)) + channel; };
    for (int position = rows.span.settled; position < rows.end(); ++position) {
        const float* taps[kMaxConvolution];
        int first_tap = greater(0, d.taps - 1 - position);
        for (int tap = first_tap; tap < d.taps; ++tap) taps[tap] = input(position - d.taps + 1 + tap);
        float* output = rows.at(position) + channel;
        for (int i = 0; i < size; i += kLanes) {
            Floats sum{};
            for (int tap = first_tap; tap < d.taps; ++tap) {
                sum = fma(load(taps[tap] + i), load(d.convolution + tap * d.mixed.width + channel + i), sum);
            }
            write(output + i, activate(sum, Activation::Silu));
        }
        if (length == 0) continue;
        float factor = length / __builtin_sqrtf(sum_of_squares(output, size) + 1e-6f);
        for (int i = 0; i < size; i += kLanes) write(output + i, load(output + i) * factor);
    }
    for (int position = greater(rows.span.position, rows.end() - kLoggedTokens); position < rows.end(); ++position) {
        __builtin_memcpy(rows.logged(position) + channel, input(position), size * sizeof(float));
    }
}

struct Gates {
    float decay, strength;
};

inline void prepare_gates(const DeltaRows& rows, int head) {
    const DeltaNet& d = rows.d;
    for (int position = rows.span.settled; position < rows.end(); ++position) {
        float* logged = rows.logged(position) + d.mixed.width + 2 * head;
        if (position >= rows.span.position) {
            float x = rows.in(d.decays, position)[head] + d.decay_biases[head];
            float softplus = x > 20 ? x : __builtin_log1pf(__builtin_expf(x));
            // A state that decays into denormal numbers would be slow.
            float decay = __builtin_expf(greater(d.decay_rates[head] * softplus, -40.f));
            write(logged, Gates{decay, 1 / (1 + __builtin_expf(-rows.in(d.strengths, position)[head]))});
        }
        write(rows.at(position) + d.mixed.width + 2 * head, read<Gates>(logged));
    }
}

inline void recur(const DeltaRows& rows, int head, int column) {
    constexpr int kVectors = kStateColumns / kLanes;
    const DeltaNet& d = rows.d;
    int query_at = d.key_head_of[head] * d.key_size, key_at = query_at + d.key_heads * d.key_size;
    int output_at = head * d.value_size + column, value_at = 2 * d.key_heads * d.key_size + output_at;
    alignas(64) float tentative[kMaxHeadSize * kStateColumns];
    float* state = rows.state() + size_t(output_at) * d.key_size;

    for (int position = rows.span.settled; position < rows.end(); ++position) {
        const float *row = rows.at(position), *query = row + query_at, *key = row + key_at, *old = state;
        if (position == rows.span.settling) state = tentative;
        auto [decay, strength] = read<Gates>(row + d.mixed.width + 2 * head);

        Floats change[kVectors] = {}, output[kVectors] = {};
        for (int i = 0; i < d.key_size; ++i) {
            UNROLL for (int v = 0; v < kVectors; ++v) {
                change[v] = fma(load(old + i * kStateColumns + v * kLanes), splat(key[i]), change[v]);
            }
        }
        UNROLL for (int v = 0; v < kVectors; ++v) {
            change[v] = (load(row + value_at + v * kLanes) - change[v] * decay) * strength;
        }
        for (int i = 0; i < d.key_size; ++i) {
            Floats key_i = splat(key[i]), query_i = splat(query[i]);
            UNROLL for (int v = 0; v < kVectors; ++v) {
                Floats updated = fma(change[v], key_i, load(old + i * kStateColumns + v * kLanes) * decay);
                write(state + i * kStateColumns + v * kLanes, updated);
                output[v] = fma(updated, query_i, output[v]);
            }
        }
        if (position < rows.span.position) continue;
        UNROLL for (int v = 0; v < kVectors; ++v) write(rows.in(d.output, position) + output_at + v * kLanes, output[v]);
    }
}

inline void delta_net(Workers& workers, const DeltaNet& d) {
    auto rows_before = [&](int index) {
        size_t total = 0;
        for (const Span* span = d.spans; span < d.spans + index; ++span) total += span->position + span->count - span->settled;
        return total;
    };
    float* scratch = static_cast<float*>(workers.scratch(rows_before(d.span_count) * delta_log_stride(d) * sizeof(float)));
    auto rows_of = [&](int index) { return DeltaRows{d, d.spans[index], scratch + rows_before(index) * delta_log_stride(d)}; };

    int heads = 2 * d.key_heads + d.value_heads;
    workers.run(d.span_count * heads, [&](int task) {
        DeltaRows rows = rows_of(task / heads);
        int head = task % heads, value_head = head - 2 * d.key_heads;
        if (value_head < 0) {
            float length = head < d.key_heads ? 1 / __builtin_sqrtf(float(d.key_size)) : 1;
            return convolve(rows, head * d.key_size, d.key_size, length);
        }
        convolve(rows, 2 * d.key_heads * d.key_size + value_head * d.value_size, d.value_size, 0);
        prepare_gates(rows, value_head);
    });
    workers.run(d.span_count * d.value_heads, [&](int task) {
        DeltaRows rows = rows_of(task / d.value_heads);
        for (int column = 0; column < d.value_size; column += kStateColumns) recur(rows, task % d.value_heads, column);
    });
}

}  // namespace
}  // namespace stoker
