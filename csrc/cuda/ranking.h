// The sampler's work on the ranking of one row of logits: reductions, sorting and the filters.
//
// One thread block takes the row. All its threads call these functions together, and get the same results.
#pragma once

#include "step.h"

namespace stoker {
namespace {

constexpr int kSamplerThreads = 512, kSamplerWarps = kSamplerThreads / kWarpLanes;
constexpr int kSharedRanks = 2048;  // More are sorted in global memory.

struct SamplerMemory {
    Rank ranks[kSharedRanks];
    uint64_t of_warp[kSamplerWarps];
    int count;
};

INLINE int64_t to_mass(float value) { return round_to_int64(value * float(kUnitMass)); }
INLINE float from_mass(int64_t mass) { return float(double(mass) / kUnitMass); }
// Returns the least mass that reaches this share of the total.
INLINE int64_t nucleus_mass(double top_p, int64_t total) {
    return max<int64_t>(1, ceil_to_int64(top_p * double(total)));
}

template <class Body> INLINE void for_indices(int count, Body body) {
    UNROLL_BY(4) for (int i = thread_index(); i < count; i += kSamplerThreads) body(i);
}

// Combines one value from each warp.
template <class Combine> INLINE uint64_t combine_warps(uint64_t value, Combine combine) {
    uint64_t* of_warp = shared<SamplerMemory>().of_warp;
    if (lane_index() == 0) of_warp[warp_index()] = value;
    sync_block();
    value = of_warp[0];
    for (int warp = 1; warp < kSamplerWarps; ++warp) value = combine(value, of_warp[warp]);
    sync_block();
    return value;
}

INLINE Rank block_best(Rank rank) { return combine_warps(warp_best(rank), max<Rank>); }

INLINE int64_t block_sum(int64_t own) {
    uint64_t sum = 0;
    UNROLL for (int shift = 0; shift < 64; shift += 24) {
        sum += uint64_t(warp_sum(uint32_t(own >> shift & 0xffffff))) << shift;
    }
    return combine_warps(sum, [](uint64_t a, uint64_t b) { return a + b; });
}

// Sums term(i), which is not negative, for each i below `count`.
template <class Term> INLINE int64_t sum_over(int count, Term term) {
    int64_t sum = 0;
    for_indices(count, [&](int i) { sum += term(i); });
    return block_sum(sum);
}

// Has one thread compute a number that is not negative.
template <class Compute> INLINE int64_t on_one_thread(Compute compute) {
    return block_sum(thread_index() == 0 ? compute() : 0);
}

// A bitonic sort, which puts the first rank first. `ranks` has room for the next power of two.
INLINE void sort(Rank* ranks, int count) {
    int size = 1;
    while (size < count) size *= 2;
    for_indices(size - count, [&](int i) { ranks[count + i] = 0; });
    sync_block();
    for (int run = 2; run <= size; run *= 2) {
        for (int distance = run / 2; distance > 0; distance /= 2) {
            for_indices(size / 2, [&](int pair) {
                int i = 2 * pair - (pair & (distance - 1));
                Rank a = ranks[i], b = ranks[i + distance];
                if ((a < b) == ((i & run) == 0)) ranks[i] = b, ranks[i + distance] = a;
            });
            sync_block();
        }
    }
}

struct Ranked {
    const Rank* ranks;
    int count;
};

struct Logits {
    const float* values;
    int count;

    // Calls body(logit, token). Several loads are in flight at once, since one thread block reads the whole row.
    template <class Body> INLINE void each(Body body) const {
        constexpr int kBatch = 8;
        for (int first = thread_index(); first < count; first += kBatch * kSamplerThreads) {
            float batch[kBatch];
            UNROLL for (int i = 0; i < kBatch; ++i) batch[i] = values[min(first + i * kSamplerThreads, count - 1)];
            UNROLL for (int i = 0; i < kBatch; ++i) {
                if (int token = first + i * kSamplerThreads; token < count) body(batch[i], token);
            }
        }
    }

    // Returns the first of this thread's tokens. A NaN counts as infinity.
    INLINE Rank own_best() const {
        Rank first = 0;
        each([&](float logit, int token) { first = max(first, rank_of(min(logit, infinity()), token)); });
        return first;
    }

