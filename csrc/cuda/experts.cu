// The mixture of experts, apart from its matmuls. Each of a token's experts gets a copy of its row, and the copies are
// sorted by expert.
#include "matmul.h"

namespace stoker {

KERNEL(route, kPerPart, Rows scores, const float* scales, int normalize, Rows chosen, Rows weights) {
    int row = block_x(), lane = lane_index(), count = scores.width, top_k = chosen.width;
    if (!begin_and_wait(row < *scores.count && own_part() == 0)) return;
    const float* score = scores[row];
    float largest = 0;
    Rank last = ~Rank(0);
    for (int round = 0; round < top_k; ++round) {
        Rank next = 0;
        for (int i = lane; i < count; i += kWarpLanes) {
            if (Rank rank = rank_of(score[i], i); rank < last) next = max(next, rank);
        }
        last = warp_best(next);
        if (round == 0) largest = value_of(last);
    }
    for (int first = 0, kept = 0; first < count; first += kWarpLanes) {
        int i = first + lane;
        bool keeps = i < count && rank_of(score[i], i) >= last;
        uint32_t lanes = ballot(keeps);
        if (keeps) chosen[row][kept + count_ones(lanes & ((1u << lane) - 1))] = float(i);
        kept += count_ones(lanes);
    }
    sync_warp();
    auto weight_of = [&](int expert) { return exp(score[expert] - largest); };
    float total = sum_terms(normalize ? top_k : count, [&](float sum, int i) {
        return sum + weight_of(normalize ? int(chosen[row][i]) : i);
    });
    for (int i = lane; i < top_k; i += kWarpLanes) {
        int expert = int(chosen[row][i]);
        weights[row][i] = weight_of(expert) / total * scales[expert];
    }
}

constexpr int kMaxExperts = 4096;
struct SortMemory {
    int next[kMaxExperts];  // first each expert's count, and then its next free row
    int rows, groups;
};
constexpr Shape kSortShape = {.threads = 256, .shared_bytes = sizeof(SortMemory)};

// Fills row_of[token][chosen expert] and all `max_groups` groups, the unused ones with no rows. The order of the
// experts, and of their rows, differs from run to run. No result depends on it.
KERNEL(sort_by_expert, kSortShape, Rows chosen, int experts, int group_rows, int max_groups, ExpertGroup* groups,
       int* row_of) {
    begin_and_wait(true);
    SortMemory& memory = shared<SortMemory>();
    int copies = *chosen.count * chosen.width;
    auto each = [](int count, auto body) {
        for (int i = thread_index(); i < count; i += kSortShape.threads) body(i);
        sync_block();
    };
    if (thread_index() == 0) memory.rows = memory.groups = 0;
    each(experts, [&](int expert) { memory.next[expert] = 0; });
    each(copies, [&](int copy) { atomic_add(&memory.next[int(chosen.data[copy])], 1); });
    each(experts, [&](int expert) {
        int count = memory.next[expert];
        if (count == 0) return;
        int first = memory.next[expert] = atomic_add(&memory.rows, divide_up(count, 4) * 4);
        for (int done = 0; done < count; done += group_rows) {
            groups[atomic_add(&memory.groups, 1)] = {expert, first + done, min(count - done, group_rows)};
        }
    });
    for (int i = memory.groups + thread_index(); i < max_groups; i += kSortShape.threads) groups[i] = {};
    each(copies, [&](int copy) { row_of[copy] = atomic_add(&memory.next[int(chosen.data[copy])], 1); });
}

KERNEL(copy_to_experts, kPerValue, Rows x, const int* row_of, int top_k, Rows sorted, QuantizedRows quantized) {
    if (!begin_value(x)) return;
    int column = own_column();
    float value = x[block_x()][column];
    for (int i = 0; i < top_k; ++i) {
        int row = row_of[block_x() * top_k + i];
        sorted[row][column] = value;
        if (quantized.codes) quantized.write(row, column / kQuantGroup, value);
    }
}

KERNEL(sum_experts, kPerValue, Rows sorted, const int* row_of, Rows weights, Rows output) {
    if (!begin_value(output)) return;
    int row = block_x(), top_k = weights.width;
    float sum = 0;
    UNROLL_BY(4) for (int i = 0; i < top_k; ++i) {
        sum = fma(weights[row][i], sorted[row_of[row * top_k + i]][own_column()], sum);
    }
    output[row][own_column()] = sum;
}

}  // namespace stoker
