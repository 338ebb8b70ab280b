#include "program.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace stoker {
namespace {

int padded(int width) { return (width + kStripRows - 1) / kStripRows * kStripRows; }

// Rows that are a multiple of 1 KiB apart would compete for a few cache sets, so such rows get extra padding.
int stride_for(int width) { return padded(width) + (padded(width) % 256 == 0 ? kStripRows : 0); }

}  // namespace

int Program::add_buffer(int width, bool gathered) {
    require(width > 0, "a buffer's width must be positive");
    memory_assigned_ = false;
    buffers_.push_back({width, gathered, operations_.size(), operations_.size()});
    return int(buffers_.size()) - 1;
}

// Checks a buffer's number, and extends its lifetime to the operation that is being added.
const Program::Buffer& Program::use(int buffer) {
    require(buffer >= 0 && size_t(buffer) < buffers_.size(), "no such buffer");
    require(buffers_[buffer].first_use >= sections_.back(), "the buffer belongs to another section");
    memory_assigned_ = false;
    buffers_[buffer].last_use = operations_.size();
    return buffers_[buffer];
}

int Program::embed(const Matrix& table) {
    vocab_size_ = vocab_size_ ? std::min(vocab_size_, table.rows) : table.rows;
    int output = add_buffer(table.columns, false);
    operations_.push_back([=, this](const Step& step) {
        kernels_.embed(threads_, table, step.tokens.data(), rows(output));
    });
    return output;
}

int Program::zeros(int width) {
    int output = add_buffer(width, false);
    operations_.push_back([=, this](const Step&) {
        std::fill_n(rows(output).data, size_t(rows(output).count) * rows(output).stride, 0.f);
    });
    return output;
}

int Program::input_embeds(int buffer) {
    require(!use(buffer).gathered, "input_embeds must come before gather_rows");
    buffers_[buffer].takes_input_embeds = true;
    operations_.push_back([=, this](const Step& step) {
        Rows to = rows(buffer);
        for (const InputEmbeds& from : step.input_embeds) {
            for (size_t i = 0; i < size_t(from.count); ++i) {
                std::copy_n(from.data + i * to.width, to.width, to.data + (from.first_row + i) * to.stride);
            }
        }
    });
    return buffer;
}

int Program::rope_table(std::vector<float> frequencies, float magnitude) {
    size_t half = frequencies.size();
    int output = add_buffer(2 * int(half), false);
    operations_.push_back([=, this](const Step&) {
        float* row = rows(output).data;
        for (const Span& span : spans_) {
            for (int position = span.position; position < span.position + span.count; ++position) {
                for (size_t i = 0; i < half; ++i) {
                    float angle = float(position) * frequencies[i];
                    row[i] = std::cos(angle) * magnitude;
                    row[half + i] = std::sin(angle) * magnitude;
                }
                row += rows(output).stride;
            }
        }
    });
    return output;
}

int Program::rms_norm(int input, std::vector<float> weight, float epsilon) {
    Buffer in = use(input);
    int group_size = int(weight.size());
    require(group_size == in.width || (group_size > 0 && group_size % 16 == 0 && in.width % group_size == 0),
            "a norm's weight does not match its input");
    weight.resize(padded(group_size));
    int output = add_buffer(in.width, in.gathered);
    operations_.push_back([=, this](const Step&) {
        kernels_.rms_norm(threads_, rows(input), weight.data(), group_size, epsilon, rows(output));
    });
    return output;
}

int Program::layer_norm(int input, std::vector<float> weight, std::vector<float> bias, float epsilon) {
    Buffer in = use(input);
    require(weight.size() == size_t(in.width) && bias.size() == weight.size(),
            "a norm's weight does not match its input");
    weight.resize(padded(in.width));
    bias.resize(padded(in.width));
    int output = add_buffer(in.width, in.gathered);
    operations_.push_back([=, this](const Step&) {
        kernels_.layer_norm(threads_, rows(input), weight.data(), bias.data(), epsilon, rows(output));
    });
    return output;
}

int Program::pointwise(int input, float pre_scale, Activation activation, float post_scale, int times, int plus) {
    Buffer in = use(input);
    int width = times == kNoBuffer ? in.width : use(times).width;
    require(in.width == 1 || in.width == width, "the operands differ in shape");
    for (int other : {times, plus}) {
        require(other == kNoBuffer || (use(other).width == width && use(other).gathered == in.gathered),
                "the operands differ in shape");
    }
    int output = add_buffer(width, in.gathered);
    operations_.push_back([=, this](const Step&) {
        Rows times_rows = rows(times);
        Rows plus_rows = rows(plus);
        kernels_.pointwise(threads_, rows(input), pre_scale, activation, post_scale,
                           times_rows.width ? &times_rows : nullptr, plus_rows.width ? &plus_rows : nullptr,
                           rows(output));
    });
    return output;
}