    // Returns, in order, up to `wanted` of the first tokens that rank before `end`.
    INLINE Ranked ranked(int64_t wanted, Rank end, Rank* scratch) const {
        SamplerMemory& memory = shared<SamplerMemory>();
        // The `wanted`-th best of the threads' best tokens bounds the search.
        if (wanted <= min(count, kSamplerThreads)) {
            memory.ranks[thread_index()] = own_best();
            sort(memory.ranks, kSamplerThreads);
            end = max(end, memory.ranks[wanted - 1] - 1);
        }
        if (thread_index() == 0) memory.count = 0;
        sync_block();
        each([&](float logit, int token) {
            if (Rank rank = rank_of(logit, token); rank > end) scratch[atomic_add(&memory.count, 1)] = rank;
        });
        sync_block();
        int found = memory.count;
        Rank* ranks = found <= kSharedRanks ? memory.ranks : scratch;
        if (ranks != scratch) for_indices(found, [&](int i) { ranks[i] = scratch[i]; });
        sort(ranks, found);
        return {ranks, int(min<int64_t>(wanted, found))};
    }
};

// The tokens that may still be drawn. Every filter keeps consecutive ranks, so they are always a part of the ranking.
struct Candidates : Ranked {
    float scale;

    INLINE float scaled(int i) const { return max((value_of(ranks[i]) - value_of(ranks[0])) * scale, -60.f); }
    INLINE int64_t mass(int i) const { return to_mass(exp(scaled(i))); }
    INLINE int64_t total() const { return sum_over(count, [&](int i) { return mass(i); }); }
    INLINE void keep(int begin, int end) { ranks += begin, count = end - begin; }

    // Returns how far the expected scaled logit lies below the best.
    INLINE float expected_distance() const {
        int64_t sum = sum_over(count, [&](int i) { return to_mass(exp(scaled(i)) * -scaled(i)); });
        return float(double(sum) / double(total()));
    }

    INLINE void keep_tail_free(double z) {
        if (count <= 2) return;
        auto curvature = [&](int i) {
            int64_t difference = mass(i) - 2 * mass(i + 1) + mass(i + 2);
            return max(difference, -difference);
        };
        int64_t sum = sum_over(count - 2, curvature);
        bool flat = double(sum) <= 1e-6 * double(total());
        double limit = z * (flat ? double(count - 2) : double(sum));
        count = on_one_thread([&] {
            int64_t so_far = 0;
            for (int i = 0; i < count - 2; ++i) {
                so_far += flat ? 1 : curvature(i);
                if (i > 0 && double(so_far) > limit) return i;
            }
            return count;
        });
    }

    INLINE void keep_typical(double p) {
        float mean = -expected_distance();
        int start = sum_over(count, [&](int i) { return scaled(i) > mean; });
        double needed = p * double(total());
        int64_t range = on_one_thread([&] {
            int begin = start, end = start;
            for (int64_t so_far = 0; end - begin < count && double(so_far) <= needed;) {
                bool upwards = end == count || (begin > 0 && scaled(begin - 1) - mean < mean - scaled(end));
                so_far += mass(upwards ? --begin : end++);
            }
            return int64_t(begin) << 32 | end;
        });
        keep(int(range >> 32), int(range));
    }

    INLINE void keep_nucleus(double p) {
        int64_t missing = nucleus_mass(p, total());
        count = on_one_thread([&] {
            int end = 0;
            while (missing > 0 && end < count) missing -= mass(end++);
            return end;
        });
    }

    INLINE void keep_before(Rank end) { count = sum_over(count, [&](int i) { return ranks[i] > end; }); }

    // Of the first tokens that reach the threshold, XTC keeps only the last.
    INLINE void exclude_top_choices(double threshold) {
        double least = threshold * double(total());
        int reached = on_one_thread([&] {
            int end = 0;
            while (end < count && double(mass(end)) >= least) ++end;
            return end;
        });
        if (reached > 1) keep(reached - 1, count);
    }

    // Returns the entropy as a share of the most that so many tokens can have.
    INLINE float relative_entropy() const {
        float distance = expected_distance();
        return (log(from_mass(total())) + distance) / log(float(count));
    }
};

}  // namespace
}  // namespace stoker
