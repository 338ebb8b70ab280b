// Divides attention into tasks. Every KV head has the same ones.
//
// A task normally takes some of a span's queries through all their segments. A span with few queries, as in decoding,
// is "split": a task takes only some of its segments, and leaves a partial result for each in scratch memory. Split
// spans with a common prefix share the tasks for that prefix, so that a step reads its keys and values only once.
#pragma once

#include "attention_tile.h"

namespace stoker {
namespace {

class AttentionPlan {
public:
    struct Token {
        const Span* span;
        int index;  // in the span
        // A token of a split span has a partial result for each query head and each of these segments, in that order.
        int first_segment, segments;
        size_t first_partial;
    };
    // Queries are numbered in the order [entry of `tokens`][query head].
    struct Task {
        int first_query, queries, first_segment, end_segment;
    };

    int gqa_ratio;  // query heads per KV head
    Token* tokens;
    Task* tasks;
    int task_count = 0;
    int split_queries;  // The queries of the split spans come first.
    size_t partials = 0;

    // A task gets at most `task_queries` queries.
    AttentionPlan(const Step& step, const Attention& a, int task_queries)
        : gqa_ratio(a.queries.width / (a.cache.heads * a.cache.head_size)), a_(a), task_queries_(task_queries) {
        allocate(step);
        int count = 0;
        for (int i = 0; i < step.spans.count; ++i) {
            const Span& span = step.spans[step.spans_by_prefix[i]];
            if (!is_split(span)) continue;
            splits_[count] = {token_count_, count > 0 ? common_segments(*tokens[token_count_ - 1].span, span) : 0};
            ++count;
            add_tokens(span, segments_of(span));
        }
        splits_[count].first_token = token_count_;
        split_queries = token_count_ * gqa_ratio;
        if (count > 0) add_split_tasks(0, count, 0);
        for (const Span& span : step.spans) {
            if (is_split(span)) continue;
            int first_token = token_count_;
            add_tokens(span, 0);
            add_tasks(first_token, token_count_, first_segment(span), end_segment(span));
        }
    }

private:
    struct SplitSpan {
        int first_token;
        int common_segments;  // with the split span before it
    };

    const Attention& a_;
    int task_queries_;
    int task_segments_;  // the most that a task of one split span takes
    int token_count_ = 0;
    SplitSpan* splits_;  // in the order of `spans_by_prefix`, with one more entry that marks the end

    int first_needed(const Span& span) const { return a_.selected_only ? span.first_selected : 0; }
    int queries_of(const Span& span) const { return (span.count - first_needed(span)) * gqa_ratio; }
    int first_segment(const Span& span) const { return first_key_pos(a_, span.position) / kSegmentKeys; }
    int end_segment(const Span& span) const {
        return divide_up(a_.end_position ? a_.end_position : span.position + span.count, kSegmentKeys);
    }
    int segments_of(const Span& span) const { return end_segment(span) - first_segment(span); }
    bool is_split(const Span& span) const {
        return queries_of(span) > 0 && queries_of(span) <= task_queries_ && segments_of(span) > 1;
    }

    // Returns how many whole segments at the start of both spans' sequences have the same KV blocks.
    int common_segments(const Span& first, const Span& second) const {
        // With a window, each sequence has a ring of its own. With a radius, each starts at a key of its own.
        if (a_.cache.window || a_.radius) return 0;
        int limit = scalar_min(first.position, second.position) / kKvBlockTokens, block = 0;
        while (block < limit && first.block_table[block] == second.block_table[block]) ++block;
        return scalar_min(block / kSegmentBlocks, end_segment(first));  // Cross-attention ends before the spans do.
    }

    void allocate(const Step& step) {
        size_t whole_tasks = 0, split_segments = 0;
        for (const Span& span : step.spans) {
            if (is_split(span)) split_segments += segments_of(span);
            else whole_tasks += divide_up(queries_of(span), task_queries_);
        }
        // A task with more segments prepares its queries less often, but the threads need many tasks to end together.
        constexpr int kTasksPerThread = 16;
        task_segments_ = int(split_segments * a_.cache.heads / (kTasksPerThread * step.threads.size()));
        size_t max_tasks = whole_tasks + split_segments;
        size_t bytes = a_.queries.count * sizeof(Token) + max_tasks * sizeof(Task);
        tokens = static_cast<Token*>(step.threads.scratch(bytes + (step.spans.count + 1) * sizeof(SplitSpan), 1));
        tasks = reinterpret_cast<Task*>(tokens + a_.queries.count);
        splits_ = reinterpret_cast<SplitSpan*>(tasks + max_tasks);
    }

    void add_tokens(const Span& span, int segments) {
        for (int index = first_needed(span); index < span.count; ++index, partials += gqa_ratio * segments) {
            tokens[token_count_++] = {&span, index, first_segment(span), segments, partials};
        }
    }

    void add_tasks(int first_token, int end_token, int first_segment, int end_segment) {
        for (int query = first_token * gqa_ratio; query < end_token * gqa_ratio; query += task_queries_) {
            int count = scalar_min(task_queries_, end_token * gqa_ratio - query);
            tasks[task_count++] = {query, count, first_segment, end_segment};
        }
    }

    // Adds the tasks of the split spans from `first` to `end`, from the segment `from` on. It takes the segments that
    // all of them share, and then recurses into each run of spans that share more.
    void add_split_tasks(int first, int end, int from) {
        const Span& span = *tokens[splits_[first].first_token].span;
        int to = end_segment(span);
        for (int i = first + 1; i < end; ++i) to = scalar_min(to, splits_[i].common_segments);
        int length = scalar_max(1, task_segments_ / (end - first));
        for (int segment = scalar_max(from, first_segment(span)); segment < to; segment += length) {
            add_tasks(splits_[first].first_token, splits_[end].first_token, segment, scalar_min(segment + length, to));
        }
        if (end - first == 1) return;
        for (int i = first + 1, start = first; i <= end; ++i) {
            if (i < end && splits_[i].common_segments > to) continue;
            add_split_tasks(start, i, to);
            start = i;
        }
    }
};

}  // namespace
}  // namespace stoker
