// Attention over paged keys and values, always as they were rounded for storage. It is causal but for a span's horizons.
//
// Keys are cut into segments at fixed absolute positions. A query gets one softmax per segment, and its segments are
// merged in order. That arithmetic is the same whether one thread walks all segments or several share them.
#pragma once

#include "kv.h"

namespace stoker {
namespace {

constexpr int kSegment = 256;
constexpr int kTaskQueries = 4 * kAttentionRows;
constexpr int kLocalStride = greater(kSegment, kMaxHeadSize) + 16;  // not a power of two, which would crowd cache sets
static_assert(kSegment % kPageTokens == 0);

// The position of the first key that a query sees.
INLINE int first_seen(const Attention& a, int position) {
    return lesser(position, greater(a.first_position, a.cache.window ? position + 1 - a.cache.window : 0));
}

// The queries of one span that share one key head, numbered token by token.
struct Queries {
    const Attention& a;
    const Span& span;
    int head, group;

    INLINE int position(int query) const { return span.position + query / group; }
    INLINE int first_key(int query) const { return first_seen(a, position(query)); }
    INLINE int last_key(int query) const { return span.horizons ? span.horizons[query / group] : position(query); }
    INLINE float* in(const Rows& rows, int query) const {
        return row_of(rows, span.first_row + query / group) + (head * group + query % group) * a.cache.head_size;
    }
};

struct Softmax {
    float largest, total;
};

// output[row] (+)= sum over i of factors[row][i] * elements[i], for `Vectors` vectors of columns.
template <class Kv, int RowCount, int Vectors>
INLINE void weighted_sum(const float* factors, int count, const typename Kv::Element* elements, int stride,
                         bool accumulate, float* output, const char* upcoming) {
    constexpr int kBytes = Vectors * kLanes * sizeof *elements;
    Floats sums[RowCount][Vectors];
    UNROLL for (int r = 0; r < RowCount; ++r) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
            sums[r][v] = accumulate ? load(output + r * kLocalStride + v * kLanes) : Floats{};
        }
    }
    for (int i = 0; i < count; ++i, elements += stride, upcoming += kBytes) {
        UNROLL for (int at = 0; at < kBytes; at += 64) __builtin_prefetch(upcoming + at, 0, 2);
        Floats lanes[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) lanes[v] = Kv::read_lanes(elements + v * kLanes);
        UNROLL for (int r = 0; r < RowCount; ++r) {
            Floats factor = splat(factors[r * kLocalStride + i]);
            UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(factor, lanes[v], sums[r][v]);
        }
    }
    UNROLL for (int r = 0; r < RowCount; ++r) {
        UNROLL for (int v = 0; v < Vectors; ++v) write(output + r * kLocalStride + v * kLanes, sums[r][v]);
    }
}

// A page's share of either product: [rows][count] times [count][width]. It fetches as much of `upcoming` as it reads.
template <class Kv, int RowCount>
__attribute__((noinline)) void multiply_page(const float* factors, int count, const typename Kv::Element* elements,
                                             int width, bool accumulate, float* output, const void* upcoming) {
    constexpr int kSize = sizeof *elements;
    int column = 0;
    auto sweep = [&]<int Vectors>() INLINE_LAMBDA {
        for (; column + Vectors * kLanes <= width; column += Vectors * kLanes) {
            const char* ahead = static_cast<const char*>(upcoming) + column * count * kSize;
            weighted_sum<Kv, RowCount, Vectors>(factors, count, elements + column, width, accumulate, output + column,
                                                ahead);
        }
    };
    // Few rows need more columns at once to hide the latency of their sums.
    if constexpr (2 * RowCount <= kAttentionRows) sweep.template operator()<2 * kAttentionVectors>();
    sweep.template operator()<kAttentionVectors>();
    sweep.template operator()<1>();
}