int Program::concat(std::vector<ColumnRange> parts) {
    require(!parts.empty(), "concat needs at least one part");
    int width = 0;
    bool gathered = use(parts[0].buffer).gathered;
    for (auto [buffer, first, count] : parts) {
        Buffer in = use(buffer);
        require(first >= 0 && count > 0 && count <= in.width - first && in.gathered == gathered,
                "a part of concat is outside its buffer, or differs in its number of rows");
        width += count;
    }
    int output = add_buffer(width, gathered);
    operations_.push_back([=, this](const Step&) {
        for (size_t row = 0; row < size_t(rows(output).count); ++row) {
            float* to = rows(output).data + row * rows(output).stride;
            for (auto [buffer, first, count] : parts) {
                to = std::copy_n(rows(buffer).data + row * rows(buffer).stride + first, count, to);
            }
        }
    });
    return output;
}

void Program::append_matmul(int input, std::vector<LinearWeights> linears, std::vector<int> outputs, Epilogue epilogue,
                            Activation activation) {
    Buffer in = use(input);
    require(!linears.empty(), "linear needs at least one matrix");
    for (size_t i = 0; i < linears.size(); ++i) {
        auto& [weights, bias] = linears[i];
        Buffer out = use(outputs[i]);
        require(weights.columns == in.width, "a matrix does not match its input");
        require(weights.rows == out.width && in.gathered == out.gathered && outputs[i] != input,
                "a matrix does not match its output");
        require(bias.empty() || bias.size() == size_t(weights.rows), "a bias does not match its matrix");
        if (!bias.empty()) bias.resize(padded(weights.rows));
    }
    operations_.push_back([=, this, ops = std::vector<LinearOp>(linears.size())](const Step&) mutable {
        for (size_t i = 0; i < linears.size(); ++i) {
            auto& [weights, bias] = linears[i];
            ops[i] = {weights, bias.empty() ? nullptr : bias.data(), rows(outputs[i]), activation};
        }
        kernels_.linear(threads_, rows(input), ops.data(), int(ops.size()), epilogue);
    });
}

std::vector<int> Program::linear(int input, std::vector<LinearWeights> linears, Activation activation) {
    require(activation != Activation::Sigmoid, "the activation of a linear layer must map zero to zero");
    std::vector<int> outputs;
    for (const LinearWeights& layer : linears) outputs.push_back(add_buffer(layer.weights.rows, use(input).gathered));
    append_matmul(input, std::move(linears), outputs, Epilogue::Store, activation);
    return outputs;
}

int Program::gated(int input, LinearWeights gate, LinearWeights up, Activation activation) {
    int output = add_buffer(gate.weights.rows, use(input).gathered);
    append_matmul(input, {std::move(gate), std::move(up)}, {output, output}, gated_epilogue(activation));
    return output;
}

int Program::add_linear(int residual, int input, LinearWeights weights) {
    append_matmul(input, {std::move(weights)}, {residual}, Epilogue::Add);
    return residual;
}

int Program::moe(int input, int scores, Experts experts) {
    Buffer in = use(input);
    Buffer router = use(scores);
    experts.check(in.width, router.width);
    require(in.gathered == router.gathered, "the operands differ in shape");
    int output = add_buffer(in.width, in.gathered);
    operations_.push_back([=, this](const Step&) {
        moe_.run(kernels_, threads_, experts, rows(input), rows(scores), rows(output));
    });
    return output;
}

int Program::gather_rows(int input) {
    Buffer in = use(input);
    require(!in.gathered, "gather_rows cannot be applied twice");
    int output = add_buffer(in.width, true);
    operations_.push_back([=, this](const Step& step) {
        size_t stride = rows(input).stride;
        for (size_t i = 0; i < step.selected.size(); ++i) {
            std::copy_n(rows(input).data + step.selected[i] * stride, stride, rows(output).data + i * stride);
        }
    });
    return output;
}

// Lets each buffer reuse the memory of one whose last use has passed. Their widths must be equal, so that the padding
// stays zero.
void Program::assign_memory() {
    std::vector<size_t> owners;  // for each allocation, the last buffer that was assigned to it
    for (size_t i = 0; i < buffers_.size(); ++i) {
        Buffer& buffer = buffers_[i];
        auto reusable = std::find_if(owners.begin(), owners.end(), [&](size_t owner) {
            const Buffer& old = buffers_[owner];
            return !old.retained && old.last_use < buffer.first_use && old.width == buffer.width &&
                   old.gathered == buffer.gathered;
        });
        buffer.rows = {};
        buffer.memory = reusable - owners.begin();
        if (reusable == owners.end()) owners.push_back(i);
        owners[buffer.memory] = i;
    }
    memory_ = std::vector<AlignedMemory>(owners.size());
    memory_assigned_ = true;
}

