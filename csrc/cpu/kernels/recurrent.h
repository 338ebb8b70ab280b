// The parts of recurrent layers: the causal convolution, and the gated delta rule with its variant for Mamba-2.
//
// The delta rule runs token by token, so its result does not depend on how a prefill is chunked. Draft tokens run on a
// temporary copy of the state, and the next step replays the accepted ones from the log.
#pragma once

#include "rowwise.h"

namespace stoker {
namespace {

constexpr int kMinConvolutionColumns = 128, kMaxConvolutionColumns = 512;  // per task
constexpr int kStateColumns = 32;

// `op` is a copy, because the compiler would otherwise read its fields again after every store.
inline void convolve(const Convolution op, const Span& span, int first, int columns) {
    // A log's rows have no padding, so the inputs from before this step are copied to rows that do.
    alignas(64) float earlier[kMaxConvTaps - 1][kMaxConvolutionColumns] = {};
    for (int back = 1; back < op.tap_count; ++back) {
        copy_floats(earlier[back - 1], logged_row(span, op.log, span.position - back) + first, columns);
    }
    auto input = [&](int i) { return i < 0 ? earlier[-i - 1] : row_at(op.x, span.first_row + i) + first; };
    size_t tap_stride = padded(op.x.width);
    for (int index = 0; index < span.count; ++index) {
        // A task has too little of each row for the processor's own prefetching.
        int ahead = span.first_row + scalar_min(index + 2, span.count - 1);
        const float *next_input = row_at(op.x, ahead) + first, *next_output = row_at(op.output, ahead) + first;
        const float* inputs[kMaxConvTaps] = {};
        for (int tap = 0; tap < op.tap_count; ++tap) inputs[tap] = input(index + 1 - op.tap_count + tap);
        float* output = row_at(op.output, span.first_row + index) + first;
        for (int i = 0; i < columns; i += kLanes) {
            __builtin_prefetch(next_input + i);
            __builtin_prefetch(next_output + i, 1);
            Floats sum = op.bias ? load(op.bias + first + i) : Floats{};
            UNROLL for (int tap = 0; tap < kMaxConvTaps; ++tap) {
                if (tap == op.tap_count) break;
                sum = fma(load(inputs[tap] + i), load(op.taps + tap * tap_stride + first + i), sum);
            }
            write(output + i, zero_padding(activate(sum, op.activation), columns - i));
        }
    }
    for (int i = scalar_max(0, span.count - kLoggedTokens); i < span.count; ++i) {
        copy_floats(logged_row(span, op.log, span.position + i) + first, input(i), columns);
    }
}

inline void run(const Step& step, const Convolution& op) {
    int per_thread = padded(divide_up(op.x.width * step.spans.count, step.threads.size()));
    int columns = scalar_max(kMinConvolutionColumns, scalar_min(per_thread, kMaxConvolutionColumns));
    int parts = divide_up(op.x.width, columns);
    step.threads.run(step.spans.count * parts, [&](int task) {
        int first = task % parts * columns;
        convolve(op, step.spans[task / parts], first, scalar_min(columns, op.x.width - first));
    });
}

// The inputs of the delta rule, prepared in scratch memory. A token's row has its normalized queries, and then what a
// row of the log has: the normalized keys, the values, the decays and the betas. The last two are padded to 16.
struct DeltaInputs {
    const DeltaRule& op;
    float* scratch;

