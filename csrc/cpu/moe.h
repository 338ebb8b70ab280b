// A mixture of experts: tokens are routed, grouped by expert, multiplied, and summed again in order of expert.
#pragma once

#include <vector>

#include "aligned.h"
#include "kernels.h"

namespace stoker {

struct Experts {
    std::vector<Matrix> gates, ups, downs;
    std::vector<float> scales;  // each expert's own factor
    int active;
    bool normalize;  // the active experts' probabilities are scaled to a sum of 1
    Activation activation;

    void check(int width, int count) const;
};

Combine gated_by(Activation activation);

// Its memory serves one layer after the other.
class ExpertMixer {
public:
    void mix(const Kernels&, Workers&, const Experts&, const Rows& input, const Rows& scores, const Rows& output);

private:
    struct Choice {
        int expert;
        float weight;
        int row;  // among the grouped rows
    };

    static void route(const Experts& experts, const float* scores, Choice* choices);
    int group_rows(const Experts& experts, int tile_tokens);

    std::vector<Choice> choices_;
    std::vector<Group> gated_groups_, down_groups_;
    AlignedMemory outer_, inner_;
};

}  // namespace stoker
