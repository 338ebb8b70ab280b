// The three ways in which a thread block multiplies a tile: some strips of weights by some tokens.
//
// A tile walks its columns in stages, which are copied to shared memory ahead of their use. Every output's float chain
// stays in one thread, in order. A tile has these members:
//
//   kWarps, kFetchWarps                    The warps that compute, and any further ones that copy the stages for them.
//   Stage, Scratch                         Its shared memory.
//   accumulate(stage, scratch, work, at)   Adds the stage that starts at column `at`.
//   store(sums)                            Writes the results to sums[token][row].
#pragma once

#include "matmul.h"
// This needs the names of scalars.h.
#include "../common/grid_formats.h"

namespace stoker {
namespace {

// One thread block's part of a matmul.
struct Work {
    const uint8_t* weights;  // of its first strip
    int strips, columns;
    int first_token, tokens;
};

// One row of a quantization block in a strip.
struct RowBlock {
    const uint8_t* base;
    int row;

    template <class T> INLINE T field(int offset) const {
        return reinterpret_cast<const T*>(base + offset * kStripRows)[row];
    }
    INLINE int word(int offset) const { return field<int>(offset); }
    INLINE int u16(int offset) const { return field<uint16_t>(offset); }
    INLINE int i8(int offset) const { return field<int8_t>(offset); }
    INLINE float half(int offset) const { return from_half(field<uint16_t>(offset)); }
};

// The same for the tensor instruction, whose lanes each read four adjacent rows from one of four adjacent words.
// So that those lie in different banks of shared memory, 32 bytes of padding follow each word of a strip.
template <class F> struct PaddedBlock {
    static constexpr int kShift = (4 - F::kFirstWord) % 4;  // makes each word's offset a multiple of 4
    static constexpr int kBytes = divide_up(F::kBytes + kShift, 4) * 5 * kStripRows;
    // Returns where a byte of the packed quantization block goes.
    static INLINE int padded_offset(uint32_t byte) {
        return byte + kShift * kStripRows + (byte + kShift * kStripRows) / 128 * 32;
    }

    const uint8_t* base;
    int quad, row;  // The row is 4 * quad + row. The compiler shares one load among the four.

    template <class T> INLINE T field(int at) const { return load<T, 4>(base + at + quad * 4 * sizeof(T))[row]; }
    INLINE int word(int offset) const { return field<int>((offset + kShift) * 40); }
    INLINE int u16(int offset) const { return field<uint16_t>(padded_offset(offset * kStripRows)); }
    INLINE int i8(int offset) const { return field<int8_t>(padded_offset(offset * kStripRows)); }
    INLINE float half(int offset) const { return from_half(uint16_t(u16(offset))); }
};

// Returns four levels as signed bytes.
template <class F> INLINE int levels(auto block, int word) {
    uint32_t codes = F::codes(block, word);
    return F::kOffset == 0 ? codes : (codes + (128u - F::kOffset) * 0x01010101u) ^ 0x80808080u;
}

// An index as a thread's own base plus a constant. Keeping them apart saves address arithmetic.
struct Index {
    uint32_t base;
    int offset;

