// The mixture-of-experts layer. It routes each token to its top-k experts, groups the tokens by expert, runs each
// expert's MLP on its group, and sums each token's results in order of expert index.
#pragma once

#include <vector>

#include "aligned.h"
#include "kernels.h"

namespace stoker {

struct Experts {
    std::vector<Matrix> gates, ups, downs;
    std::vector<float> scales;  // a factor for each expert's output
    int top_k;
    bool normalize;  // whether the top-k probabilities are rescaled to sum to 1
    Activation activation;

    // Throws unless there are `count` experts whose inputs and outputs have `width` columns.
    void check(int width, int count) const;
};

// Returns the epilogue of a gated MLP with this activation. Throws unless that is SiLU or GELU.
Epilogue gated_epilogue(Activation activation);

// Runs MoE layers, one at a time, and reuses its work buffers between them.
class MoeExecutor {
public:
    void run(const Kernels&, ThreadPool&, const Experts&, const Rows& input, const Rows& scores, const Rows& output);

private:
    // One of the top-k experts of one token.
    struct Assignment {
        int expert;
        float weight;
        int row;  // in the work buffers, where rows are grouped by expert
    };

    static void route(const Experts& experts, const float* scores, Assignment* assignments);
    int group_rows(const Experts& experts, int tile_tokens);

    std::vector<Assignment> assignments_;  // top_k per token
    std::vector<ExpertGroup> gated_groups_, down_groups_;
    AlignedMemory hidden_, intermediate_;
};

}  // namespace stoker
