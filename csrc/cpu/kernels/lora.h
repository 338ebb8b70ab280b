// The low-rank terms that LoRA adapters add to a matmul. One job "shrinks" each token's input to its adapter's rank.
// The matmul's own tasks then "expand" that into their sums, which needs no further job or pass over the output.
#pragma once

#include "../vec/dot.h"
#include "activations.h"
#include "rows.h"

namespace stoker {
namespace {

constexpr int kRankVectors = kRankGroup / kLanes;
constexpr int kShrinkTileTokens = scalar_max(1, kLanes / 4);
constexpr int kShrinkTaskTokens = 32;
constexpr int kShrunkArea = 1;  // of the thread pool's scratch memory
constexpr int kFactorPlane = start_plane(kSignedDot ? 0 : 128, kQuantGroup);

// One token's shrunk input for kRankGroup of the ranks, in the form that its term multiplies.
union alignas(64) Shrunk {
    float values[kRankGroup];
    struct {
        int8_t codes[kRankGroup];
        float scale;
        int32_t start;
    } int8;
};

INLINE Ints factor_codes(const uint8_t* from) { return dot_operand(read<Ints>(from)); }

INLINE size_t value_size(const LowRank& term) { return term.quantized ? 1 : 2; }
INLINE size_t strip_size(const LowRank& term) { return term.rank * kStripRows * value_size(term); }

// A factor is read once in a step, so it comes from memory.
INLINE void prefetch_factor(const uint8_t* from, size_t bytes) {
    for (size_t line = 0; line < bytes; line += 64) prefetch_l2(from + line);
    asm volatile("");  // Otherwise GCC drops the call of a function that only prefetches.
}
constexpr int kFactorLead = 4096;  // in bytes

template <int Tokens> using RankTotals = Floats[Tokens][kRankVectors];

template <int Tokens>
INLINE void shrink_floats(RankTotals<Tokens>& totals, const uint8_t* a, const Rows& x, const int* rows) {
    for (int column = 0; column < x.width; ++column, a += 2 * kRankGroup) {
        prefetch_l2(a + kFactorLead);
        UNROLL for (int v = 0; v < kRankVectors; ++v) {
            Floats factor = load_f16(a + 2 * v * kLanes);
            UNROLL for (int t = 0; t < Tokens; ++t) {
                totals[t][v] = fma(factor, splat(row_at(x, rows[t])[column]), totals[t][v]);
            }
        }
    }
}

template <int Tokens>
INLINE void shrink_codes(RankTotals<Tokens>& totals, const uint8_t* a, const Rows& x, const QuantizedInput& input,
                         const int* rows) {
    size_t entries[Tokens], strides[Tokens];
    UNROLL for (int t = 0; t < Tokens; ++t) {
        int tile = rows[t] / kTileTokens;
        entries[t] = tile * input.tile_stride + rows[t] % kTileTokens;
        strides[t] = scalar_min(kTileTokens, x.count - tile * kTileTokens);
    }
    const int32_t* starts = input.starts + kFactorPlane * input.plane_stride;
    for (int column = 0; column < x.width; column += kQuantGroup) {
        Ints sums[Tokens][kRankVectors];
        UNROLL for (int t = 0; t < Tokens; ++t) {
            Ints start = splat(kSignedDot ? 0 : starts[entries[t]] - kSumBase);
            UNROLL for (int v = 0; v < kRankVectors; ++v) sums[t][v] = start;
        }
        UNROLL for (int word = 0; word < kQuantGroup / 4; ++word, a += 4 * kRankGroup) {
            prefetch_l2(a + kFactorLead);
            UNROLL for (int v = 0; v < kRankVectors; ++v) {
                Ints codes = factor_codes(a + 4 * v * kLanes);
                UNROLL for (int t = 0; t < Tokens; ++t) {
                    Ints bytes = splat(read<int32_t>(input.codes + entries[t] * kQuantGroup + 4 * word));
                    sums[t][v] = dot<8>(sums[t][v], codes, bytes);
                }
            }
        }
        UNROLL for (int t = 0; t < Tokens; ++t) {
            Floats scale = splat(input.scales[entries[t]]);
            UNROLL for (int v = 0; v < kRankVectors; ++v) {
                totals[t][v] = fma(to_floats(sums[t][v]), scale, totals[t][v]);
            }
            entries[t] += strides[t];
        }
    }
}

INLINE void store_shrunk(Shrunk& shrunk, Floats (&values)[kRankVectors], const float* scales, bool quantized) {
    Floats largest = splat(1e-20f);
    UNROLL for (int v = 0; v < kRankVectors; ++v) {
        values[v] *= load(scales + v * kLanes);
        largest = max_magnitude(largest, abs(values[v]));
        if (!quantized) write(shrunk.values + v * kLanes, values[v]);
    }
    if (!quantized) return;
    float scale = reduce_max_magnitude(largest) * (1.f / 127);
    Words sum{};  // A NaN rounds to any integer, so this must be free to wrap around.
    UNROLL for (int v = 0; v < kRankVectors; ++v) {
        Ints codes = round_to_ints(values[v] * (1.f / scale));
        store_i8(shrunk.int8.codes + v * kLanes, codes);
        sum += Words(codes);
    }
    shrunk.int8.scale = scale;
    shrunk.int8.start = kSignedDot ? 0 : int32_t(reduce_add(sum)[0] * -128u);
}

// Adds one token's term to its sums for one strip.
INLINE void expand_row(const LowRank& term, const uint8_t* b, const Shrunk* shrunk, float* sums) {
    constexpr int kVectors = kStripRows / kLanes;
    Floats totals[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) totals[v] = load(sums + v * kLanes);
    for (const Shrunk* end = shrunk + term.rank / kRankGroup; shrunk < end; ++shrunk) {
        if (!term.quantized) {
            for (int r = 0; r < kRankGroup; ++r, b += 2 * kStripRows) {
                UNROLL for (int v = 0; v < kVectors; ++v) {
                    totals[v] = fma(load_f16(b + 2 * v * kLanes), splat(shrunk->values[r]), totals[v]);
                }
            }
            continue;
        }
        UNROLL for (int v = 0; v < kVectors; ++v) {
            Ints dots = splat(shrunk->int8.start);
            UNROLL for (int r = 0; r < kRankGroup; r += 4) {
                Ints bytes = splat(read<int32_t>(shrunk->int8.codes + r));
                dots = dot<8>(dots, factor_codes(b + r * kStripRows + 4 * v * kLanes), bytes);
            }
            totals[v] = fma(to_floats(dots), splat(shrunk->int8.scale), totals[v]);
        }
        b += kRankGroup * kStripRows;
    }
    UNROLL for (int v = 0; v < kVectors; ++v) write(sums + v * kLanes, totals[v]);
}

// The terms that a step's adapters have for one matmul.
class LowRankTerms {
public:
    LowRankTerms(const Step& step, const Matmul& op)
        : op_(op), adapters_(op.gathered ? step.selected_adapters : step.adapters) {
        for_terms([&](const AdapterRows& group, const Product&, const LowRank& term) {
            tasks_ += tasks_of(group, term);
            rank_groups_ = scalar_max(rank_groups_, term.rank / kRankGroup);
        });
    }

