#include "moe.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "require.h"

namespace stoker {

Epilogue gated_epilogue(Activation activation) {
    require(activation == Activation::Silu || activation == Activation::Gelu,
            "the activation of a gated MLP must be silu or gelu");
    return activation == Activation::Silu ? Epilogue::SwiGlu : Epilogue::GeGlu;
}

void Experts::check(int width, int count) const {
    gated_epilogue(activation);
    size_t expected = count;
    require(gates.size() == expected && ups.size() == expected && downs.size() == expected &&
                scales.size() == expected && top_k > 0 && top_k <= count,
            "the number of experts, their scales or top_k do not match the router's scores");
    int intermediate = gates[0].rows;
    auto has_shape = [](const Matrix& matrix, int rows, int columns) {
        return matrix.rows == rows && matrix.columns == columns;
    };
    for (size_t i = 0; i < expected; ++i) {
        require(has_shape(gates[i], intermediate, width) && has_shape(ups[i], intermediate, width) &&
                    has_shape(downs[i], width, intermediate),
                "an expert's shape does not match its input");
    }
}

// Writes one token's top-k experts and their weights, in order of expert index. A tie goes to the lower index, and NaN
// scores still give valid indices.
void MoeExecutor::route(const Experts& experts, const float* scores, Assignment* assignments) {
    int count = int(experts.gates.size());
    int kept = 0;
    // An insertion sort by descending score, which `weight` holds for now.
    for (int expert = 0; expert < count; ++expert) {
        int place = kept;
        while (place > 0 && scores[expert] > assignments[place - 1].weight) --place;
        if (place == experts.top_k) continue;
        kept = std::min(kept + 1, experts.top_k);
        std::copy_backward(assignments + place, assignments + kept - 1, assignments + kept);
        assignments[place] = {expert, scores[expert], 0};
    }

    // The softmax is over the top-k scores if they are normalized, and otherwise over all scores.
    float max_score = assignments[0].weight;
    float total = 0;
    for (int i = 0; i < (experts.normalize ? kept : count); ++i) {
        total += std::exp((experts.normalize ? assignments[i].weight : scores[i]) - max_score);
    }
    for (Assignment* assignment = assignments; assignment < assignments + kept; ++assignment) {
        assignment->weight = std::exp(assignment->weight - max_score) / total * experts.scales[assignment->expert];
    }
    std::sort(assignments, assignments + kept, [](const auto& a, const auto& b) { return a.expert < b.expert; });
}

// Gives each assignment a row, so that an expert's rows are consecutive and start on a tile boundary. Builds the groups
// for the two matmuls, and returns the number of rows, padding included.
int MoeExecutor::group_rows(const Experts& experts, int tile_tokens) {
    // A counting sort: `next` first holds each expert's count, and then its next free row.
    std::vector<int> next(experts.gates.size());
    for (const Assignment& assignment : assignments_) ++next[assignment.expert];
    gated_groups_.clear();
    down_groups_.clear();
    int rows = 0;
    for (size_t i = 0; i < next.size(); ++i) {
        int count = next[i];
        next[i] = rows;
        for (int done = 0; done < count; done += kMaxExpertGroupRows) {
            int size = std::min(count - done, kMaxExpertGroupRows);
            gated_groups_.push_back({rows + done, size, experts.gates[i], experts.ups[i]});
            down_groups_.push_back({rows + done, size, experts.downs[i], experts.downs[i]});
        }
        rows += (count + tile_tokens - 1) / tile_tokens * tile_tokens;
    }
    for (Assignment& assignment : assignments_) assignment.row = next[assignment.expert]++;
    return rows;
}

void MoeExecutor::run(const Kernels& kernels, ThreadPool& threads, const Experts& experts, const Rows& input,
                      const Rows& scores, const Rows& output) {
    if (input.count == 0) return;
    auto row_at = [](const Rows& rows, int row) { return rows.data + size_t(row) * rows.stride; };
    auto assignments_of = [&](int token) {
        return std::span(assignments_).subspan(size_t(token) * experts.top_k, experts.top_k);
    };
    assignments_.resize(size_t(input.count) * experts.top_k);
    threads.run(input.count, [&](int token) { route(experts, row_at(scores, token), assignments_of(token).data()); });

    int count = group_rows(experts, kernels.tile_tokens);
    int groups = int(gated_groups_.size());
    auto allocate_rows = [&](AlignedMemory& memory, int width) {
        int stride = (width + kStripRows - 1) / kStripRows * kStripRows + kStripRows;
        return Rows{static_cast<float*>(memory.reserve(size_t(count) * stride * sizeof(float))), count, width, stride};
    };
    Rows hidden = allocate_rows(hidden_, input.width);  // the experts' inputs, and later their outputs
    Rows intermediate = allocate_rows(intermediate_, experts.gates[0].rows);
    threads.run(input.count, [&](int token) {
        for (const Assignment& assignment : assignments_of(token)) {
            std::copy_n(row_at(input, token), input.width, row_at(hidden, assignment.row));
        }
    });
    kernels.grouped_linear(threads, hidden, gated_groups_.data(), groups, gated_epilogue(experts.activation),
                           intermediate);
    kernels.grouped_linear(threads, intermediate, down_groups_.data(), groups, Epilogue::Store, hidden);
    threads.run(input.count, [&](int token) {
        float* sum = row_at(output, token);
        std::fill_n(sum, output.width, 0.f);
        for (const Assignment assignment : assignments_of(token)) {
            const float* expert_output = row_at(hidden, assignment.row);
            for (int i = 0; i < output.width; ++i) sum[i] += assignment.weight * expert_output[i];
        }
    });
}

}  // namespace stoker
