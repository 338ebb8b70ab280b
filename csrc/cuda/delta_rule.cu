// The gated delta rule and its variant for Mamba-2, for keys of KEY_SIZE.
//
// cpu/kernels/recurrent.h describes how drafts are logged and replayed.
#include "step.h"

namespace stoker {

constexpr int kKeySize = KEY_SIZE;

// A token's prepared inputs. A row of `to_log` has the normalized keys, the values, the decays and the betas.
struct DeltaInputs {
    Rows queries, to_log;
    int value_heads, value_size;

    INLINE int decays_at() const { return queries.width + value_heads * value_size; }
    INLINE int betas_at() const { return (decays_at() + to_log.width) / 2; }
};

// Its parts are the query heads, the key heads, the value heads, and one for the decays and the betas.
KERNEL(prepare_delta_rule, kPerPart, Rows qkv, Rows decays, Rows betas, const float* rates, const float* biases,
       DeltaInputs to) {
    int row = block_x(), lane = lane_index(), key_heads = to.queries.width / kKeySize;
    int value_head = own_part() - 2 * key_heads;
    if (!begin_and_wait(row < *qkv.count && value_head <= to.value_heads)) return;
    if (value_head < 0) {
        bool is_query = own_part() < key_heads;
        const float* from = qkv[row] + own_part() * kKeySize;
        float* head = (is_query ? to.queries[row] : to.to_log[row]) + own_part() % key_heads * kKeySize;
        float squares = sum_terms(kKeySize, [&](float sum, int i) { return fma(from[i], from[i], sum); });
        float factor = (is_query ? 1 / sqrt(float(kKeySize)) : 1) / sqrt(squares + 1e-6f);
        for (int i = lane; i < kKeySize; i += kWarpLanes) head[i] = from[i] * factor;
    } else if (value_head < to.value_heads) {
        int first = to.queries.width + value_head * to.value_size;
        for (int i = lane; i < to.value_size; i += kWarpLanes) {
            to.to_log[row][first + i] = qkv[row][to.queries.width + first + i];
        }
    } else {
        // The padding gets what the CPU computes from zeros, so that an exported slot has the same bytes.
        for (int i = lane; i < to.betas_at() - to.decays_at(); i += kWarpLanes) {
            bool used = i < to.value_heads;
            to.to_log[row][to.decays_at() + i] = used ? delta_decay(decays[row][i] + biases[i], rates[i]) : 1;
            to.to_log[row][to.betas_at() + i] = used ? activate(betas[row][i], Activation::Sigmoid) : 0.5f;
        }
    }
}

// Mamba-2's x, B and C serve as the values, keys and queries, and its time steps as the betas. The parts are as above.
KERNEL(prepare_mamba, kPerPart, Rows xbc, Rows time_steps, const float* rates, const float* biases, DeltaInputs to) {
    int row = block_x(), lane = lane_index(), key_heads = to.queries.width / kKeySize;
    int value_head = own_part() - 2 * key_heads;
    if (!begin_and_wait(row < *xbc.count && value_head <= to.value_heads)) return;
    if (value_head < 0) {
        const float* from = xbc[row] + to.value_heads * to.value_size + own_part() * kKeySize;
        float* head = (own_part() < key_heads ? to.to_log[row] : to.queries[row]) + own_part() % key_heads * kKeySize;
        for (int i = lane; i < kKeySize; i += kWarpLanes) head[i] = from[i];
    } else if (value_head < to.value_heads) {
        int first = value_head * to.value_size;
        for (int i = lane; i < to.value_size; i += kWarpLanes) {
            to.to_log[row][to.queries.width + first + i] = xbc[row][first + i];
        }
    } else {
        for (int i = lane; i < to.betas_at() - to.decays_at(); i += kWarpLanes) {
            bool used = i < to.value_heads;
            float biased = used ? time_steps[row][i] + biases[i] : 0;
            to.to_log[row][to.decays_at() + i] = used ? delta_decay(biased, rates[i]) : 1;
            to.to_log[row][to.betas_at() + i] = softplus(biased);
        }
    }
}

struct RecurrenceMemory {
    alignas(16) float state[kKeySize][kWarpLanes];
    struct Token {
        alignas(16) float key[kKeySize], query[kKeySize];
        float values[kWarpLanes], decay, beta;
    } tokens[2];  // The next token is fetched while this one is computed.
};
constexpr Shape kRecurrenceShape = {.threads = kWarpLanes, .shared_bytes = sizeof(RecurrenceMemory), .y = kWarpLanes};

// It is launched over spans and the output's columns. A lane runs all tokens for one column of one head's state.
// Only Mamba-2 has `skips`.
KERNEL(delta_rule, kRecurrenceShape, const Step* step, DeltaInputs inputs, const float* skips, const int* key_head_of,
       size_t state_offset, RowLog log, Rows output) {
    if (!begin_and_wait(block_x() < step->span_count)) return;
    RecurrenceMemory& memory = shared<RecurrenceMemory>();
    Span span = step->span(block_x());
    int lane = lane_index(), first_column = block_y() * kWarpLanes, head = first_column / inputs.value_size;
    int key_at = key_head_of[head] * kKeySize, end = span.position + span.count;
    float* stored = reinterpret_cast<float*>(span.slot + state_offset) + size_t(first_column) * kKeySize + lane;

    auto fetch = [&](int position) {
        bool replayed = position < span.position;  // Such a token has no query and no output.
        int row = span.first_row + position - span.position;
        const float* from = replayed ? log.row(span, position) : inputs.to_log[row];
        const float* query = replayed ? from : inputs.queries[row];
        auto& to = memory.tokens[position % 2];
        for (int i = 4 * lane; i < kKeySize; i += 4 * kWarpLanes) {
            copy_async<16>(to.key + i, from + key_at + i, true);
            copy_async<16>(to.query + i, query + key_at + i, true);
        }
        copy_async<4>(to.values + lane, from + inputs.queries.width + first_column + lane, true);
        if (lane == 0) copy_async<4>(&to.decay, from + inputs.decays_at() + head, true);
        if (lane == 0) copy_async<4>(&to.beta, from + inputs.betas_at() + head, true);
        commit_copies();
    };
    for (int i = 0; i < kKeySize; ++i) copy_async<4>(&memory.state[i][lane], stored + i * kWarpLanes, true);
    fetch(span.committed_len);

    for (int position = span.committed_len; position < end; ++position) {
        wait_for_copies<0>();
        sync_warp();
        if (position + 1 < end) fetch(position + 1);
        const auto& token = memory.tokens[position % 2];
        float decay = token.decay, value = token.values[lane], delta = 0, sum = 0;
        if (!skips) {
            UNROLL_BY(32) for (int i = 0; i < kKeySize; ++i) delta = fma(memory.state[i][lane], token.key[i], delta);
        }
        delta = (value - delta * decay) * token.beta;
        for (int first = 0; first < kKeySize; first += 16) {
            auto key = load<float, 16>(token.key + first), query = load<float, 16>(token.query + first);
            float updated[16];
            UNROLL for (int i = 0; i < 16; ++i) updated[i] = fma(delta, key[i], memory.state[first + i][lane] * decay);
            UNROLL for (int i = 0; i < 16; ++i) {
                memory.state[first + i][lane] = updated[i];
                sum = fma(updated[i], query[i], sum);
            }
        }
        if (skips) sum = fma(value, skips[head], sum);
        if (position >= span.position) output[span.first_row + position - span.position][first_column + lane] = sum;
        if (position + 1 != span.commit_to) continue;
        UNROLL_BY(16) for (int i = 0; i < kKeySize; ++i) stored[i * kWarpLanes] = memory.state[i][lane];
    }
}

}  // namespace stoker