    bool empty() const { return tasks_ == 0; }
    List<AdapterRows> groups() const { return adapters_.groups; }

    // This must precede `expand`. Beside quantized weights, `input` needs kFactorPlane.
    void shrink(ThreadPool& threads, const QuantizedInput& input) {
        size_t count = size_t(op_.products.count) * op_.x.count * rank_groups_;
        shrunk_ = static_cast<Shrunk*>(threads.scratch(count * sizeof(Shrunk), kShrunkArea));
        threads.run(tasks_, [&](int task) {
            for_terms([&](const AdapterRows& group, const Product& product, const LowRank& term) {
                if (0 <= task && task < tasks_of(group, term)) shrink_task(group, product, term, input, task);
                task -= tasks_of(group, term);
            });
        });
    }

    // Adds the terms to a strip's sums, which are those of `count` rows from `first_row` on.
    __attribute__((noinline)) void expand(const Product& product, int strip, int first_row, int count,
                                          float* sums) const {
        if (product.target < 0) return;
        const Shrunk* shrunk = shrunk_for(product, first_row);
        for (int row = first_row; row < first_row + count; ++row, sums += kStripRows, shrunk += rank_groups_) {
            if (!adapters_.terms_of_row[row]) continue;
            const LowRank& term = adapters_.terms_of_row[row][product.target];
            if (term.rank) expand_row(term, term.b + strip * strip_size(term), shrunk, sums);
        }
    }

private:
    static int tasks_of(const AdapterRows& group, const LowRank& term) {
        return term.rank / kRankGroup * divide_up(group.rows.count, kShrinkTaskTokens);
    }

