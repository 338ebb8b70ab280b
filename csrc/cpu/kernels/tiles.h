// The register tiles of the matmul: a few rows of a strip times a few tokens, over a chunk of columns.
// Sums are kept as [token][row of the strip], and each grows column by column whatever the tile's shape.
#pragma once

#include "activations.h"
#include "formats.h"

namespace stoker {
namespace {

// With few tokens the registers hold more rows, unless a large block's codes and scales need them.
template <class W> constexpr int tile_vectors(int tokens) {
    bool doubled = 2 * tokens <= kTileTokens && W::kValues <= kGroup;
    return lesser(kStripRows / kLanes, doubled ? 2 * kTileVectors : kTileVectors);
}

// Asks for the weights that come next at an even pace, so that memory and arithmetic overlap.
struct Prefetcher {
    const uint8_t* next;
    int lines_per_step;
    const uint8_t* end;

    INLINE void step() {
        if (next >= end) return;
        for (int line = 0; line < lines_per_step; ++line) __builtin_prefetch(next + 64 * line);
        next += 64 * lines_per_step;
    }
};

// A format's codes as `dot` takes them.
template <class F> struct Operands {
    static constexpr bool kSigned = kSignedDot && F::kBits == 8;
    static constexpr int kValues = F::kValues, kBytes = F::kBytes, kBits = F::kBits, kRun = F::kRun;
    static constexpr int kStartPlane = start_plane(kSigned ? 0 : F::kOffset);
    static constexpr bool kHasMinimum = F::kHasMinimum;

    static INLINE Ints codes(Block block, int word) {
        return kSigned ? F::codes(block, word) ^ int32_t(0x80808080) : F::codes(block, word);
    }
    static INLINE Floats scale(Block block, int run) { return F::scale(block, run); }
    static INLINE Floats unbias(Block block, int run) { return F::scale(block, run) * -kIntegerFloat; }
    static INLINE Floats minimum(Block block, int run) { return F::minimum(block, run); }
};

// Operands decoded once into bytes and floats, for use by many tokens.
template <int Bits, int Run, int StartPlane, bool HasMinimum> struct Decoded {
    static constexpr int kValues = kGroup, kBits = Bits, kRun = Run, kStartPlane = StartPlane;
    static constexpr int kMinimumAt = kGroup + kGroup / Run * 8, kBytes = kMinimumAt + (HasMinimum ? 4 : 0);
    static constexpr bool kHasMinimum = HasMinimum;

    static INLINE Ints codes(Block block, int word) { return block.word(4 * word); }
    static INLINE Floats scale(Block block, int run) { return Floats(block.word(kGroup + 8 * run)); }
    static INLINE Floats unbias(Block block, int run) { return Floats(block.word(kGroup + 8 * run + 4)); }
    static INLINE Floats minimum(Block block, int) { return Floats(block.word(kMinimumAt)); }
};
template <class W> using DecodedFrom = Decoded<W::kBits, W::kRun, W::kStartPlane, W::kHasMinimum>;

template <class W> void decode_chunk(const uint8_t* from, int columns, uint8_t* to) {
    using D = DecodedFrom<W>;
    constexpr int kGroups = W::kValues / kGroup, kRuns = kGroup / W::kRun;
    for (int column = 0; column < columns; column += W::kValues) {
        for (int row = 0; row < kStripRows; row += kLanes) {
            Block in{from, row};
            UNROLL for (int group = 0; group < kGroups; ++group) {
                BlockAt<uint8_t> out{to + group * D::kBytes * kStripRows, row};
                Ints words[8];
                UNROLL for (int word = 0; word < 8; ++word) words[word] = W::codes(in, group * 8 + word);
                UNROLL for (int word = 0; word < 8; ++word) write(out.field(4 * word, 4), words[word]);
                UNROLL for (int run = 0; run < kRuns; ++run) {
                    Floats scale = W::scale(in, group * kRuns + run);
                    write(out.field(kGroup + 8 * run, 4), scale);
                    write(out.field(kGroup + 8 * run + 4, 4), scale * -kIntegerFloat);
                }
                if constexpr (W::kHasMinimum) write(out.field(D::kMinimumAt, 4), W::minimum(in, group));
            }
        }
        from += W::kBytes * kStripRows;
        to += kGroups * D::kBytes * kStripRows;
    }
}

// Adds `Steps` words of a run, starting at `word` of the block, to the integer sums.
template <class W, int Steps, int Tokens, int Vectors>
INLINE void dot_words(Ints (&sums)[Tokens][Vectors], const uint8_t* block, int row, int word, const int8_t* codes) {
    UNROLL for (int step = 0; step < Steps; ++step) {
        Ints weights[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = W::codes({block, row + v * kLanes}, word + step);
        UNROLL for (int t = 0; t < Tokens; ++t) {
            Ints four = splat(read<int32_t>(codes + t * kGroup + (word + step) % 8 * 4));
            UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = dot<W::kBits>(sums[t][v], weights[v], four);
        }
    }
}

template <class W, int Tokens, int Vectors>
INLINE void add_run(Floats (&totals)[Tokens][Vectors], const uint8_t* block, int row, int run,
                    const Activations& x, size_t slot) {
    constexpr int kWords = W::kRun / 4, kNarrow = lesser(kNarrowSteps<W::kBits>, kWords);
    const int32_t* starts = x.starts + (W::kStartPlane + run % (kGroup / W::kRun)) * x.plane_slots + slot;
    const int8_t* codes = x.codes + slot * kGroup;

    Ints sums[Tokens][Vectors];
    UNROLL for (int t = 0; t < Tokens; ++t) {
        UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = splat(starts[t]);
    }
    if constexpr (kNarrow == 0) {
        dot_words<W, kWords>(sums, block, row, run * kWords, codes);
    } else {
        UNROLL for (int word = 0; word < kWords; word += kNarrow) {
            Ints narrow[Tokens][Vectors] = {};
            dot_words<W, kNarrow>(narrow, block, row, run * kWords + word, codes);
            UNROLL for (int t = 0; t < Tokens; ++t) {
                UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] += widen(narrow[t][v]);
            }
        }
    }

    UNROLL for (int v = 0; v < Vectors; ++v) {
        Block at{block, row + v * kLanes};
        Floats scale = W::scale(at, run), unbias = W::unbias(at, run);
        UNROLL for (int t = 0; t < Tokens; ++t) {
            // A scale has at most 19 significant bits, so `unbias` is exact and both forms round once.
            Floats scaled = kFusedMultiplyAdd ? fma(Floats(sums[t][v]), scale, unbias) : to_floats(sums[t][v]) * scale;
            totals[t][v] = fma(scaled, splat(x.scales[slot + t]), totals[t][v]);
            if constexpr (W::kHasMinimum) totals[t][v] = fma(W::minimum(at, run), splat(x.totals[slot + t]), totals[t][v]);
        }
    }
}

// Runs body(totals, row) for each tile of rows in a strip, with that tile's sums in registers.
template <int Tokens, int Vectors, class Body> INLINE void for_row_tiles(float* sums, bool first_chunk, Body body) {
    for (int row = 0; row < kStripRows; row += Vectors * kLanes) {
        Floats totals[Tokens][Vectors];
        UNROLL for (int t = 0; t < Tokens; ++t) {
            UNROLL for (int v = 0; v < Vectors; ++v) {
                totals[t][v] = first_chunk ? Floats{} : load(sums + t * kStripRows + row + v * kLanes);
            }
        }
        body(totals, row);
        UNROLL for (int t = 0; t < Tokens; ++t) {
            UNROLL for (int v = 0; v < Vectors; ++v) write(sums + t * kStripRows + row + v * kLanes, totals[t][v]);
        }
    }
}

// Each tile steps its prefetcher once per 32 columns and tile of rows.
template <class W, int Tokens>
__attribute__((noinline)) void integer_tile(const uint8_t* weights, int first_column, int columns,
                                            const Activations& activations, int tile, float* sums, Prefetcher& ahead) {
    constexpr int Vectors = tile_vectors<W>(Tokens);
    Activations x = activations;
    Prefetcher prefetcher = ahead;
    for_row_tiles<Tokens, Vectors>(sums, first_column == 0, [&](auto& totals, int row) INLINE_LAMBDA {
        size_t slot = tile * x.tile_slots + first_column / kGroup * kTileTokens;
        const uint8_t* end = weights + strip_bytes<W>(columns);
        for (const uint8_t* block = weights; block < end; block += W::kBytes * kStripRows) {
            UNROLL for (int run = 0; run < W::kValues / W::kRun; ++run) {
                if (run * W::kRun % kGroup == 0) prefetcher.step();
                add_run<W>(totals, block, row, run, x, slot);
                if ((run + 1) * W::kRun % kGroup == 0) slot += kTileTokens;
            }
        }
    });
    ahead = prefetcher;
}

template <class F, int Tokens>
__attribute__((noinline)) void float_tile(const uint8_t* weights, int first_column, int columns, const Rows& input,
                                          int tile, float* sums, Prefetcher& ahead) {
    constexpr int Vectors = tile_vectors<F>(Tokens);
    size_t stride = input.stride;
    const float* x = input.data + tile * kTileTokens * stride + first_column;
    for_row_tiles<Tokens, Vectors>(sums, first_column == 0, [&](auto& totals, int row) INLINE_LAMBDA {
        for (int group = 0; group < columns; group += kGroup) {
            ahead.step();
            for (int column = group; column < lesser(group + kGroup, columns); ++column) {
                Floats values[Vectors];
                UNROLL for (int v = 0; v < Vectors; ++v) {
                    values[v] = F::value({weights + column * F::kBytes * kStripRows, row + v * kLanes});
                }
                UNROLL for (int t = 0; t < Tokens; ++t) {
                    Floats factor = splat(x[t * stride + column]);
                    UNROLL for (int v = 0; v < Vectors; ++v) totals[t][v] = fma(values[v], factor, totals[t][v]);
                }
            }
        }
    });
}

}  // namespace
}  // namespace stoker
