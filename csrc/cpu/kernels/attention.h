// Paged attention. It always reads keys and values from the cache, so new and cached tokens are rounded alike.
// It is causal unless a span has `last_key_pos`.
//
// Keys are cut into segments at fixed absolute positions. A query gets one softmax per segment, and its segments are
// merged in order. That arithmetic is the same whether one thread walks all segments or several share them.
#pragma once

#include "kv.h"

namespace stoker {
namespace {

constexpr int kSegmentKeys = 256;
constexpr int kTaskQueries = 4 * kAttentionRows;
// The row stride of the arrays on the stack. With a power of two, the rows would compete for a few cache sets.
constexpr int kLocalStride = scalar_max(kSegmentKeys, kMaxHeadSize) + 16;
static_assert(kSegmentKeys % kKvBlockTokens == 0);

// Returns the position of the first key that the query at `position` attends to.
INLINE int first_key_pos(const Attention& a, int position) {
    return scalar_min(position, scalar_max(a.first_position, a.cache.window ? position + 1 - a.cache.window : 0));
}

// The queries of one span that share one KV head. They are numbered in the order [token][query head].
struct Queries {
    const Attention& a;
    const Span& span;
    int head;       // the KV head
    int gqa_ratio;  // query heads per KV head

    INLINE int position(int query) const { return span.position + query / gqa_ratio; }
    INLINE int first_key(int query) const { return first_key_pos(a, position(query)); }
    INLINE int last_key(int query) const {
        return span.last_key_pos ? span.last_key_pos[query / gqa_ratio] : position(query);
    }
    INLINE int first_segment(int query) const { return first_key(query) / kSegmentKeys; }
    INLINE int last_segment(int query) const { return last_key(query) / kSegmentKeys; }
    // Returns this query's part of `rows`, which are the queries or the output.
    INLINE float* head_in(const Rows& rows, int query) const {
        return row_at(rows, span.first_row + query / gqa_ratio) +
               (head * gqa_ratio + query % gqa_ratio) * a.cache.head_size;
    }
};

struct Softmax {
    float largest;  // the largest score
    float total;    // the sum of exp(score - largest)
};

// Computes the sum over i of factors[row][i] * elements[i], for `Vectors` vectors of columns. Adds it to output[row] if
// `accumulate` is set, and otherwise stores it there.
template <class Kv, int RowCount, int Vectors>
INLINE void weighted_sum(const float* factors, int count, const typename Kv::Element* elements, int stride,
                         bool accumulate, float* output, const char* prefetch) {
    constexpr int kBytes = Vectors * kLanes * sizeof *elements;
    Floats sums[RowCount][Vectors];
    UNROLL for (int r = 0; r < RowCount; ++r) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
            sums[r][v] = accumulate ? load(output + r * kLocalStride + v * kLanes) : Floats{};
        }
    }
    for (int i = 0; i < count; ++i, elements += stride, prefetch += kBytes) {
        UNROLL for (int at = 0; at < kBytes; at += 64) __builtin_prefetch(prefetch + at, 0, 2);
        Floats lanes[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) lanes[v] = Kv::load_lanes(elements + v * kLanes);
        UNROLL for (int r = 0; r < RowCount; ++r) {
            Floats factor = splat(factors[r * kLocalStride + i]);
            UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(factor, lanes[v], sums[r][v]);
        }
    }
    UNROLL for (int r = 0; r < RowCount; ++r) {
        UNROLL for (int v = 0; v < Vectors; ++v) write(output + r * kLocalStride + v * kLanes, sums[r][v]);
    }
}

// Multiplies [RowCount][count] factors by the [count][width] elements of one KV block: queries by keys, or softmax
// weights by values. It prefetches as many bytes from `prefetch` as it reads from `elements`.
template <class Kv, int RowCount>
__attribute__((noinline)) void multiply_kv_block(const float* factors, int count, const typename Kv::Element* elements,
                                                 int width, bool accumulate, float* output, const void* prefetch) {
    constexpr int kSize = sizeof *elements;
    int column = 0;
    auto sweep = [&]<int Vectors>() INLINE_LAMBDA {
        for (; column + Vectors * kLanes <= width; column += Vectors * kLanes) {
            const char* ahead = static_cast<const char*>(prefetch) + column * count * kSize;
            weighted_sum<Kv, RowCount, Vectors>(factors, count, elements + column, width, accumulate, output + column,
                                                ahead);
        }
    };
    // With few rows, taking more columns at once hides the latency of the multiply-adds.
    if constexpr (2 * RowCount <= kAttentionRows) sweep.template operator()<2 * kAttentionVectors>();
    sweep.template operator()<kAttentionVectors>();
    sweep.template operator()<1>();
}