    template <class Body> void for_terms(Body body) const {
        for (const AdapterRows& group : adapters_.groups) {
            for (const Product& product : op_.products) {
                if (product.target >= 0 && group.terms[product.target].rank) {
                    body(group, product, group.terms[product.target]);
                }
            }
        }
    }

    Shrunk* shrunk_for(const Product& product, int row) const {
        return shrunk_ + (size_t(&product - op_.products.data) * op_.x.count + row) * rank_groups_;
    }

    // A task has one group of ranks for some of an adapter's rows.
    void shrink_task(const AdapterRows& group, const Product& product, const LowRank& term,
                     const QuantizedInput& input, int task) const {
        int rank_group = task % (term.rank / kRankGroup), first = task / (term.rank / kRankGroup) * kShrinkTaskTokens;
        int end = scalar_min(first + kShrinkTaskTokens, group.rows.count);
        const uint8_t* a = term.a + size_t(rank_group) * kRankGroup * op_.x.width * value_size(term);
        prefetch_l2(term.scales + rank_group * kRankGroup);
        prefetch_factor(a, kFactorLead);
        for (; first < end; first += kShrinkTileTokens) {
            const int* rows = group.rows.data + first;
            with_count<kShrinkTileTokens>(end - first, [&]<int Tokens>() INLINE_LAMBDA {
                RankTotals<Tokens> totals = {};
                term.quantized ? shrink_codes(totals, a, op_.x, input, rows) : shrink_floats(totals, a, op_.x, rows);
                UNROLL for (int t = 0; t < Tokens; ++t) {
                    Shrunk& shrunk = shrunk_for(product, rows[t])[rank_group];
                    store_shrunk(shrunk, totals[t], term.scales + rank_group * kRankGroup, term.quantized);
                }
            });
        }
    }

    const Matmul& op_;
    const Adapters& adapters_;
    int tasks_ = 0, rank_groups_ = 0;
    Shrunk* shrunk_ = nullptr;  // [product][row][group of ranks]
};

// Fetches every adapter's factors for one strip while the strip's own product is computed. It does so in steps, because
// a core stalls if it has too many misses at once.
class FactorPrefetcher {
public:
    FactorPrefetcher() = default;
    FactorPrefetcher(const LowRankTerms& terms, int target, int strip, int steps)
        : next_(terms.groups().begin()), end_(target < 0 ? next_ : terms.groups().end()), target_(target),
          strip_(strip), per_step_(divide_up(terms.groups().count, steps)) {}

    INLINE void step() {
        if (next_ != end_) fetch();
    }

private:
    __attribute__((noinline)) void fetch() {
        for (int i = 0; i < per_step_ && next_ != end_; ++i, ++next_) {
            const LowRank& term = next_->terms[target_];
            if (term.rank) prefetch_factor(term.b + strip_ * strip_size(term), strip_size(term));
        }
    }

    const AdapterRows *next_ = nullptr, *end_ = nullptr;
    int target_ = 0, strip_ = 0, per_step_ = 0;
};

}  // namespace
}  // namespace stoker
