// Paged attention. It always reads keys and values from the cache, so new and cached tokens are rounded alike.
// It is causal unless a span has `last_key_pos`, or the operation has `end_position`.
//
// A query gets one softmax per segment of keys, and its segments are merged in order. That arithmetic is the same
// whether one thread walks all segments or several share them.
//
// A `Kernel` holds the queries of one tile, and has these members:
//
//   kRows, kTiles               The most queries in a tile, and the most tiles in a task.
//   prepare(a, queries, rows)   Takes the queries.
//   attend(tile, results)       Computes their results for one segment.
//   Results                     Their type, which can be cleared, merged with the next segment's, and consumed once.
//   finish(output, size)        Completes a query's normalized output.
#pragma once

#include "attention_f16.h"
#include "attention_int8_decode.h"
#include "attention_int8_prefill.h"
#include "attention_latent.h"
#include "attention_plan.h"

namespace stoker {
namespace {

// Runs the plan's tasks for one KV head.
class HeadAttention {
public:
    using Task = AttentionPlan::Task;

    // A partial result in `scratch` is a weighted sum of values, followed by its Softmax.
    static INLINE size_t partial_floats(const Attention& a) { return a.cache.head_size + 2; }

    INLINE HeadAttention(KvHead head, const AttentionPlan& plan, float* scratch)
        : head_(head), plan_(plan), scratch_(scratch), size_(head.a.cache.head_size) {}

    // Returns the blocks that a task reads in a segment. Entries past its last block repeat that block.
    INLINE SegmentBlocks blocks_of(const Task& task, int segment) const {
        Query last = query_at(task.first_query + task.queries - 1);
        SegmentBlocks blocks;
        for (int i = 0; i < kSegmentBlocks; ++i) {
            int block = scalar_min(segment * kSegmentBlocks + i, last.last_key / kKvBlockTokens);
            blocks.starts[i] = head_in_block(head_.step, head_.a.cache, *last.span, block, head_.index);
        }
        return blocks;
    }

    // `after` has the blocks that the thread probably reads first after this task. The buffers here take about
    // 280 KiB of stack, about half of what macOS gives a thread.
    template <class Kernel> __attribute__((noinline)) void attend(const Task& task, const SegmentBlocks& after) const {
        Query queries[Kernel::kTiles * Kernel::kRows];
        Kernel kernels[Kernel::kTiles];
        typename Kernel::Results merged[Kernel::kTiles], results;
        // Calls body(the tile's index, its first query, its number of queries).
        auto for_tiles = [&](auto body) INLINE_LAMBDA {
            for (int first = 0; first < task.queries; first += Kernel::kRows) {
                body(first / Kernel::kRows, first, scalar_min(Kernel::kRows, task.queries - first));
            }
        };
        bool split = task.first_query < plan_.split_queries;
        for (int i = 0; i < task.queries; ++i) queries[i] = query_at(task.first_query + i);
        for_tiles([&](int index, int first, int rows) {
            kernels[index].prepare(head_.a, queries + first, rows);
            if (!split) merged[index].clear(rows, size_);
        });
        int end = scalar_min(task.end_segment, queries[task.queries - 1].last_segment() + 1);
        for (int segment = task.first_segment; segment < end; ++segment) {
            SegmentBlocks upcoming = segment + 1 < end ? blocks_of(task, segment + 1) : after;
            for_tiles([&](int index, int first, int rows) {
                Tile tile(head_, queries + first, rows, segment, upcoming);
                if (tile.first_block >= tile.end_block) return;
                kernels[index].attend(tile, results);
                if (!split) return merged[index].merge(results, rows, size_);
                results.consume(rows, size_, [&](int row, Partial partial) {
                    float* kept = partial_at(task.first_query + first + row, segment);
                    for (int i = 0; i < size_; i += kLanes) write(kept + i, partial.sums_at(i));
                    write(kept + size_, partial.softmax);
                });
            });
        }
        if (split) return;
        for_tiles([&](int index, int first, int rows) {
            merged[index].consume(rows, size_, [&](int row, Partial result) {
                write_output<Kernel>(queries[first + row], result);
            });
        });
    }

