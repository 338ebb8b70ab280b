// Paged attention. It always reads keys and values from the cache, so new and cached tokens are rounded alike.
// It is causal unless a span has `last_key_pos`.
//
// A query gets one softmax per segment of keys, and its segments are merged in order. That arithmetic is the same
// whether one thread walks all segments or several share them. `Method` is AttentionF16 or AttentionInt8.
#pragma once

#include "attention_f16.h"
#include "attention_int8.h"

namespace stoker {
namespace {

constexpr int kTaskQueries = 4 * kAttentionRows;

// Adds one segment's result to the query's output, as in an online softmax. Normalizes it after the last segment.
template <class Method>
void merge(const Queries& q, int query, int segment, Softmax& running, Softmax partial, const float* sums) {
    float* output = q.head_in(q.a.output, query);
    int size = q.a.cache.head_size;
    if (segment == q.first_segment(query)) {
        running = partial;
        for (int i = 0; i < size; i += kLanes) write(output + i, load(sums + i));
    } else {
        float largest = scalar_max(running.largest, partial.largest);
        Floats old_factor = exp2(splat(running.largest - largest), kExp2Precise);
        Floats new_factor = exp2(splat(partial.largest - largest), kExp2Precise);
        running = {largest, running.total * old_factor[0] + partial.total * new_factor[0]};
        for (int i = 0; i < size; i += kLanes) {
            write(output + i, fma(load(output + i), old_factor, load(sums + i) * new_factor));
        }
    }
    if (segment != q.last_segment(query)) return;
    for (int i = 0; i < size; i += kLanes) write(output + i, load(output + i) * (1 / running.total));
    Method::finish(output, size);
}

// Takes the queries from `first` to `end`, at most kTaskQueries, through these segments. For each query and each segment
// that it attends to, it calls emit(query, segment, softmax, weighted sum of values).
template <class Method, class Emit>
void attend_segments(const Queries& q, int first, int end, int first_segment, int last_segment, Emit emit) {
    typename Method::Query prepared[kTaskQueries];
    for (int query = first; query < end; ++query) {
        Method::prepare(q.a, q.head_in(q.a.queries, query), prepared[query - first]);
    }
    TileResult result;
    for (int segment = first_segment; segment <= last_segment; ++segment) {
        for (int query = first; query < end; query += kAttentionRows) {
            Tile tile(q, query, scalar_min(kAttentionRows, end - query), segment);
            if (tile.first_block >= tile.end_block) continue;
            Method::attend(tile, prepared + (query - first), result);
            for (int r = 0; r < tile.rows; ++r) {
                if (!tile.range(r).empty()) emit(query + r, segment, result.softmax[r], result.sums[r]);
            }
        }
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
    int partial_index(int query, int segment) const { return query * segments + segment - first_segment; }
};

template <class Method> void attend(const Step& step, const Attention& a) {
    int size = a.cache.head_size;
    int gqa_ratio = a.queries.width / (a.cache.heads * size);
    int tasks = 0;                     // per KV head
    size_t partial_floats = size + 2;  // a weighted sum of values, followed by its Softmax
    size_t partials = 0;               // per KV head
    for (const Span& span : step.spans) {
        SpanWork work(a, span, gqa_ratio);
        tasks += work.tasks;
        partials += work.partials();
    }
    auto* scratch = static_cast<float*>(step.threads.scratch(a.cache.heads * partials * partial_floats * sizeof(float)));
    auto partial_at = [&](int head, size_t index) { return scratch + (head * partials + index) * partial_floats; };

    step.threads.run(a.cache.heads * tasks, [&](int task) {
        int head = task / tasks;
        int index = task % tasks;
        // Find the span that this task belongs to, and make `index` relative to it.
        size_t first_partial = 0;
        const Span* span = step.spans.data;
        SpanWork work(a, *span, gqa_ratio);
        while (index >= work.tasks) {
            index -= work.tasks;
            first_partial += work.partials();
            ++span;
            work = SpanWork(a, *span, gqa_ratio);
        }
        Queries q{step, a, *span, head, gqa_ratio};
        if (work.by_segments) {
            auto keep = [&](int query, int segment, Softmax softmax, const float* sums) {
                float* partial = partial_at(head, first_partial + work.partial_index(query, segment));
                for (int i = 0; i < size; i += kLanes) write(partial + i, load(sums + i));
                write(partial + size, softmax);
            };
            int segment = work.first_segment + index;
            return attend_segments<Method>(q, 0, work.queries, segment, segment, keep);
        }
        int first = index * kTaskQueries;
        int end = scalar_min(first + kTaskQueries, work.queries);
        Softmax running[kTaskQueries];
        auto add = [&](int query, int segment, Softmax softmax, const float* sums) {
            merge<Method>(q, query, segment, running[query - first], softmax, sums);
        };
        attend_segments<Method>(q, first, end, q.first_segment(first), q.last_segment(end - 1), add);
    });

    // Merge the partial results, in the same order as above.
    step.threads.run(partials > 0 ? a.cache.heads : 0, [&](int head) {
        size_t first_partial = 0;
        for (const Span& span : step.spans) {
            SpanWork work(a, span, gqa_ratio);
            Queries q{step, a, span, head, gqa_ratio};
            for (int query = 0; work.by_segments && query < work.queries; ++query) {
                Softmax running{};
                for (int segment = q.first_segment(query); segment <= q.last_segment(query); ++segment) {
                    const float* partial = partial_at(head, first_partial + work.partial_index(query, segment));
                    merge<Method>(q, query, segment, running, read<Softmax>(partial + size), partial);
                }
            }
            first_partial += work.partials();
        }
    });
}

inline void run(const Step& step, const Attention& a) {
    a.cache.bits == 8 ? attend<AttentionInt8>(step, a) : attend<AttentionF16>(step, a);
}

}  // namespace
}  // namespace stoker
