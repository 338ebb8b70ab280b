#include "program.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "require.h"
#include "trace.h"

namespace stoker {
namespace {

// Rows that are a multiple of 1 KiB apart would compete for a few cache sets, so such rows get extra padding.
int stride_for(int width) { return padded(width) + (padded(width) % 256 == 0 ? kStripRows : 0); }

bool all_below(std::span<const int32_t> values, size_t limit) {
    return std::all_of(values.begin(), values.end(), [=](int32_t i) { return i >= 0 && size_t(i) < limit; });
}

// Turns the sequences into spans. `last_key_pos` has room for every token.
std::vector<Span> make_spans(const StepInput& input, int32_t* last_key_pos) {
    std::vector<Span> spans;
    auto embeds = input.input_embeds.begin();
    int first_row = 0;
    for (const auto& [count, position, block_table, slot, slot_bytes, committed_len, commit_to] : input.sequences) {
        Span span{first_row, count, position, block_table.data(), slot, committed_len, commit_to, nullptr, count};
        int end_row = first_row + count;
        for (; embeds != input.input_embeds.end() && embeds->first_row < end_row; ++embeds) {
            int embeds_begin = embeds->first_row - first_row;
            if (!embeds->bidirectional) continue;
            if (!span.last_key_pos) {
                std::iota(last_key_pos, last_key_pos + count, position);  // The other tokens stay causal.
                span.last_key_pos = last_key_pos;
            }
            std::fill_n(last_key_pos + embeds_begin, embeds->count, position + embeds_begin + embeds->count - 1);
        }
        spans.push_back(span);
        first_row = end_row;
        last_key_pos += count;
    }
    for (int row : input.selected) {
        auto is_before = [&](const Span& span) { return span.first_row + span.count <= row; };
        Span& span = *std::partition_point(spans.begin(), spans.end(), is_before);
        span.first_selected = std::min(span.first_selected, row - span.first_row);
    }
    return spans;
}

std::vector<int> sort_by_prefix(const std::vector<Sequence>& sequences) {
    std::vector<int> order(sequences.size());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](int a, int b) {
        std::span first = sequences[a].block_table, second = sequences[b].block_table;
        return std::lexicographical_compare(first.begin(), first.end(), second.begin(), second.end());
    });
    return order;
}

// Owns the arrays of an `Adapters`.
class AdapterGroups {
public:
    explicit AdapterGroups(std::vector<const LowRank*> terms_of_row) : terms_of_row_(std::move(terms_of_row)) {
        for (size_t row = 0; row < terms_of_row_.size(); ++row) {
            if (terms_of_row_[row]) rows_[terms_of_row_[row]].push_back(int(row));
        }
        for (const auto& [terms, rows] : rows_) groups_.push_back({terms, {rows.data(), int(rows.size())}});
    }
    Adapters view() const { return {{groups_.data(), int(groups_.size())}, terms_of_row_.data()}; }

private:
    std::vector<const LowRank*> terms_of_row_;
    std::map<const LowRank*, std::vector<int>> rows_;
    std::vector<AdapterRows> groups_;
};

}  // namespace

void check_step(const StepLimits& limits, const StepInput& input) {
    require(all_below(input.tokens, limits.vocab_size), "a token is outside the vocabulary");
    require(all_below(input.selected, input.tokens.size()), "a selected row is outside the step");
    require(input.positions.empty() || input.positions.size() >= input.tokens.size() * limits.position_axes,
            "the positions have too few axes");
    require(input.block_bytes >= limits.block_bytes && input.block_bytes % 4 == 0,
            "the pool's KV blocks are too small, or not a multiple of 4 bytes");
    for (const GivenRows& embeds : input.input_embeds) {
        require(limits.input_embeds_width > 0, "the program takes no input embeddings");
        require(embeds.width == limits.input_embeds_width, "input embeddings have the wrong width");
    }
    size_t total = 0;
    auto embeds = input.input_embeds.begin();
    for (const auto& [count, position, block_table, slot, slot_bytes, committed_len, commit_to] : input.sequences) {
        require(count > 0 && position >= 0 && position <= INT32_MAX - count,
                "a sequence has no tokens, or its position is out of range");
        int end = position + count;
        if (limits.slot_bytes > 0) {
            require(slot_bytes >= limits.slot_bytes && count <= limits.max_span,
                    "a sequence's slot is too small, or it has too many tokens for one step");
            require(0 <= committed_len && committed_len <= std::min(position, commit_to) && commit_to <= end &&
                        std::max(position - committed_len, end - commit_to) <= kMaxDraftTokens,
                    "a sequence has too many draft tokens, or its committed length is out of range");
        }
        int64_t first_free_row = total;
        total += count;
        for (; embeds != input.input_embeds.end() && embeds->first_row < int64_t(total); ++embeds) {
            require(embeds->first_row >= first_free_row && embeds->count <= int64_t(total) - embeds->first_row,
                    "input embeddings must be in order, must not overlap, and must each lie within one sequence");
            first_free_row = embeds->first_row + embeds->count;
        }
        if (limits.block_bytes == 0) continue;
        size_t positions = std::max(end, limits.end_position);
        require(positions <= block_table.size() * kKvBlockTokens, "a sequence's block table is too short");
        require(all_below(block_table, input.pool_blocks), "a KV block is outside the pool");
    }
    require(total == input.tokens.size(), "the sequences' counts do not add up to the number of tokens");
    require(embeds == input.input_embeds.end(), "input embeddings are outside the step");
}

void Program::run(size_t section, const StepInput& input) {
    require(section < sections.size(), "no such section");
    check_step(sections[section].limits, input);
    std::vector<int32_t> last_key_pos(input.tokens.size());
    std::vector<Span> spans = make_spans(input, last_key_pos.data());
    std::vector<int> spans_by_prefix = sort_by_prefix(input.sequences);
    for (Buffer& buffer : buffers) {
        if (buffer.section != section) continue;
        int count = int(buffer.gathered ? input.selected.size() : input.tokens.size());
        int stride = stride_for(buffer.width);
        void* data = allocations[buffer.allocation].reserve(size_t(count) * stride * sizeof(float));
        buffer.rows = {static_cast<float*>(data), count, buffer.width, stride};
    }
    std::vector<const LowRank*> of_row, of_selected;
    if (!input.adapters.empty()) {
        require(input.adapters.size() == spans.size(), "the adapters do not match the sequences");
        for (size_t i = 0; i < spans.size(); ++i) {
            const Adapter* adapter = input.adapters[i];
            require(!adapter || adapter->program == this, "an adapter belongs to another program");
            of_row.insert(of_row.end(), spans[i].count, adapter ? adapter->terms.data() : nullptr);
        }
        for (int row : input.selected) of_selected.push_back(of_row[row]);
    }
    AdapterGroups adapters(std::move(of_row)), selected_adapters(std::move(of_selected));
    int axes = input.positions.empty() ? 0 : int(input.positions.size() / input.tokens.size());
    Step step{threads,
              input.tokens.data(),
              input.selected.data(),
              {spans.data(), int(spans.size())},
              spans_by_prefix.data(),
              {input.input_embeds.data(), int(input.input_embeds.size())},
              axes ? input.positions.data() : nullptr,
              axes,
              input.pool,
              input.block_bytes,
              adapters.view(),
              selected_adapters.view()};
    for (Operation operation : sections[section].operations) {
        record(threads.trace, "operation");
        kernels.run(step, operation);
    }
    threads.pause();
}

}  // namespace stoker