    // Completes a query of a split span.
    template <class Kernel> void merge_partials(int index) const {
        Query query = query_at(index);
        Softmax softmax;
        for (int i = 0; i < size_; i += kLanes) write(query.output + i, Floats{});
        for (int segment = query.first_segment(); segment <= query.last_segment(); ++segment) {
            const float* kept = partial_at(index, segment);
            merge_partial(softmax, query.output, {read<Softmax>(kept + size_), kept}, size_);
        }
        write_output<Kernel>(query, {softmax, query.output});
    }

private:
    const KvHead head_;
    const AttentionPlan& plan_;
    float* scratch_;
    int size_;

    INLINE Query query_at(int index) const {
        const AttentionPlan::Token& token = plan_.tokens[index / plan_.gqa_ratio];
        const Span& span = *token.span;
        int position = span.position + token.index;
        int row = span.first_row + token.index;
        int head = head_.index * plan_.gqa_ratio + index % plan_.gqa_ratio;
        const Attention& a = head_.a;
        return {&span, first_key_pos(a, position), last_key_pos(a, span, token.index),
                row_at(a.queries, row) + head * size_, row_at(a.output, row) + head * size_, position, head};
    }

    INLINE float* partial_at(int query, int segment) const {
        const AttentionPlan::Token& token = plan_.tokens[query / plan_.gqa_ratio];
        size_t index = token.first_partial + query % plan_.gqa_ratio * token.segments + segment - token.first_segment;
        return scratch_ + (head_.index * plan_.partials + index) * partial_floats(head_.a);
    }

    template <class Kernel> INLINE void write_output(const Query& query, Partial result) const {
        auto [largest, total] = result.softmax;
        const float* sinks = head_.a.sinks;
        float inverse = sinks ? inverse_total_with_sink(splat(largest), splat(total), sinks[query.head])[0] : 1 / total;
        for (int i = 0; i < size_; i += kLanes) write(query.output + i, result.sums_at(i) * inverse);
        Kernel::finish(query.output, size_);
    }
};

// A task uses the kernel `Few` if its queries fit in that, and otherwise `Many`.
template <class Few, class Many> void attend(const Step& step, const Attention& a) {
    AttentionPlan plan(step, a, Many::kTiles * Many::kRows);
    size_t bytes = a.cache.heads * plan.partials * HeadAttention::partial_floats(a) * sizeof(float);
    float* scratch = static_cast<float*>(step.threads.scratch(bytes));
    auto head_at = [&](int head) { return HeadAttention({step, a, head}, plan, scratch); };

    int tasks = a.cache.heads * plan.task_count;
    step.threads.run(tasks, [&](int index) {
        int next = scalar_min(index + 1, tasks - 1);
        const AttentionPlan::Task& task = plan.tasks[index % plan.task_count];
        const AttentionPlan::Task& next_task = plan.tasks[next % plan.task_count];
        SegmentBlocks after = head_at(next / plan.task_count).blocks_of(next_task, next_task.first_segment);
        HeadAttention head = head_at(index / plan.task_count);
        task.queries <= Few::kTiles * Few::kRows ? head.attend<Few>(task, after) : head.attend<Many>(task, after);
    });
    step.threads.run(a.cache.heads * plan.split_queries, [&](int index) {
        head_at(index / plan.split_queries).template merge_partials<Many>(index % plan.split_queries);
    });
}

inline void run(const Step& step, const Attention& a) {
    if (a.cache.bits == 8) attend<AttentionInt8Decode, AttentionInt8Prefill>(step, a);
    else if (a.cache.latent) attend<AttentionLatent, AttentionLatent>(step, a);
    else attend<AttentionF16, AttentionF16>(step, a);
}

}  // namespace
}  // namespace stoker