    INLINE int key_width() const { return op.key_heads * op.key_size; }
    INLINE int decays_at() const { return key_width() + op.output.width; }
    INLINE int betas_at() const { return (decays_at() + op.log.width) / 2; }
    INLINE float* queries(int row) const { return scratch + size_t(row) * (key_width() + op.log.width); }
    INLINE float* to_log(int row) const { return queries(row) + key_width(); }
};

inline void prepare_row(const DeltaInputs& inputs, int row) {
    const DeltaRule& op = inputs.op;
    const float* from = row_at(op.qkv, row);
    float* to = inputs.queries(row);
    for (int head = 0; head < 2 * op.key_heads; ++head, from += op.key_size, to += op.key_size) {
        float length = head < op.key_heads ? 1 / __builtin_sqrtf(float(op.key_size)) : 1;
        float factor = length / __builtin_sqrtf(sum_of_squares(from, op.key_size) + 1e-6f);
        for (int i = 0; i < op.key_size; i += kLanes) write(to + i, load(from + i) * factor);
    }
    copy_floats(to, from, op.output.width);
    for (int i = 0; i < inputs.betas_at() - inputs.decays_at(); i += kLanes) {
        Floats biased = load(row_at(op.decays, row) + i) + load(op.decay_biases + i);
        write(inputs.to_log(row) + inputs.decays_at() + i, delta_decay(biased, load(op.decay_rates + i)));
        Floats beta = activate(load(row_at(op.beta, row) + i), Activation::Sigmoid);
        write(inputs.to_log(row) + inputs.betas_at() + i, beta);
    }
}

// Mamba-2's x, B and C serve as the values, keys and queries, and its time steps as the betas.
inline void prepare_mamba_row(const DeltaInputs& inputs, int row) {
    const DeltaRule& op = inputs.op;
    const float* values = row_at(op.qkv, row);
    const float* keys = values + op.output.width;
    float* to_log = inputs.to_log(row);
    copy_floats(inputs.queries(row), keys + inputs.key_width(), inputs.key_width());
    copy_floats(to_log, keys, inputs.key_width());
    copy_floats(to_log + inputs.key_width(), values, op.output.width);
    for (int i = 0; i < inputs.betas_at() - inputs.decays_at(); i += kLanes) {
        Floats biased = load(row_at(op.decays, row) + i) + load(op.decay_biases + i);
        write(to_log + inputs.decays_at() + i, delta_decay(biased, load(op.decay_rates + i)));
        write(to_log + inputs.betas_at() + i, softplus(biased));
    }
}

// Runs the delta rule for kStateColumns columns of one value head's state S. For each token:
//   delta = beta * (value - decay * key S);  S = decay * S + outer(key, delta);  output = query S
// Mamba-2 leaves out `key S`, and adds `skip * value` to the output.
// The slot holds each head's state as [group of kStateColumns columns][key dimension][column].
template <bool IsMamba> void run_recurrence(const DeltaInputs& inputs, const Span& span, int head, int column) {
    constexpr int kVectors = kStateColumns / kLanes;
    const DeltaRule& op = inputs.op;
    int key_size = op.key_size;
    int key_at = op.key_head_of[head] * key_size;
    int output_at = head * op.value_size + column;
    alignas(64) float draft_state[kMaxHeadSize * kStateColumns];
    float* state = reinterpret_cast<float*>(span.slot + op.state_offset) + size_t(output_at) * key_size;

    int end = span.position + span.count;
    auto row_of = [&](int position) { return span.first_row + position - span.position; };
    auto token_at = [&](int position) {
        return position < span.position ? logged_row(span, op.log, position) : inputs.to_log(row_of(position));
    };

    // A chain is latency-bound, so `key S` is computed for the next token while this one updates S.
    Floats product[kVectors] = {};
    const float* token = token_at(span.committed_len);
    for (int i = 0; !IsMamba && i < key_size; ++i) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
            product[v] = fma(load(state + i * kStateColumns + v * kLanes), splat(token[key_at + i]), product[v]);
        }
    }
    for (int position = span.committed_len; position < end; ++position) {
        bool replayed = position < span.position;  // Such a token has no query and no output.
        int row = row_of(position);
        const float* key = token + key_at;
        const float* values = token + inputs.key_width() + output_at;
        const float* query = replayed ? key : inputs.queries(row) + key_at;
        float decay = token[inputs.decays_at() + head], beta = token[inputs.betas_at() + head];
        const float* old = state;
        if (position == span.commit_to) state = draft_state;  // From here on, the slot's state stays as it is.

        Floats delta[kVectors];
        Floats output[kVectors] = {};
        UNROLL for (int v = 0; v < kVectors; ++v) {
            Floats value = load(values + v * kLanes);
            delta[v] = (IsMamba ? value : value - product[v] * decay) * beta;
            product[v] = Floats{};
        }
        token = token_at(scalar_min(position + 1, end - 1));
        for (int i = 0; i < key_size; ++i) {
            Floats key_i = splat(key[i]), query_i = splat(query[i]), next_key_i = splat(token[key_at + i]);
            UNROLL for (int v = 0; v < kVectors; ++v) {
                Floats updated = fma(delta[v], key_i, load(old + i * kStateColumns + v * kLanes) * decay);
                write(state + i * kStateColumns + v * kLanes, updated);
                output[v] = fma(updated, query_i, output[v]);
                if (!IsMamba) product[v] = fma(updated, next_key_i, product[v]);
            }
        }
        if (replayed) continue;
        UNROLL for (int v = 0; v < kVectors; ++v) {
            if (IsMamba) output[v] = fma(load(values + v * kLanes), splat(op.skips[head]), output[v]);
            write(row_at(op.output, row) + output_at + v * kLanes, output[v]);
        }
    }
}

inline void run(const Step& step, const DeltaRule& op) {
    size_t bytes = size_t(op.qkv.count) * (op.key_heads * op.key_size + op.log.width) * sizeof(float);
    DeltaInputs inputs{op, static_cast<float*>(step.threads.scratch(bytes))};
    for_rows(step, op.qkv, [&](int row) { op.skips ? prepare_mamba_row(inputs, row) : prepare_row(inputs, row); });
    auto recur = op.skips ? run_recurrence<true> : run_recurrence<false>;
    int parts = op.output.width / kStateColumns;
    step.threads.run(step.spans.count * parts, [&](int task) {
        int column = task % parts * kStateColumns;
        recur(inputs, step.spans[task / parts], column / op.value_size, column % op.value_size);
    });
    for (const Span& span : step.spans) {
        for (int i = scalar_max(0, span.commit_to - span.position); i < span.count; ++i) {
            copy_floats(logged_row(span, op.log, span.position + i), inputs.to_log(span.first_row + i), op.log.width);
        }
    }
}

}  // namespace
}  // namespace stoker
