// The mixture of experts, apart from its matmuls. Each of a token's experts gets a copy of its row, and the copies are
// sorted by expert.
#include "matmul.h"

namespace stoker {

// Returns the lowest of the `top_k` highest rank_at(index), for the indices below `count`.
template <class RankAt> INLINE Rank lowest_kept(int count, int top_k, RankAt rank_at) {
    Rank last = ~Rank(0);
    for (int round = 0; round < top_k; ++round) {
        Rank next = 0;
        for (int i = lane_index(); i < count; i += kWarpLanes) {
            if (Rank rank = rank_at(i); rank < last) next = max(next, rank);
        }
        last = warp_best(next);
    }
    return last;
}

struct Scoring {
    const float* bias;  // may be null
    int sigmoid, normalize;
    float epsilon;
    int groups, top_groups;  // There is at most one group for each lane.
};

KERNEL(route, kPerPart, Rows scores, const float* scales, Scoring scoring, Rows chosen, Rows weights) {
    int row = block_x(), lane = lane_index(), count = scores.width, top_k = chosen.width;
    if (!begin_and_wait(row < *scores.count && own_part() == 0)) return;
    const float* score = scores[row];
    auto sigmoid = [&](int expert) { return activate(score[expert], Activation::Sigmoid); };
    auto own_rank = [&](int i) {
        return rank_of(scoring.sigmoid ? sigmoid(i) + (scoring.bias ? scoring.bias[i] : 0) : score[i], i);
    };
    int size = count / scoring.groups;
    uint32_t groups = ~0u;  // a bit for each chosen group
    if (scoring.top_groups < scoring.groups) {
        Rank best = 0, second = 0;
        for (int i = lane * size; i < min(count, (lane + 1) * size); ++i) {
            Rank rank = own_rank(i);
            second = max(second, min(best, rank));
            best = max(best, rank);
        }
        Rank rank = best ? rank_of(value_of(best) + (scoring.sigmoid ? value_of(second) : 0), lane) : 0;
        groups = ballot(rank >= lowest_kept(scoring.groups, scoring.top_groups, [&](int) { return rank; }));
    }
    auto rank_at = [&](int i) { return groups == ~0u || groups >> i / size & 1 ? own_rank(i) : 0; };
    Rank last = lowest_kept(count, top_k, rank_at);
    for (int first = 0, kept = 0; first < count; first += kWarpLanes) {
        int i = first + lane;
        bool keeps = i < count && rank_at(i) >= last;
        uint32_t lanes = ballot(keeps);
        if (keeps) chosen[row][kept + count_ones(lanes & ((1u << lane) - 1))] = float(i);
        kept += count_ones(lanes);
    }
    sync_warp();
    float largest = value_of(lowest_kept(count, 1, rank_at));
    auto weight_of = [&](int expert) { return scoring.sigmoid ? sigmoid(expert) : exp(score[expert] - largest); };
    float total = sum_terms(scoring.normalize ? top_k : count, [&](float sum, int i) {
        return sum + weight_of(scoring.normalize ? int(chosen[row][i]) : i);
    });
    if (scoring.sigmoid) total = scoring.normalize ? total + scoring.epsilon : 1;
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