// Turns the scores from `begin` to `end` into weights, and the others, from `first` to `count`, into zeros.
INLINE Softmax weigh(float* scores, int first, int begin, int end, int count) {
    auto seen = [&](int i) { return (lane_numbers() >= begin - i) & (lane_numbers() < end - i); };
    Floats largest = splat(-__builtin_inff());
    for (int i = first; i < end; i += kLanes) largest = max(largest, seen(i) ? load(scores + i) : largest);
    float top = reduce_max(largest);

    Floats total{};
    int i = first;
    for (; i < end; i += kLanes) {
        Floats weights = exponential(load(scores + i) - top);
        if (i < begin || i + kLanes > end) weights = seen(i) ? weights : Floats{};
        total += weights;
        write(scores + i, weights);
    }
    for (; i < count; i += kLanes) write(scores + i, Floats{});
    return {top, reduce_add(total)};
}

// One segment for up to kAttentionRows queries. Calls done(query, softmax, weighted values) for those that see it.
template <class Kv, class Done> void attend_segment(const Queries& q, int first, int rows, int segment, Done done) {
    const KvLayer& cache = q.a.cache;
    int size = cache.head_size, start = segment * kSegment, remaining = q.last_key(first + rows - 1) + 1 - start;
    int first_page = greater(0, q.first_key(first) - start) / kPageTokens;
    if (remaining <= 0 || first_page >= kSegment / kPageTokens) return;
    int count = lesser(remaining, kSegment), page_count = divide_up(count, kPageTokens);
    auto half = [&](int page, bool values) INLINE_LAMBDA {
        return PageHalf<Kv>(cache, q.span, start / kPageTokens + page, q.head, values);
    };
    auto multiply = [&](auto... arguments) INLINE_LAMBDA {
        with_count<kAttentionRows>(rows, [&]<int Count>() INLINE_LAMBDA { multiply_page<Kv, Count>(arguments...); });
    };
    alignas(64) float heads[kAttentionRows][kLocalStride], scores[kAttentionRows][kLocalStride];
    auto scale_scores = [&](int page, const float* scales) INLINE_LAMBDA {
        for (int r = 0; Kv::kScaled && r < rows; ++r) {
            float* row = scores[r] + page * kPageTokens;
            for (int i = 0; i < kPageTokens; i += kLanes) write(row + i, load(row + i) * load(scales + i));
        }
    };

    for (int r = 0; r < rows; ++r) {
        const float* query = q.in(q.a.queries, first + r);
        for (int i = 0; i < size; i += kLanes) write(heads[r] + i, load(query + i));
    }
    for (int page = first_page; page < page_count; ++page) {
        auto keys = half(page, false), next = page + 1 < page_count ? half(page + 1, false) : half(first_page, true);
        multiply(heads[0], size, keys.elements, kPageTokens, false, scores[0] + page * kPageTokens, next.elements);
        scale_scores(page, keys.scales);
    }

    Softmax softmax[kAttentionRows];
    auto begin = [&](int r) { return greater(0, q.first_key(first + r) - start); };
    auto end = [&](int r) { return lesser(q.last_key(first + r) + 1 - start, count); };
    for (int r = 0; r < rows; ++r) softmax[r] = weigh(scores[r], first_page * kPageTokens, begin(r), end(r), count);

    for (int page = first_page; page < page_count; ++page) {
        auto values = half(page, true);
        auto next = page + 1 < page_count ? half(page + 1, true) : remaining > count ? half(page + 1, false) : values;
        scale_scores(page, values.scales);
        multiply(scores[0] + page * kPageTokens, lesser(kPageTokens, count - page * kPageTokens), values.elements, size,
                 page > first_page, heads[0], next.elements);
    }
    for (int r = 0; r < rows; ++r) {
        if (begin(r) < end(r)) done(first + r, softmax[r], heads[r]);
    }
}

// Folds a segment into the query's output, and normalizes that after the last one.
inline void merge(const Queries& q, int query, int segment, Softmax& running, Softmax part, const float* values) {
    float* output = q.in(q.a.output, query);
    float old_factor = 0, new_factor = 1;
    bool opens = segment == q.first_key(query) / kSegment;
    if (opens) {
        running = part;
    } else {
        float largest = greater(running.largest, part.largest);
        old_factor = exponential(splat(running.largest - largest))[0];
        new_factor = exponential(splat(part.largest - largest))[0];
        running = {largest, running.total * old_factor + part.total * new_factor};
    }
    if (segment == q.last_key(query) / kSegment) old_factor /= running.total, new_factor /= running.total;
    for (int i = 0; i < q.a.cache.head_size; i += kLanes) {
        Floats added = load(values + i) * new_factor;
        write(output + i, opens ? added : fma(load(output + i), splat(old_factor), added));
    }
}