    INLINE operator int() const { return int(base) + offset; }
};

// Divides Pieces, each of Chunks, among consecutive Threads. Each calls body(piece, chunk) for each of its chunks.
template <int Pieces, int Chunks, int Threads, class Body> INLINE void divide_among_threads(Body body) {
    constexpr int kPieceThreads = max(Threads / Pieces, Chunks < kWarpLanes ? Chunks : kWarpLanes);
    constexpr int kAtOnce = Threads / kPieceThreads;
    uint32_t thread = uint32_t(thread_index()) % Threads;
    uint32_t piece = thread / kPieceThreads, chunk = thread % kPieceThreads;
    if (kAtOnce > Pieces && piece >= Pieces) return;
    UNROLL for (int i = 0; i < Pieces; i += kAtOnce) {
        UNROLL for (int j = 0; j < Chunks; j += kPieceThreads) {
            if (j + kPieceThreads <= Chunks || chunk + j < Chunks) body(Index{piece, i}, Index{chunk, j});
        }
    }
}

// The next four structs are the parts of a stage. They hold zeros beyond the matrix and the tokens.
// A copy whose target is not aligned like its source reads the L2 cache up to twice, so they start on a cache line.

template <class F, int Columns> struct StagedStrip {
    alignas(128) uint8_t blocks[Columns / F::kValues][F::kBytes * kStripRows];

    template <int Threads> INLINE void fetch(const Work& work, int column) {
        const uint8_t* from = work.weights + strip_bytes<F>(column);
        int left = strip_bytes<F>(work.columns - column);
        divide_among_threads<1, sizeof blocks / 16, Threads>([&](Index, Index chunk) {
            int base = 16 * chunk.base, offset = 16 * chunk.offset;
            uint8_t* to = reinterpret_cast<uint8_t*>(blocks) + base;
            copy_async<16>(to + offset, from + base + offset, offset < left - base);
        });
    }
};

template <class F, int Strips, int Columns> struct PaddedStrips {
    static constexpr int kBlocks = Columns / F::kValues, kPackedBytes = F::kBytes * kStripRows;
    alignas(128) uint8_t blocks[kBlocks][Strips][PaddedBlock<F>::kBytes];

    template <int Threads> INLINE void fetch(const Work& work, int column) {
        const uint8_t* first = work.weights + strip_bytes<F>(column);
        uint32_t stride = strip_bytes<F>(work.columns);
        divide_among_threads<kBlocks * Strips, kPackedBytes / 16, Threads>([&](Index piece, Index chunk) {
            int strip = piece.base % Strips;
            Index block = {piece.base / Strips, piece.offset / Strips};
            const uint8_t* from = first + (strip * stride + block.base * kPackedBytes + 16 * chunk.base);
            uint8_t* to = blocks[block][strip] + PaddedBlock<F>::padded_offset(16 * chunk.base);
            bool valid = strip < work.strips && block * F::kValues < work.columns - column;
            copy_async<16>(to + 20 * chunk.offset, from + (block.offset * kPackedBytes + 16 * chunk.offset), valid);
        });
    }
};

template <class F, int Tokens, int Columns> struct StagedCodes {
    static constexpr int kGroups = Columns / kQuantGroup;
    alignas(128) int8_t codes[kGroups][Tokens * kQuantGroup];
    alignas(16) float scales[kGroups][Tokens];
    alignas(16) float totals[F::kHasMinimum ? kGroups : 1][Tokens];

    template <int Threads> INLINE void fetch(const Matmul& op, const Work& work, int column) {
        const QuantizedRows& x = op.quantized_x;
        uint32_t rows = x.rows, first = uint32_t(column) / kQuantGroup * rows + work.first_token;
        int groups = uint32_t(work.columns - column) / kQuantGroup;
        divide_among_threads<kGroups, 2 * Tokens, Threads>([&](int group, Index chunk) {
            const int8_t* from = x.codes + size_t(first + group * rows) * kQuantGroup + 16 * chunk.base;
            bool valid = group < groups && chunk < 2 * work.tokens;
            copy_async<16>(codes[group] + 16 * chunk, from + 16 * chunk.offset, valid);
        });
        divide_among_threads<kGroups, Tokens / 4, Threads>([&](int group, int chunk) {
            int token = 4 * chunk;
            uint32_t index = first + group * rows + token;
            bool valid = group < groups && token < work.tokens;
            copy_async<16>(&scales[group][token], x.scales + index, valid);
            if constexpr (F::kHasMinimum) copy_async<16>(&totals[group][token], x.totals + index, valid);
        });
    }
};

template <int Tokens, int Columns> struct StagedFloats {
    alignas(16) float values[Tokens][Columns];

    template <int Threads> INLINE void fetch(const Matmul& op, const Work& work, int column) {
        for (uint32_t i = thread_index(); i < work.tokens * Columns; i += Threads) {
            int token = i / Columns, at = column + i % Columns;
            copy_async<4>(&values[token][i % Columns], op.x[work.first_token + token] + at, at < work.columns);
        }
    }
};

struct NoScratch {};

constexpr int kOnes = 0x01010101;

// For up to four tokens. All warps compute integer dot products with dp4a, one row per lane. Then each token's warp
// runs the float chains over them.
template <class F> struct DotTile {
    static constexpr int kStrips = 1, kTokens = 4, kWarps = 8, kFetchWarps = 0, kColumns = 512;
    static constexpr int kStageBudget = 88 << 10, kMinBlocksPerSm = 2;
    static constexpr int kGroups = kColumns / kQuantGroup, kHalves = kQuantGroup / F::kSubValues;
    struct Stage {
        StagedStrip<F, kColumns> weights;
        StagedCodes<F, kTokens, kColumns> x;
    };
    struct Scratch {
        float terms[kTokens][kGroups * kHalves][kStripRows];
        float minimums[F::kHasMinimum ? kGroups * kHalves : 1][kStripRows];
    };
    float total = 0;

    INLINE void accumulate(const Stage& stage, Scratch& scratch, const Work& work, int) {
        constexpr int kBlockGroups = F::kValues / kQuantGroup;
        int lane = lane_index(), token = warp_index();
        UNROLL for (int i = 0; i < kGroups / kWarps; ++i) {
            uint32_t group = warp_index() * (kGroups / kWarps) + i, within = group % kBlockGroups;
            RowBlock block{stage.weights.blocks[group / kBlockGroups], lane};
            int words[8];
            float scales[kHalves];
            UNROLL for (int word = 0; word < 8; ++word) words[word] = levels<F>(block, within * 8 + word);
            UNROLL for (int half = 0; half < kHalves; ++half) scales[half] = F::scale(block, within * kHalves + half);
            if constexpr (F::kHasMinimum) {
                UNROLL for (int half = 0; half < kHalves; ++half) {
                    scratch.minimums[group * kHalves + half][lane] = F::minimum(block, within * kHalves + half);
                }
            }
            UNROLL for (int t = 0; t < kTokens; ++t) {
                if (t > 0 && t >= work.tokens) break;
                auto codes = load<int, 8>(stage.x.codes[group] + t * kQuantGroup);
                int dots[2] = {};
                UNROLL for (int at = 0; at < 8; ++at) {
                    dots[at % 2] = dp4a(words[at % 2 * 4 + at / 2], codes[at], dots[at % 2]);
                }
                if (kHalves == 1) dots[0] += dots[1];
                UNROLL for (int half = 0; half < kHalves; ++half) {
                    scratch.terms[t][group * kHalves + half][lane] = float(dots[half]) * scales[half];
                }
            }
        }
        sync_block();
        if (token >= work.tokens) return;
        UNROLL for (int sub = 0; sub < kGroups * kHalves; ++sub) {
            total = fma(scratch.terms[token][sub][lane], stage.x.scales[sub / kHalves][token], total);
            if constexpr (F::kHasMinimum) total = fma(scratch.minimums[sub][lane], x_total(stage, sub, token), total);
        }
    }

    // The input has totals only for whole groups.
    static INLINE float x_total(const Stage& stage, int sub, int token) {
        if constexpr (kHalves == 1) return stage.x.totals[sub][token];
        auto codes = load<int, 8>(stage.x.codes[sub / 2] + token * kQuantGroup);
        int sum = 0;
        UNROLL for (int at = sub % 2; at < 8; at += 2) sum = dp4a(kOnes, codes[at], sum);
        return stage.x.scales[sub / 2][token] * float(sum);
    }

    INLINE void store(auto& sums) const {
        if (warp_index() < kTokens) sums[warp_index()][lane_index()] = total;
    }
};

// For more tokens. Each warp multiplies one strip by WarpTokens with the tensor instruction, one sub-block at a time.
// Lane 4 * g + t has the rows 4 * g to 4 * g + 3, and of every 8 tokens, those at 2 * t and 2 * t + 1.
template <class F, int Strips, int Tokens, int WarpTokens, int Columns, int StageBudget, int MinBlocksPerSm,
          int FetchWarps = 0>
struct TensorTile {
    static constexpr int kStrips = Strips, kTokens = Tokens, kWarps = Strips * Tokens / WarpTokens;
    static constexpr int kFetchWarps = FetchWarps, kColumns = max(Columns, F::kValues);
    static constexpr int kStageBudget = StageBudget, kMinBlocksPerSm = MinBlocksPerSm;
    struct Stage {
        PaddedStrips<F, Strips, kColumns> weights;
        StagedCodes<F, Tokens, kColumns> x;
    };
    using Scratch = NoScratch;
    float totals[WarpTokens / 8][2][4] = {};  // [8 tokens][token][row]

