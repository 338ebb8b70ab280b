#include "moe.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "require.h"

namespace stoker {

Combine gated_by(Activation activation) {
    require(activation == Activation::Silu || activation == Activation::Gelu, "a gate is silu or gelu");
    return activation == Activation::Silu ? Combine::SwiGlu : Combine::GeGlu;
}

void Experts::check(int width, int count) const {
    gated_by(activation);
    size_t all = count;
    require(gates.size() == all && ups.size() == all && downs.size() == all && scales.size() == all && active > 0 &&
                active <= count,
            "the experts do not match their router");
    int inner = gates[0].rows;
    auto shaped = [](const Matrix& matrix, int rows, int columns) { return matrix.rows == rows && matrix.columns == columns; };
    for (size_t i = 0; i < all; ++i) {
        require(shaped(gates[i], inner, width) && shaped(ups[i], inner, width) && shaped(downs[i], width, inner),
                "an expert does not match its input");
    }
}

// Among equal scores the lower expert wins. Scores that are not numbers still give valid experts.
void ExpertMixer::route(const Experts& experts, const float* scores, Choice* choices) {
    int count = int(experts.gates.size()), kept = 0;
    for (int expert = 0; expert < count; ++expert) {
        int place = kept;
        while (place > 0 && scores[expert] > choices[place - 1].weight) --place;
        if (place == experts.active) continue;
        kept = std::min(kept + 1, experts.active);
        std::copy_backward(choices + place, choices + kept - 1, choices + kept);
        choices[place] = {expert, scores[expert], 0};
    }
    float top = choices[0].weight, total = 0;
    for (int i = 0; i < (experts.normalize ? kept : count); ++i) {
        total += std::exp((experts.normalize ? choices[i].weight : scores[i]) - top);
    }
    for (Choice* choice = choices; choice < choices + kept; ++choice) {
        choice->weight = std::exp(choice->weight - top) / total * experts.scales[choice->expert];
    }
    std::sort(choices, choices + kept, [](const Choice& a, const Choice& b) { return a.expert < b.expert; });
}

// Gives each choice its row, and returns the number of rows.
int ExpertMixer::group_rows(const Experts& experts, int tile_tokens) {
    std::vector<int> next(experts.gates.size());
    for (const Choice& choice : choices_) ++next[choice.expert];
    gated_groups_.clear(), down_groups_.clear();
    int rows = 0;
    for (size_t i = 0; i < next.size(); ++i) {
        int count = next[i];
        next[i] = rows;
        for (int done = 0; done < count; done += kMaxGroupTokens) {
            int part = std::min(count - done, kMaxGroupTokens);
            gated_groups_.push_back({rows + done, part, experts.gates[i], experts.ups[i]});
            down_groups_.push_back({rows + done, part, experts.downs[i], experts.downs[i]});
        }
        rows += (count + tile_tokens - 1) / tile_tokens * tile_tokens;
    }
    for (Choice& choice : choices_) choice.row = next[choice.expert]++;
    return rows;
}

void ExpertMixer::mix(const Kernels& kernels, Workers& workers, const Experts& experts, const Rows& input,
                      const Rows& scores, const Rows& output) {
    if (input.count == 0) return;
    auto row_of = [](const Rows& rows, int row) { return rows.data + size_t(row) * rows.stride; };
    auto choices_of = [&](int token) { return std::span(choices_).subspan(size_t(token) * experts.active, experts.active); };
    choices_.resize(size_t(input.count) * experts.active);
    workers.run(input.count, [&](int token) { route(experts, row_of(scores, token), choices_of(token).data()); });

    int count = group_rows(experts, kernels.tile_tokens), groups = int(gated_groups_.size());
    auto rows_in = [&](AlignedMemory& memory, int width) {
        int stride = (width + kStripRows - 1) / kStripRows * kStripRows + kStripRows;
        return Rows{static_cast<float*>(memory.reserve(size_t(count) * stride * sizeof(float))), count, width, stride};
    };
    Rows outer = rows_in(outer_, input.width), inner = rows_in(inner_, experts.gates[0].rows);
    workers.run(input.count, [&](int token) {
        for (const Choice& choice : choices_of(token)) {
            std::copy_n(row_of(input, token), input.width, row_of(outer, choice.row));
        }
    });
    kernels.project_groups(workers, outer, gated_groups_.data(), groups, gated_by(experts.activation), inner);
    kernels.project_groups(workers, inner, down_groups_.data(), groups, Combine::Store, outer);
    workers.run(input.count, [&](int token) {
        float* sum = row_of(output, token);
        std::fill_n(sum, output.width, 0.f);
        for (const Choice choice : choices_of(token)) {
            const float* part = row_of(outer, choice.row);
            for (int i = 0; i < output.width; ++i) sum[i] += choice.weight * part[i];
        }
    });
}

}  // namespace stoker