// Replaces the scores in [begin, end) with exp(score - largest), and the rest of [first, count) with zeros.
INLINE Softmax softmax_segment(float* scores, int first, int begin, int end, int count) {
    auto unmasked = [&](int i) { return (lane_numbers() >= begin - i) & (lane_numbers() < end - i); };
    Floats largest = splat(-__builtin_inff());
    for (int i = first; i < end; i += kLanes) largest = max(largest, unmasked(i) ? load(scores + i) : largest);
    float top = reduce_max(largest)[0];

    Floats total{};
    int i = first;
    for (; i < end; i += kLanes) {
        Floats weights = exp(load(scores + i) - top);
        if (i < begin || i + kLanes > end) weights = unmasked(i) ? weights : Floats{};
        total += weights;
        write(scores + i, weights);
    }
    for (; i < count; i += kLanes) write(scores + i, Floats{});
    return {top, reduce_add(total)[0]};
}

// Attends to one segment with `rows` queries, starting at `first`; `rows` is at most kAttentionRows. For each query
// with an unmasked key there, it calls emit(query, softmax, weighted sum of values). The sum is not yet normalized.
template <class Kv, class Emit> void attend_segment(const Queries& q, int first, int rows, int segment, Emit emit) {
    const KvLayer& cache = q.a.cache;
    int size = cache.head_size;
    int start = segment * kSegmentKeys;
    int remaining = q.last_key(first + rows - 1) + 1 - start;  // keys from `start` on, in this and later segments
    int first_block = scalar_max(0, q.first_key(first) - start) / kKvBlockTokens;
    if (remaining <= 0 || first_block >= kSegmentKeys / kKvBlockTokens) return;
    int count = scalar_min(remaining, kSegmentKeys);
    int block_count = divide_up(count, kKvBlockTokens);
    auto view = [&](int block, bool values) INLINE_LAMBDA {
        return KvHeadView<Kv>(cache, q.span, start / kKvBlockTokens + block, q.head, values);
    };
    auto multiply = [&](auto... arguments) INLINE_LAMBDA {
        with_count<kAttentionRows>(rows, [&]<int Count>() INLINE_LAMBDA {
            multiply_kv_block<Kv, Count>(arguments...);
        });
    };
    alignas(64) float heads[kAttentionRows][kLocalStride];  // the queries, and later their weighted sums of values
    alignas(64) float scores[kAttentionRows][kLocalStride];
    // The per-token scales of 8-bit keys and values are applied to the scores, which is cheaper than dequantizing.
    auto scale_scores = [&](int block, const float* scales) INLINE_LAMBDA {
        for (int r = 0; Kv::kScaled && r < rows; ++r) {
            float* row = scores[r] + block * kKvBlockTokens;
            for (int i = 0; i < kKvBlockTokens; i += kLanes) write(row + i, load(row + i) * load(scales + i));
        }
    };

    for (int r = 0; r < rows; ++r) {
        const float* query = q.head_in(q.a.queries, first + r);
        for (int i = 0; i < size; i += kLanes) write(heads[r] + i, load(query + i));
    }
    for (int block = first_block; block < block_count; ++block) {
        auto keys = view(block, false);
        auto next = block + 1 < block_count ? view(block + 1, false) : view(first_block, true);
        multiply(heads[0], size, keys.elements, kKvBlockTokens, /*accumulate=*/false,
                 scores[0] + block * kKvBlockTokens, next.elements);
        scale_scores(block, keys.scales);
    }

    Softmax softmax[kAttentionRows];
    auto begin = [&](int r) { return scalar_max(0, q.first_key(first + r) - start); };
    auto end = [&](int r) { return scalar_min(q.last_key(first + r) + 1 - start, count); };
    for (int r = 0; r < rows; ++r) {
        softmax[r] = softmax_segment(scores[r], first_block * kKvBlockTokens, begin(r), end(r), count);
    }

    for (int block = first_block; block < block_count; ++block) {
        auto values = view(block, true);
        auto next = block + 1 < block_count ? view(block + 1, true)
                    : remaining > count     ? view(block + 1, false)  // the first keys of the next segment
                                            : values;
        scale_scores(block, values.scales);
        multiply(scores[0] + block * kKvBlockTokens, scalar_min(kKvBlockTokens, count - block * kKvBlockTokens),
                 values.elements, size, /*accumulate=*/block > first_block, heads[0], next.elements);
    }
    for (int r = 0; r < rows; ++r) {
        if (begin(r) < end(r)) emit(first + r, softmax[r], heads[r]);
    }
}