// How one span's work for one key head is cut into tasks: by queries, or by segments if it has few queries.
struct SpanWork {
    int queries, first_segment, segments, tasks;
    bool by_segments;

    SpanWork(const Attention& a, const Span& span, int group)
        : queries(span.count * group), first_segment(first_seen(a, span.position) / kSegment),
          segments(divide_up(span.position + span.count, kSegment) - first_segment) {
        by_segments = queries <= kTaskQueries && segments > 1;
        tasks = by_segments ? segments : divide_up(queries, kTaskQueries);
    }
    int parts() const { return by_segments ? queries * segments : 0; }
};

template <class Kv> void attend_with(Workers& workers, const Attention& a) {
    store_kv<Kv>(workers, a);
    if (!a.queries.width) return;

    int size = a.cache.head_size, group = a.queries.width / (a.cache.heads * size), tasks = 0;
    size_t part_floats = size + 2, parts = 0;
    for (int i = 0; i < a.span_count; ++i) {
        SpanWork work(a, a.spans[i], group);
        tasks += work.tasks, parts += work.parts();
    }
    float* scratch = static_cast<float*>(workers.scratch(a.cache.heads * parts * part_floats * sizeof(float)));
    auto part_at = [&](int head, size_t index) { return scratch + (head * parts + index) * part_floats; };

    workers.run(a.cache.heads * tasks, [&](int task) {
        int head = task / tasks, index = task % tasks;
        size_t first_part = 0;
        const Span* span = a.spans;
        SpanWork work(a, *span, group);
        for (; index >= work.tasks; work = SpanWork(a, *++span, group)) {
            index -= work.tasks, first_part += work.parts();
        }
        Queries q{a, *span, head, group};
        auto attend_tiles = [&](int first, int end, int segment, auto done) {
            for (int query = first; query < end; query += kAttentionRows) {
                attend_segment<Kv>(q, query, lesser(kAttentionRows, end - query), segment, done);
            }
        };
        if (work.by_segments) {
            int segment = work.first_segment + index;
            return attend_tiles(0, work.queries, segment, [&](int query, Softmax softmax, const float* values) {
                float* part = part_at(head, first_part + query * work.segments + index);
                for (int i = 0; i < size; i += kLanes) write(part + i, load(values + i));
                write(part + size, softmax);
            });
        }
        int first = index * kTaskQueries, end = lesser(first + kTaskQueries, work.queries);
        Softmax running[kTaskQueries];
        for (int segment = q.first_key(first) / kSegment; segment <= q.last_key(end - 1) / kSegment; ++segment) {
            attend_tiles(first, end, segment, [&](int query, Softmax softmax, const float* values) {
                merge(q, query, segment, running[query - first], softmax, values);
            });
        }
    });

    workers.run(parts > 0 ? a.cache.heads : 0, [&](int head) {
        size_t first_part = 0;
        for (const Span* span = a.spans; span < a.spans + a.span_count; ++span) {
            SpanWork work(a, *span, group);
            Queries q{a, *span, head, group};
            for (int query = 0; work.by_segments && query < work.queries; ++query) {
                Softmax running{};
                for (int segment = q.first_key(query) / kSegment; segment <= q.last_key(query) / kSegment; ++segment) {
                    const float* part = part_at(head, first_part + query * work.segments + segment - work.first_segment);
                    merge(q, query, segment, running, read<Softmax>(part + size), part);
                }
            }
            first_part += work.parts();
        }
    });
}

inline void attend(Workers& workers, const Attention& a) {
    a.cache.bits == 8 ? attend_with<Kv8>(workers, a) : attend_with<Kv16>(workers, a);
}

}  // namespace
}  // namespace stoker
