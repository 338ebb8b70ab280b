// The kernels that read weights, for the format FORMAT: the embedding lookup and the matmul.
#include "tiles.h"

namespace stoker {
namespace {

template <class F> INLINE float weight_at(const Matrix& table, int row, int column) {
    const uint8_t* strip = table.data + row / kStripRows * strip_bytes<F>(table.columns);
    RowBlock block{strip + strip_bytes<F>(column), row % kStripRows};
    if constexpr (kIsFloat<F>) {
        return F::value(block);
    } else {
        int at = column % F::kValues, sub = at / F::kSubValues;
        int code = uint32_t(F::codes(block, at / 4)) >> at % 4 * 8 & 255;
        return F::scale(block, sub) * float(code - F::kOffset) + (F::kHasMinimum ? F::minimum(block, sub) : 0);
    }
}

template <class Tile> struct TileMemory {
    static constexpr int kStages = clamp<int>(Tile::kStageBudget / sizeof(typename Tile::Stage), 2, 8);
    union {
        typename Tile::Stage stages[kStages];
        alignas(16) float sums[Tile::kTokens][Tile::kStrips * kStripRows + 4];
    };
    typename Tile::Scratch scratch;
    Matrix matrix;  // It waits here for `finish`, since the largest tile has no registers to spare.
};

template <class Tile>
constexpr Shape kShape = {(Tile::kWarps + Tile::kFetchWarps) * kWarpLanes, sizeof(TileMemory<Tile>), Tile::kTokens,
                          Tile::kStrips * kStripRows, Tile::kMinBlocksPerSm};

// Leaves the tile's products in memory.sums. The first stages' weights are fetched while the previous kernel runs.
template <class Tile> INLINE void multiply(const Matmul& op, const Work& work, TileMemory<Tile>& memory) {
    constexpr int kStages = TileMemory<Tile>::kStages, kColumns = Tile::kColumns;
    constexpr int kThreads = (Tile::kFetchWarps ? Tile::kFetchWarps : Tile::kWarps) * kWarpLanes;
    bool computes = Tile::kFetchWarps == 0 || warp_index() < Tile::kWarps;
    bool fetches = Tile::kFetchWarps == 0 || !computes;
    for (int i = 0; fetches && i < kStages - 1 && i * kColumns < work.columns; ++i) {
        memory.stages[i].weights.template fetch<kThreads>(work, i * kColumns);
    }
    wait_for_previous_kernel();
    for (int i = 0; i < kStages - 1; ++i) {
        if (fetches && i * kColumns < work.columns) memory.stages[i].x.template fetch<kThreads>(op, work, i * kColumns);
        commit_copies();
    }
    Tile tile;
    for (int column = 0, now = 0, free = kStages - 1; column < work.columns; column += kColumns) {
        wait_for_copies<kStages - 2>();
        sync_block();
        if (int ahead = column + (kStages - 1) * kColumns; fetches && ahead < work.columns) {
            memory.stages[free].weights.template fetch<kThreads>(work, ahead);
            memory.stages[free].x.template fetch<kThreads>(op, work, ahead);
        }
        commit_copies();
        if (computes) tile.accumulate(memory.stages[now], memory.scratch, work, column);
        free = now;
        now = now == kStages - 1 ? 0 : now + 1;
    }
    sync_block();
    if (computes) tile.store(memory.sums);
    sync_block();
}

// Writes the products. A warp takes one token's strip at a time, which is also one group of the next matmul's input.
template <class Tile> INLINE void finish(const Matmul& op, const Work& work, const TileMemory<Tile>& memory) {
    Matrix matrix = memory.matrix;
    constexpr int kBatch = min(8, divide_up(Tile::kTokens * Tile::kStrips, Tile::kWarps));
    constexpr int kTokenStep = Tile::kWarps / Tile::kStrips;
    int strip = warp_index() % Tile::kStrips, in_tile = strip * kStripRows + lane_index();
    int row = block_y() * Tile::kStrips * kStripRows + in_tile;
    if (strip >= work.strips || warp_index() >= Tile::kWarps) return;
    bool in_matrix = row < matrix.rows;
    float bias = matrix.bias && in_matrix ? matrix.bias[row] : -0.f;
    float* output = op.outputs[block_z()] + size_t(work.first_token) * matrix.rows + row;
    for (int first = warp_index() / Tile::kStrips; first < work.tokens; first += kBatch * kTokenStep) {
        float old[kBatch];  // These loads overlap, which those between the stores could not.
        UNROLL for (int i = 0; i < kBatch; ++i) {
            int token = first + i * kTokenStep;
            bool needed = op.epilogue != Epilogue::Store && in_matrix && token < work.tokens;
            old[i] = needed ? output[size_t(token) * matrix.rows] : 0;
        }
        UNROLL for (int i = 0; i < kBatch; ++i) {
            int token = first + i * kTokenStep;
            if (token >= work.tokens) break;
            float y = memory.sums[token][in_tile] + bias;
            if (op.epilogue == Epilogue::Store) y = activate(y, op.activation);
            else y = op.epilogue == Epilogue::Add ? old[i] + y : old[i] * gated_factor(y, op.activation);
            if (in_matrix) output[size_t(token) * matrix.rows] = y;
            if (op.quantized_output.codes) op.quantized_output.write(work.first_token + token, row / kQuantGroup, y);
        }
    }
}

// A matmul is launched over tokens, rows of the matrix and outputs. With experts, each group counts as a full tile.
template <class F, class Tile> INLINE void matmul(const Matmul& op) {
    ExpertGroup group = {block_z(), block_x() * Tile::kTokens};
    if (op.groups) {
        begin_and_wait(true);
        group = op.groups[block_x()];
    } else {
        group.count = min(Tile::kTokens, *op.x.count - group.first_row);
    }
    Matrix matrix = op.matrices[group.expert];
    int first_strip = block_y() * Tile::kStrips;
    int strips = divide_up(matrix.rows, kStripRows) - first_strip;
    if (!begin(group.count > 0 && strips > 0)) return;
    const uint8_t* weights = matrix.data + first_strip * strip_bytes<F>(matrix.columns);
    Work work = {weights, strips, matrix.columns, group.first_row, group.count};
    auto& memory = shared<TileMemory<Tile>>();
    if (thread_index() == 0) memory.matrix = matrix;
    multiply(op, work, memory);
    finish(op, work, memory);
}

// The sizes for quantized weights were measured on an H100.
template <class F, bool IsFloat = kIsFloat<F>, bool HasSuperBlocks = (F::kValues > kQuantGroup)> struct Tiles {
    using Few = DotTile<F>;
    using Small = TensorTile<F, 1, 32, 8, 256, 84 << 10, 2, 4>;
    using Medium = TensorTile<F, 2, 64, 32, 256, 96 << 10, 2, 4>;
    using Large = TensorTile<F, 2, 128, 64, 128, 72 << 10, 3>;
};

// Super-blocks need more registers, and two large stages of them would not fit in shared memory.
template <class F> struct Tiles<F, false, true> : Tiles<F, false, false> {
    using Medium = TensorTile<F, 2, 64, 32, 256, 96 << 10, 2, 2>;
    using Large = TensorTile<F, 2, 64, 32, 256, 72 << 10, 3>;
};

template <class F> struct Tiles<F, true, false> {
    using Few = FloatTile<F, 4, 1>;
    using Small = FloatTile<F, 32, 8>;
    using Medium = FloatTile<F, 64, 8>;
    using Large = Medium;
};

}  // namespace

KERNEL(embed, kPerValue, const Step* step, const Matrix* table, Rows output) {
    if (!begin_value(output)) return;
    output[block_x()][own_column()] = weight_at<FORMAT>(*table, step->tokens.in(step)[block_x()], own_column());
}

#define MATMUL(name, Tile) \
    KERNEL(name, kShape<Tiles<FORMAT>::Tile>, Matmul op) { matmul<FORMAT, Tiles<FORMAT>::Tile>(op); }
MATMUL(matmul_few, Few)
MATMUL(matmul_small, Small)
MATMUL(matmul_medium, Medium)
MATMUL(matmul_large, Large)

}  // namespace stoker
