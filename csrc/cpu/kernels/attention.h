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
void merge(const Query& query, int size, int segment, Softmax& running, Softmax partial, const float* sums) {
    float* output = query.output;
    if (segment == query.first_segment()) {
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
    if (segment != query.last_segment()) return;
    float inverse = 1 / running.total;
    for (int i = 0; i < size; i += kLanes) write(output + i, load(output + i) * inverse);
    Method::finish(output, size);
}

// Takes `count` queries from `first` on, at most kTaskQueries, through these segments. For each segment that a query
// attends to, it calls emit(the query's index among these, the query, segment, softmax, weighted sum of values).
template <class Method, class Emit>
void attend_segments(const Queries& q, int first, int count, int first_segment, int last_segment, Emit emit) {
    Query queries[kTaskQueries];
    typename Method::Prepared prepared[kTaskQueries];
    for (int i = 0; i < count; ++i) {
        queries[i] = q[first + i];
        Method::prepare(q.a, queries[i].input, prepared[i]);
    }
    TileResult result;
    for (int segment = first_segment; segment <= last_segment; ++segment) {
        for (int i = 0; i < count; i += kAttentionRows) {
            Tile tile(q, queries + i, scalar_min(kAttentionRows, count - i), segment);
            if (tile.first_block >= tile.end_block) continue;
            Method::attend(tile, prepared + i, result);
            for (int r = 0; r < tile.rows; ++r) {
                if (!tile.range(r).empty()) emit(i + r, queries[i + r], segment, result.softmax[r], result.sums[r]);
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
    size_t scratch_bytes = a.cache.heads * partials * partial_floats * sizeof(float);
    float* scratch = static_cast<float*>(step.threads.scratch(scratch_bytes));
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
            auto keep = [&](int query, const Query&, int segment, Softmax softmax, const float* sums) {
                float* partial = partial_at(head, first_partial + work.partial_index(query, segment));
                for (int i = 0; i < size; i += kLanes) write(partial + i, load(sums + i));
                write(partial + size, softmax);
            };
            int segment = work.first_segment + index;
            return attend_segments<Method>(q, 0, work.queries, segment, segment, keep);
        }
        int first = index * kTaskQueries;
        int count = scalar_min(kTaskQueries, work.queries - first);
        Softmax running[kTaskQueries];
        auto add = [&](int i, const Query& query, int segment, Softmax softmax, const float* sums) {
            merge<Method>(query, size, segment, running[i], softmax, sums);
        };
        attend_segments<Method>(q, first, count, q[first].first_segment(), q[first + count - 1].last_segment(), add);
    });

    // Merge the partial results, in the same order as above.
    step.threads.run(partials > 0 ? a.cache.heads : 0, [&](int head) {
        size_t first_partial = 0;
        for (const Span& span : step.spans) {
            SpanWork work(a, span, gqa_ratio);
            Queries q{step, a, span, head, gqa_ratio};
            for (int i = 0; work.by_segments && i < work.queries; ++i) {
                Query query = q[i];
                Softmax running{};
                for (int segment = query.first_segment(); segment <= query.last_segment(); ++segment) {
                    const float* partial = partial_at(head, first_partial + work.partial_index(i, segment));
                    merge<Method>(query, size, segment, running, read<Softmax>(partial + size), partial);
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