// Adds one segment's result to the query's output, as in an online softmax. Normalizes it after the last segment.
inline void merge(const Queries& q, int query, int segment, Softmax& running, Softmax partial, const float* values) {
    float* output = q.head_in(q.a.output, query);
    float old_factor = 0;
    float new_factor = 1;
    bool is_first = segment == q.first_segment(query);
    if (is_first) {
        running = partial;
    } else {
        float largest = scalar_max(running.largest, partial.largest);
        old_factor = exp(splat(running.largest - largest))[0];
        new_factor = exp(splat(partial.largest - largest))[0];
        running = {largest, running.total * old_factor + partial.total * new_factor};
    }
    if (segment == q.last_segment(query)) {
        old_factor /= running.total;
        new_factor /= running.total;
    }
    for (int i = 0; i < q.a.cache.head_size; i += kLanes) {
        Floats added = load(values + i) * new_factor;
        write(output + i, is_first ? added : fma(load(output + i), splat(old_factor), added));
    }
}

// Divides the work of one span and one KV head into tasks. A task normally takes kTaskQueries queries through all their
// segments. With few queries, as in decoding, a task takes one segment instead, and leaves a partial result for each
// query in scratch memory.
struct SpanWork {
    int queries, first_segment, segments, tasks;
    bool by_segments;

    SpanWork(const Attention& a, const Span& span, int gqa_ratio)
        : queries(span.count * gqa_ratio), first_segment(first_key_pos(a, span.position) / kSegmentKeys),
          segments(divide_up(span.position + span.count, kSegmentKeys) - first_segment) {
        by_segments = queries <= kTaskQueries && segments > 1;
        tasks = by_segments ? segments : divide_up(queries, kTaskQueries);
    }
    int partials() const { return by_segments ? queries * segments : 0; }
};

template <class Kv> void attend_with(ThreadPool& threads, const Attention& a) {
    store_kv<Kv>(threads, a);
    if (!a.queries.width) return;

    int size = a.cache.head_size;
    int gqa_ratio = a.queries.width / (a.cache.heads * size);
    int tasks = 0;                     // per KV head
    size_t partial_floats = size + 2;  // a weighted sum of values, followed by its Softmax
    size_t partials = 0;               // per KV head
    for (int i = 0; i < a.span_count; ++i) {
        SpanWork work(a, a.spans[i], gqa_ratio);
        tasks += work.tasks;
        partials += work.partials();
    }
    float* scratch = static_cast<float*>(threads.scratch(a.cache.heads * partials * partial_floats * sizeof(float)));
    auto partial_at = [&](int head, size_t index) { return scratch + (head * partials + index) * partial_floats; };

    threads.run(a.cache.heads * tasks, [&](int task) {
        int head = task / tasks;
        int index = task % tasks;
        // Find the span that this task belongs to, and make `index` relative to it.
        size_t first_partial = 0;
        const Span* span = a.spans;
        SpanWork work(a, *span, gqa_ratio);
        while (index >= work.tasks) {
            index -= work.tasks;
            first_partial += work.partials();
            ++span;
            work = SpanWork(a, *span, gqa_ratio);
        }
        Queries q{a, *span, head, gqa_ratio};
        auto attend_tiles = [&](int first, int end, int segment, auto emit) {
            for (int query = first; query < end; query += kAttentionRows) {
                attend_segment<Kv>(q, query, scalar_min(kAttentionRows, end - query), segment, emit);
            }
        };
        if (work.by_segments) {
            int segment = work.first_segment + index;
            return attend_tiles(0, work.queries, segment, [&](int query, Softmax softmax, const float* values) {
                float* partial = partial_at(head, first_partial + query * work.segments + index);
                for (int i = 0; i < size; i += kLanes) write(partial + i, load(values + i));
                write(partial + size, softmax);
            });
        }
        int first = index * kTaskQueries;
        int end = scalar_min(first + kTaskQueries, work.queries);
        Softmax running[kTaskQueries];
        for (int segment = q.first_segment(first); segment <= q.last_segment(end - 1); ++segment) {
            attend_tiles(first, end, segment, [&](int query, Softmax softmax, const float* values) {
                merge(q, query, segment, running[query - first], softmax, values);
            });
        }
    });

    // Merge the partial results, in the same order as above.
    threads.run(partials > 0 ? a.cache.heads : 0, [&](int head) {
        size_t first_partial = 0;
        for (const Span* span = a.spans; span < a.spans + a.span_count; ++span) {
            SpanWork work(a, *span, gqa_ratio);
            Queries q{a, *span, head, gqa_ratio};
            for (int query = 0; work.by_segments && query < work.queries; ++query) {
                Softmax running{};
                for (int segment = q.first_segment(query); segment <= q.last_segment(query); ++segment) {
                    const float* partial =
                        partial_at(head, first_partial + query * work.segments + segment - work.first_segment);
                    merge(q, query, segment, running, read<Softmax>(partial + size), partial);
                }
            }
            first_partial += work.partials();
        }
    });
}

inline void attend(ThreadPool& threads, const Attention& a) {
    a.cache.bits == 8 ? attend_with<KvInt8>(threads, a) : attend_with<KvF16>(threads, a);
}

}  // namespace
}  // namespace stoker