void Program::retain(int buffer) {
    require(buffer >= 0 && size_t(buffer) < buffers_.size(), "no such buffer");
    if (buffers_[buffer].retained) return;
    buffers_[buffer].retained = true;
    memory_assigned_ = false;
}

Rows Program::retained(int buffer) const {
    require(buffer >= 0 && size_t(buffer) < buffers_.size() && buffers_[buffer].retained, "the buffer is not retained");
    return rows(buffer);
}

void Program::check(const Step& step) const {
    auto all_below = [](std::span<const int32_t> values, size_t limit) {
        return std::all_of(values.begin(), values.end(), [=](int32_t i) { return i >= 0 && size_t(i) < limit; });
    };
    require(all_below(step.tokens, vocab_size_), "a token is outside the vocabulary");
    require(all_below(step.selected, step.tokens.size()), "a selected row is outside the step");
    require(step.pool.block_bytes >= block_bytes_ && step.pool.block_bytes % 4 == 0,
            "the pool's KV blocks are too small, or not a multiple of 4 bytes");
    size_t total = 0;
    for (const auto& [count, position, block_table, slot, committed_len, commit_to] : step.sequences) {
        require(count > 0 && position >= 0 && position <= INT32_MAX - count,
                "a sequence has no tokens, or its position is out of range");
        int end = position + count;
        if (slot_bytes_ > 0) {
            require(slot.size() >= slot_bytes_ && count <= kMaxWindowedSpan,
                    "a sequence's slot is too small, or it has too many tokens for one step");
            require(0 <= committed_len && committed_len <= std::min(position, commit_to) && commit_to <= end &&
                        std::max(position - committed_len, end - commit_to) <= kMaxDraftTokens,
                    "a sequence has too many draft tokens, or its committed length is out of range");
        }
        total += count;
        if (block_bytes_ == 0) continue;
        require(size_t(end) <= block_table.size() * kKvBlockTokens, "a sequence's block table is too short");
        require(all_below(block_table, step.pool.num_blocks), "a KV block is outside the pool");
    }
    require(total == step.tokens.size(), "the sequences' counts do not add up to the number of tokens");
}

// Turns the step's sequences into spans, and checks where its input embeddings lie.
void Program::build_spans(const Step& step) {
    spans_.clear();
    last_key_pos_.resize(step.tokens.size());
    auto embeds = step.input_embeds.begin();
    int first_row = 0;
    for (const auto& [count, position, block_table, slot, committed_len, commit_to] : step.sequences) {
        Span span{first_row, count, position, block_table.data(), slot.data(), committed_len, commit_to};
        int32_t* last_key_pos = last_key_pos_.data() + first_row;
        int end_row = first_row + count;
        int embeds_end = 0;  // where the latest input embeddings end, relative to the span
        for (; embeds != step.input_embeds.end() && embeds->first_row < end_row; ++embeds) {
            require(embeds->first_row >= first_row + embeds_end && embeds->count <= end_row - embeds->first_row,
                    "input embeddings must be in order, must not overlap, and must each lie within one sequence");
            int embeds_begin = embeds->first_row - first_row;
            embeds_end = embeds_begin + embeds->count;
            if (!embeds->bidirectional) continue;
            if (!span.last_key_pos) {
                std::iota(last_key_pos, last_key_pos + count, position);  // The other tokens stay causal.
                span.last_key_pos = last_key_pos;
            }
            std::fill_n(last_key_pos + embeds_begin, embeds->count, position + embeds_end - 1);
        }
        spans_.push_back(span);
        first_row = end_row;
    }
    require(embeds == step.input_embeds.end(), "input embeddings are outside the step");
}

Rows Program::run(const Step& step, int result) {
    retain(result);
    check(step);
    build_spans(step);
    if (!memory_assigned_) assign_memory();
    auto next_section = std::ranges::upper_bound(sections_, buffers_[result].first_use);
    size_t begin = next_section[-1];
    size_t end = next_section == sections_.end() ? operations_.size() : *next_section;
    bool embeds_consumed = step.input_embeds.empty();
    for (Buffer& buffer : buffers_) {
        if (buffer.first_use < begin || buffer.first_use >= end) continue;
        int count = int(buffer.gathered ? step.selected.size() : step.tokens.size());
        int stride = stride_for(buffer.width);
        void* data = memory_[buffer.memory].reserve(size_t(count) * stride * sizeof(float));
        buffer.rows = {static_cast<float*>(data), count, buffer.width, stride};
        if (!buffer.takes_input_embeds) continue;
        for (const InputEmbeds& embeds : step.input_embeds) {
            require(embeds.width == buffer.width, "input embeddings have the wrong width");
        }
        embeds_consumed = true;
    }
    require(embeds_consumed, "the program takes no input embeddings");
    for (size_t i = begin; i < end; ++i) operations_[i](step);
    threads_.pause();
    return rows(result);
}

}  // namespace stoker
