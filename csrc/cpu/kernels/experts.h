// The mixture of experts: each token is routed to its top-k experts, and each expert runs on all its tokens at once.
// HeadLinear is the same grouped matmul, with a matrix for each head.
#pragma once

#include "matmul.h"

namespace stoker {
namespace {

constexpr int kMaxExpertGroups = 32;  // The graph checks this.

// Keeps the highest of score_of(index), in order of index. A tie goes to the lower index, and NaN still gives valid
// indices.
template <class Score> void choose_top(Score score_of, int count, int top_k, float* chosen, float* kept) {
    int lowest = 0;  // the last of the lowest kept scores
    for (int index = 0; index < count; ++index) {
        int place = scalar_min(index, top_k - 1);
        float score = score_of(index);
        if (index >= top_k) {
            if (!(score > kept[lowest])) continue;
            for (int i = lowest; i < place; ++i) chosen[i] = chosen[i + 1], kept[i] = kept[i + 1];
        }
        chosen[place] = float(index);
        kept[place] = score;
        lowest = 0;
        for (int i = 1; i <= place; ++i) lowest = kept[i] <= kept[lowest] ? i : lowest;
    }
}

inline float sigmoid(float x) { return activate(splat(x), Activation::Sigmoid)[0]; }

// Fills `chosen` with one token's experts, and `kept` with the values by which they were ranked.
inline void choose_experts(const Route& op, const float* scores, float* chosen, float* kept) {
    int count = op.scores.width, size = count / op.groups;
    auto value = [&](int expert) {
        return op.sigmoid ? sigmoid(scores[expert]) + (op.bias ? op.bias[expert] : 0) : scores[expert];
    };
    if (op.groups == op.top_groups) return choose_top(value, count, op.chosen.width, chosen, kept);
    auto group_value = [&](int group) {
        float indices[2], best[2] = {};
        choose_top([&](int i) { return value(group * size + i); }, size, op.sigmoid ? 2 : 1, indices, best);
        return best[0] + best[1];
    };
    float groups[kMaxExpertGroups], group_values[kMaxExpertGroups];
    choose_top(group_value, op.groups, op.top_groups, groups, group_values);
    auto expert_at = [&](int i) { return int(groups[i / size]) * size + i % size; };
    choose_top([&](int i) { return value(expert_at(i)); }, op.top_groups * size, op.chosen.width, chosen, kept);
    for (int i = 0; i < op.chosen.width; ++i) chosen[i] = float(expert_at(int(chosen[i])));
}

inline void run(const Step& step, const Route& op) {
    int top_k = op.chosen.width;
    for_rows(step, op.scores.count, op.scores.width * top_k, [&](int row) {
        const float* scores = row_at(op.scores, row);
        float* chosen = row_at(op.chosen, row);
        float* weights = row_at(op.weights, row);
        choose_experts(op, scores, chosen, weights);
        float total = 1;
        if (op.sigmoid) {
            for (int i = 0; i < top_k; ++i) weights[i] = sigmoid(scores[int(chosen[i])]);
            auto add = [&](Floats sums, int i) { return sums + load(weights + i); };
            if (op.normalize) total = sum_terms(0, top_k, add) + op.epsilon;
        } else {
            float largest = weights[0];
            for (int i = 1; i < top_k; ++i) largest = scalar_max(largest, weights[i]);
            const Rows& covered = op.normalize ? op.weights : op.scores;
            total = sum_terms(0, covered.width, [&](Floats sums, int i) {
                return sums + zero_padding(exp(load(row_at(covered, row) + i) - largest), covered.width - i);
            });
            for (int i = 0; i < top_k; ++i) weights[i] = exp(splat(weights[i] - largest))[0];
        }
        for (int i = 0; i < top_k; ++i) weights[i] = weights[i] / total * op.scales[int(chosen[i])];
    });
}

constexpr int kGroupRows = kMaxPanelTiles * kTileTokens;

// Consecutive rows that go to one expert or head, and that form one panel of the matmul.
struct RowGroup {
    int index, first_row, count;
};

// Each of a token's experts gets a copy of its row. The copies are sorted by expert, and each expert's copies
// begin at a tile boundary.
struct SortedRows {
    List<RowGroup> groups;
    const int* row_of;  // [token][chosen expert]
    int count;          // with padding
};

inline SortedRows sort_by_expert(ThreadPool& threads, const Experts& op) {
    int top_k = op.chosen.width;
    int copies = op.x.count * top_k;
    int max_groups = op.experts.count + copies / kGroupRows;
    size_t bytes = max_groups * sizeof(RowGroup) + size_t(op.experts.count + copies) * sizeof(int);
    auto* groups = static_cast<RowGroup*>(threads.scratch(bytes, 1));
    int* next = reinterpret_cast<int*>(groups + max_groups);  // first each expert's count, and then its next free row
    int* row_of = next + op.experts.count;
    auto expert_of = [&](int copy) { return int(row_at(op.chosen, copy / top_k)[copy % top_k]); };

    __builtin_memset(next, 0, op.experts.count * sizeof(int));
    for (int copy = 0; copy < copies; ++copy) ++next[expert_of(copy)];
    int rows = 0, group_count = 0;
    for (int expert = 0; expert < op.experts.count; ++expert) {
        int count = next[expert];
        next[expert] = rows;
        for (int done = 0; done < count; done += kGroupRows) {
            groups[group_count++] = {expert, rows + done, scalar_min(count - done, kGroupRows)};
        }
        rows += divide_up(count, kTileTokens) * kTileTokens;
    }
    for (int copy = 0; copy < copies; ++copy) row_of[copy] = next[expert_of(copy)]++;
    return {{groups, group_count}, row_of, rows};
}

// Multiplies each group by its matrix. matrix_of(index, 1) is the up projection of Epilogue::Gate.
template <class MatrixOf>
void multiply_groups(ThreadPool& threads, List<RowGroup> groups, MatrixOf matrix_of, const Rows& input,
                     Epilogue epilogue, Activation activation, const Rows& output) {
    auto first = [&](const RowGroup& group) { return matrix_of(group.index, 0); };
    auto second = [&](const RowGroup& group) { return matrix_of(group.index, 1); };
    PlaneSet planes = 0;
    for (const RowGroup& group : groups) planes |= start_planes(first(group)) | start_planes(second(group));
    auto end_of = [&](int row) {
        const RowGroup* group = groups.data;
        while (row >= group->first_row + group->count) ++group;
        return group->first_row + group->count;
    };
    QuantizedInput int8_input = planes ? quantize(threads, input, end_of, planes) : QuantizedInput{};
    threads.run(groups.count, divide_up(output.width, kStripRows), [&](int index, int strip) {
        const RowGroup& group = groups[index];
        Product products[] = {{first(group), output}, {second(group), output}};
        TokenPanel panel{input, int8_input, group.first_row / kTileTokens, group.count};
        run_strip(products, strip, panel, epilogue, activation);
    });
}

inline Rows scratch_rows(const Step& step, int count, int width, int area) {
    int stride = padded(width) + kStripRows;
    void* data = step.threads.scratch(size_t(count) * stride * sizeof(float), area);
    return {static_cast<float*>(data), count, width, stride};
}

inline void run(const Step& step, const HeadLinear& op) {
    int heads = op.matrices.count, tokens = op.x.count;
    if (tokens == 0) return;
    int head_rows = divide_up(tokens, kTileTokens) * kTileTokens, per_head = divide_up(tokens, kGroupRows);
    auto* groups = static_cast<RowGroup*>(step.threads.scratch(size_t(heads) * per_head * sizeof(RowGroup), 1));
    for (int i = 0; i < heads * per_head; ++i) {
        int head = i / per_head, done = i % per_head * kGroupRows;
        groups[i] = {head, head * head_rows + done, scalar_min(tokens - done, kGroupRows)};
    }
    Rows input = scratch_rows(step, heads * head_rows, op.matrices[0].columns, 2);
    Rows output = scratch_rows(step, heads * head_rows, op.matrices[0].rows, 3);
    for_rows(step, heads * tokens, input.width, [&](int i) {
        int head = i / tokens, token = i % tokens;
        const float* own = row_at(op.x, token) + head * (op.x.width / heads);
        copy_floats(row_at(input, head * head_rows + token), own, input.width);
    });
    auto matrix_of = [&](int head, int) { return op.matrices[head]; };
    multiply_groups(step.threads, {groups, heads * per_head}, matrix_of, input, Epilogue::Store, Activation::Identity,
                    output);
    for_rows(step, heads * tokens, output.width, [&](int i) {
        int head = i / tokens, token = i % tokens;
        float* own = row_at(op.output, token) + head * output.width;
        copy_floats(own, row_at(output, head * head_rows + token), output.width);
    });
}

inline void run(const Step& step, const Experts& op) {
    if (op.x.count == 0) return;
    int top_k = op.chosen.width;
    SortedRows sorted = sort_by_expert(step.threads, op);
    Rows hidden = scratch_rows(step, sorted.count, op.x.width, 2);  // the experts' inputs, and later their outputs
    Rows inner = scratch_rows(step, sorted.count, op.experts[0].gate.rows, 3);
    auto copy_at = [&](int copy) { return row_at(hidden, sorted.row_of[copy]); };

    for_rows(step, op.x.count * top_k, op.x.width, [&](int copy) {
        copy_floats(copy_at(copy), row_at(op.x, copy / top_k), op.x.width);
    });
    auto gate_or_up = [&](int expert, int up) { return up ? op.experts[expert].up : op.experts[expert].gate; };
    auto down = [&](int expert, int) { return op.experts[expert].down; };
    multiply_groups(step.threads, sorted.groups, gate_or_up, hidden, Epilogue::Gate, op.activation, inner);
    multiply_groups(step.threads, sorted.groups, down, inner, Epilogue::Store, Activation::Identity, hidden);
    int strips = divide_up(op.output.width, kStripRows);
    for_rows(step, op.x.count * strips, top_k * kStripRows, [&](int index) {
        int token = index / strips, first = index % strips * kStripRows;
        const float* weights = row_at(op.weights, token);
        for (int column = first; column < first + kStripRows; column += kLanes) {
            Floats sum{};
            for (int i = 0; i < top_k; ++i) {
                sum = fma(splat(weights[i]), load(copy_at(token * top_k + i) + column), sum);
            }
            write(row_at(op.output, token) + column, zero_padding(sum, op.output.width - column));
        }
    });
}

}  // namespace
}  // namespace stoker