    static INLINE int strip() { return uint32_t(warp_index()) % Strips; }
    static INLINE int first_token() { return uint32_t(warp_index()) / Strips * WarpTokens; }

    INLINE void accumulate(const Stage& stage, Scratch&, const Work& work, int) {
        constexpr int kBlockGroups = F::kValues / kQuantGroup, kHalves = kQuantGroup / F::kSubValues;
        // Formats under four bits are many, and unrolling each would double its time to compile.
        [[maybe_unused]] constexpr int kUnrolled = kUnderFourBits<F> ? kHalves : kColumns / F::kSubValues;
        if (first_token() >= work.tokens) return;
        int g = lane_index() >> 2, t = lane_index() & 3;
        UNROLL_BY(kUnrolled) for (int sub = 0; sub < kColumns / F::kSubValues; ++sub) {
            int group = sub / kHalves, within = group % kBlockGroups;
            int a[2][4];
            float scales[4], minimums[4];
            UNROLL for (int row = 0; row < 4; ++row) {
                PaddedBlock<F> block{stage.weights.blocks[group / kBlockGroups][strip()], g, row};
                UNROLL for (int half = 0; half < 2; ++half) {
                    bool in_sub_block = kHalves == 1 || half == sub % 2;
                    a[row / 2][2 * half + row % 2] = in_sub_block ? levels<F>(block, within * 8 + half * 4 | t) : 0;
                }
                scales[row] = F::scale(block, sub % (kBlockGroups * kHalves));
                if constexpr (F::kHasMinimum) minimums[row] = F::minimum(block, sub % (kBlockGroups * kHalves));
            }
            UNROLL for (int n = 0; n < WarpTokens / 8; ++n) {
                int token = first_token() + 8 * n;
                auto codes = load<int, 2>(stage.x.codes[group] + token * kQuantGroup + 8 * lane_index());
                auto x_scales = load<float, 2>(&stage.x.scales[group][token + 2 * t]);
                UNROLL for (int m = 0; m < 2; ++m) {
                    // Summing on top of kIntegerFloat's bits saves a conversion. kIntegerFloat * scale is exact.
                    int dots[4] = {kIntegerFloatBits, kIntegerFloatBits, kIntegerFloatBits, kIntegerFloatBits};
                    mma<true>(dots, a[m], codes.values);
                    UNROLL for (int i = 0; i < 4; ++i) {
                        int row = 2 * m + i / 2;
                        float term = fma(as_floats(dots[i]), scales[row], scales[row] * -kIntegerFloat);
                        totals[n][i % 2][row] = fma(term, x_scales[i % 2], totals[n][i % 2][row]);
                    }
                }
                if constexpr (F::kHasMinimum) {
                    auto x_totals = load<float, 2>(&stage.x.totals[group][token + 2 * t]);
                    if constexpr (kHalves == 2) {  // Those are of whole groups, so a row of ones sums this half.
                        int low = sub % 2 ? 0 : kOnes, high = kOnes - low;
                        int ones[4] = {low, low, high, high}, sums[4] = {};
                        mma<true>(sums, ones, codes.values);
                        x_totals = {x_scales[0] * float(sums[0]), x_scales[1] * float(sums[1])};
                    }
                    UNROLL for (int i = 0; i < 8; ++i) {
                        totals[n][i / 4][i % 4] = fma(minimums[i % 4], x_totals[i / 4], totals[n][i / 4][i % 4]);
                    }
                }
            }
        }
    }

