#include "program.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace stoker {
namespace {

int padded(int width) { return (width + kStripRows - 1) / kStripRows * kStripRows; }

// Rows a whole number of kilobytes apart would crowd into a few cache sets.
int stride_for(int width) { return padded(width) + (padded(width) % 256 == 0 ? kStripRows : 0); }

}  // namespace

int Program::add_buffer(int width, bool selected) {
    require(width > 0, "a buffer needs a width");
    memory_assigned_ = false;
    buffers_.push_back({width, selected, operations_.size(), operations_.size()});
    return int(buffers_.size()) - 1;
}

const Program::Buffer& Program::use(int buffer) {
    require(buffer >= 0 && size_t(buffer) < buffers_.size(), "no such buffer");
    require(buffers_[buffer].first_use >= sections_.back(), "the buffer belongs to another section");
    memory_assigned_ = false;
    buffers_[buffer].last_use = operations_.size();
    return buffers_[buffer];
}

int Program::embed(const Matrix& table) {
    vocabulary_ = vocabulary_ ? std::min(vocabulary_, table.rows) : table.rows;
    int output = add_buffer(table.columns, false);
    operations_.push_back([=, this](const Step& step) {
        kernels_.embed(workers_, table, step.tokens.data(), rows(output));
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

int Program::insert(int buffer) {
    require(!use(buffer).selected, "inserts need every row");
    buffers_[buffer].takes_inserts = true;
    operations_.push_back([=, this](const Step& step) {
        Rows to = rows(buffer);
        for (const Insert& from : step.inserts) {
            for (size_t i = 0; i < size_t(from.count); ++i) {
                std::copy_n(from.data + i * to.width, to.width, to.data + (from.first_row + i) * to.stride);
            }
        }
    });
    return buffer;
}

int Program::rotation(std::vector<float> frequencies, float magnitude) {
    size_t half = frequencies.size();
    int output = add_buffer(2 * int(half), false);
    operations_.push_back([=, this](const Step&) {
        float* row = rows(output).data;
        for (const Span& span : spans_) {
            for (int position = span.position; position < span.position + span.count; ++position) {
                for (size_t i = 0; i < half; ++i) {
                    float angle = float(position) * frequencies[i];
                    row[i] = std::cos(angle) * magnitude, row[half + i] = std::sin(angle) * magnitude;
                }
                row += rows(output).stride;
            }
        }
    });
    return output;
}

int Program::rms_norm(int input, std::vector<float> weight, float epsilon) {
    Buffer in = use(input);
    int group = int(weight.size());
    require(group == in.width || (group > 0 && group % 16 == 0 && in.width % group == 0),
            "a norm's weight does not match its input");
    weight.resize(padded(group));
    int output = add_buffer(in.width, in.selected);
    operations_.push_back([=, this](const Step&) {
        kernels_.rms_norm(workers_, rows(input), weight.data(), group, epsilon, rows(output));
    });
    return output;
}

int Program::layer_norm(int input, std::vector<float> weight, std::vector<float> bias, float epsilon) {
    Buffer in = use(input);
    require(weight.size() == size_t(in.width) && bias.size() == weight.size(), "a norm's weight does not match its input");
    weight.resize(padded(in.width)), bias.resize(padded(in.width));
    int output = add_buffer(in.width, in.selected);
    operations_.push_back([=, this](const Step&) {
        kernels_.layer_norm(workers_, rows(input), weight.data(), bias.data(), epsilon, rows(output));
    });
    return output;
}

int Program::pointwise(int input, float before, Activation activation, float after, int factors, int terms) {
    Buffer in = use(input);
    int width = factors == kNoBuffer ? in.width : use(factors).width;
    require(in.width == 1 || in.width == width, "the operands differ in shape");
    for (int other : {factors, terms}) {
        require(other == kNoBuffer || (use(other).width == width && use(other).selected == in.selected),
                "the operands differ in shape");
    }
    int output = add_buffer(width, in.selected);
    operations_.push_back([=, this](const Step&) {
        Rows factor_rows = rows(factors), term_rows = rows(terms);
        kernels_.pointwise(workers_, rows(input), before, activation, after, factor_rows.width ? &factor_rows : nullptr,
                           term_rows.width ? &term_rows : nullptr, rows(output));
    });
    return output;
}

int Program::join(std::vector<Columns> parts) {
    require(!parts.empty(), "nothing to join");
    int width = 0;
    bool selected = use(parts[0].buffer).selected;
    for (auto [buffer, first, count] : parts) {
        Buffer in = use(buffer);
        require(first >= 0 && count > 0 && count <= in.width - first && in.selected == selected, "no such columns");
        width += count;
    }
    int output = add_buffer(width, selected);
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

void Program::add_projections(int input, std::vector<Linear> linears, std::vector<int> outputs, Combine combine,
                              Activation activation) {
    Buffer in = use(input);
    require(!linears.empty(), "nothing to project with");
    for (size_t i = 0; i < linears.size(); ++i) {
        auto& [weights, bias] = linears[i];
        Buffer out = use(outputs[i]);
        require(weights.columns == in.width, "a matrix does not match its input");
        require(weights.rows == out.width && in.selected == out.selected && outputs[i] != input,
                "a matrix does not match its output");
        require(bias.empty() || bias.size() == size_t(weights.rows), "a bias does not match its matrix");
        if (!bias.empty()) bias.resize(padded(weights.rows));
    }
    operations_.push_back([=, this, projections = std::vector<Projection>(linears.size())](const Step&) mutable {
        for (size_t i = 0; i < linears.size(); ++i) {
            auto& [weights, bias] = linears[i];
            projections[i] = {weights, bias.empty() ? nullptr : bias.data(), rows(outputs[i]), activation};
        }
        kernels_.project(workers_, rows(input), projections.data(), int(projections.size()), combine);
    });
}

std::vector<int> Program::project(int input, std::vector<Linear> linears, Activation activation) {
    require(activation != Activation::Sigmoid, "a projection's activation must map zero to zero");
    std::vector<int> outputs;
    for (const Linear& linear : linears) outputs.push_back(add_buffer(linear.weights.rows, use(input).selected));
    add_projections(input, std::move(linears), outputs, Combine::Store, activation);
    return outputs;
}

int Program::gated(int input, Linear gate, Linear up, Activation activation) {
    int output = add_buffer(gate.weights.rows, use(input).selected);
    add_projections(input, {std::move(gate), std::move(up)}, {output, output}, gated_by(activation));
    return output;
}

int Program::add_projection(int residual, int input, Linear linear) {
    add_projections(input, {std::move(linear)}, {residual}, Combine::Add);
    return residual;
}

int Program::mix(int input, int scores, Experts experts) {
    Buffer in = use(input), routed = use(scores);
    experts.check(in.width, routed.width);
    require(in.selected == routed.selected, "the operands differ in shape");
    int output = add_buffer(in.width, in.selected);
    operations_.push_back([=, this](const Step&) {
        mixer_.mix(kernels_, workers_, experts, rows(input), rows(scores), rows(output));
    });
    return output;
}

int Program::select(int input) {
    Buffer in = use(input);
    require(!in.selected, "rows are selected only once");
    int output = add_buffer(in.width, true);
    operations_.push_back([=, this](const Step& step) {
        size_t stride = rows(input).stride;
        for (size_t i = 0; i < step.selected.size(); ++i) {
            std::copy_n(rows(input).data + step.selected[i] * stride, stride, rows(output).data + i * stride);
        }
    });
    return output;
}

// A buffer takes over the memory of one that is no longer needed. Equal widths keep the padding at zero.
void Program::assign_memory() {
    std::vector<size_t> holders;
    for (size_t i = 0; i < buffers_.size(); ++i) {
        Buffer& buffer = buffers_[i];
        auto reusable = std::find_if(holders.begin(), holders.end(), [&](size_t holder) {
            const Buffer& old = buffers_[holder];
            return !old.retained && old.last_use < buffer.first_use && old.width == buffer.width &&
                   old.selected == buffer.selected;
        });
        buffer.rows = {};
        buffer.memory = reusable - holders.begin();
        if (reusable == holders.end()) holders.push_back(i);
        holders[buffer.memory] = i;
    }
    memory_ = std::vector<AlignedMemory>(holders.size());
    memory_assigned_ = true;
}

void Program::retain(int buffer) {
    require(buffer >= 0 && size_t(buffer) < buffers_.size(), "no such buffer");
    if (!buffers_[buffer].retained) buffers_[buffer].retained = true, memory_assigned_ = false;
}

Rows Program::retained(int buffer) const {
    require(buffer >= 0 && size_t(buffer) < buffers_.size() && buffers_[buffer].retained, "the buffer is not retained");
    return rows(buffer);
}

void Program::check(const Step& step) const {
    auto all_below = [](std::span<const int32_t> values, size_t limit) {
        return std::all_of(values.begin(), values.end(), [=](int32_t i) { return i >= 0 && size_t(i) < limit; });
    };
    require(all_below(step.tokens, vocabulary_), "a token is outside the vocabulary");
    require(all_below(step.selected, step.tokens.size()), "a selected row is outside the step");
    require(step.pool.block_bytes >= page_bytes_ && step.pool.block_bytes % 4 == 0, "the pool's pages do not fit");
    size_t total = 0;
    for (const auto& [count, position, pages, slot, settled, settling] : step.sequences) {
        require(count > 0 && position >= 0 && position <= INT32_MAX - count, "a sequence needs tokens and a position");
        if (slot_bytes_ > 0) {
            require(slot.size() >= slot_bytes_ && count <= kMaxWindowedSpan, "a sequence does not fit its slot");
            require(0 <= settled && settled <= std::min(position, settling) && settling <= position + count &&
                        std::max(position - settled, position + count - settling) <= kMaxTentative,
                    "a sequence has too many tentative tokens");
        }
        total += count;
        if (page_bytes_ == 0) continue;
        require(size_t(position) + count <= pages.size() * kPageTokens, "a sequence lacks pages");
        require(all_below(pages, step.pool.pages), "a page is outside the pool");
    }
    require(total == step.tokens.size(), "the sequences do not add up to the tokens");
}

void Program::lay_out_spans(const Step& step) {
    spans_.clear();
    horizons_.resize(step.tokens.size());
    auto insert = step.inserts.begin();
    int first_row = 0;
    for (const auto& [count, position, pages, slot, settled, settling] : step.sequences) {
        Span span{first_row, count, position, pages.data(), slot.data(), settled, settling};
        int32_t* horizons = horizons_.data() + first_row;
        for (int taken = 0; insert != step.inserts.end() && insert->first_row < first_row + count; ++insert) {
            require(insert->first_row >= first_row + taken && insert->count <= first_row + count - insert->first_row,
                    "inserts must be in order, each within one sequence");
            taken = insert->first_row - first_row + insert->count;
            if (!insert->joint) continue;
            if (!span.horizons) std::iota(horizons, horizons + count, position), span.horizons = horizons;
            std::fill_n(horizons + taken - insert->count, insert->count, position + taken - 1);
        }
        spans_.push_back(span);
        first_row += count;
    }
    require(insert == step.inserts.end(), "an insert is outside the step");
}

Rows Program::run(const Step& step, int result) {
    retain(result);
    check(step);
    lay_out_spans(step);
    if (!memory_assigned_) assign_memory();
    auto next_section = std::ranges::upper_bound(sections_, buffers_[result].first_use);
    size_t begin = next_section[-1], end = next_section == sections_.end() ? operations_.size() : *next_section;
    bool inserts_taken = step.inserts.empty();
    for (Buffer& buffer : buffers_) {
        if (buffer.first_use < begin || buffer.first_use >= end) continue;
        int count = int(buffer.selected ? step.selected.size() : step.tokens.size()), stride = stride_for(buffer.width);
        void* data = memory_[buffer.memory].reserve(size_t(count) * stride * sizeof(float));
        buffer.rows = {static_cast<float*>(data), count, buffer.width, stride};
        if (!buffer.takes_inserts) continue;
        for (const Insert& insert : step.inserts) require(insert.width == buffer.width, "an insert has the wrong width");
        inserts_taken = true;
    }
    require(inserts_taken, "the program takes no inserts");
    for (size_t i = begin; i < end; ++i) operations_[i](step);
    workers_.rest();
    return rows(result);
}

}  // namespace stoker