    INLINE void store(auto& sums) const {
        UNROLL for (int i = 0; i < WarpTokens / 4; ++i) {
            const float* rows = totals[i / 2][i % 2];
            float* to = sums[first_token() + i / 2 * 8 + lane_index() % 4 * 2 + i % 2] + strip() * kStripRows;
            stoker::store<float, 4>(to + lane_index() / 4 * 4, {rows[0], rows[1], rows[2], rows[3]});
        }
    }
};

// For float weights, whose product is one chain over the columns. A lane has one row, and a warp has WarpTokens.
template <class F, int Tokens, int WarpTokens> struct FloatTile {
    static constexpr int kStrips = 1, kTokens = Tokens, kWarps = Tokens / WarpTokens, kFetchWarps = 0;
    static constexpr int kColumns = WarpTokens == 1 ? 128 : 64, kStageBudget = 64 << 10, kMinBlocksPerSm = 2;
    struct Stage {
        StagedStrip<F, kColumns> weights;
        StagedFloats<Tokens, kColumns> x;
    };
    using Scratch = NoScratch;
    float totals[WarpTokens] = {};

    template <int Count> INLINE void add(const Stage& stage, int column) {
        float weights[Count];
        UNROLL for (int i = 0; i < Count; ++i) {
            weights[i] = F::value(RowBlock{stage.weights.blocks[column + i], lane_index()});
        }
        UNROLL for (int t = 0; t < WarpTokens; ++t) {
            auto x = load<float, Count>(&stage.x.values[warp_index() * WarpTokens + t][column]);
            UNROLL for (int i = 0; i < Count; ++i) totals[t] = fma(weights[i], x[i], totals[t]);
        }
    }

    INLINE void accumulate(const Stage& stage, Scratch&, const Work& work, int at) {
        if (warp_index() * WarpTokens >= work.tokens) return;
        if (at + kColumns <= work.columns) {
            UNROLL for (int column = 0; column < kColumns; column += 4) add<4>(stage, column);
        } else {
            for (int column = 0; at + column < work.columns; ++column) add<1>(stage, column);
        }
    }

    INLINE void store(auto& sums) const {
        UNROLL for (int t = 0; t < WarpTokens; ++t) sums[warp_index() * WarpTokens + t][lane_index()] = totals[t];
    }
};

}  // namespace
}  // namespace stoker
