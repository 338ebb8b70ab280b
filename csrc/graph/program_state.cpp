// The operations that keep state between steps, either in KV blocks or in a sequence's recurrent state slot.
#include <algorithm>

#include "program.h"

namespace stoker {

// Makes every slot larger by `bytes`, and returns the offset of the new part.
size_t Program::allocate_in_slot(size_t bytes) {
    size_t offset = slot_bytes_;
    slot_bytes_ += (bytes + 63) / 64 * 64;
    return offset;
}

int Program::kv_cache(int heads, int head_size, int bits, int window) {
    require(head_size > 0 && head_size % 16 == 0 && head_size <= kMaxHeadSize,
            "the head size must be a multiple of 16, up to 512");
    require(bits == 8 || bits == 16, "the KV cache must have 8 or 16 bits");
    require(heads > 0 && heads < 1 << 16 && window >= 0 && window < 1 << 30,
            "the number of KV heads or the sliding window is out of range");
    KvLayer layer{nullptr, 2 * heads * kv_head_bytes(head_size, bits), heads, head_size, bits, window};
    if (window) {
        layer.ring_blocks = (window + kMaxWindowedSpan + kKvBlockTokens - 1) / kKvBlockTokens + 1;
        layer.offset = allocate_in_slot(layer.ring_blocks * layer.block_stride);
    } else {
        layer.offset = block_bytes_;
        block_bytes_ += layer.block_stride;
    }
    caches_.push_back(layer);
    return int(caches_.size()) - 1;
}

int Program::attend(int cache, int queries, int keys, int values, int rope, float scale, int first_position) {
    require(cache >= 0 && size_t(cache) < caches_.size(), "no such cache");
    auto width_of = [&](int buffer) {
        require(buffer == kNoBuffer || !use(buffer).gathered, "attention must come before gather_rows");
        return buffer == kNoBuffer ? 0 : use(buffer).width;
    };
    int size = caches_[cache].head_size;
    int width = caches_[cache].heads * size;
    require(width_of(queries) % width == 0 && width_of(keys) == width_of(values) && width_of(rope) <= size &&
                width_of(keys) == (keys == kNoBuffer ? 0 : width),
            "the widths of the queries, keys, values and RoPE table do not match the KV cache");
    int output = queries == kNoBuffer ? kNoBuffer : add_buffer(width_of(queries), false);
    operations_.push_back([=, this](const Step& step) {
        KvLayer layer = caches_[cache];
        if (!layer.window) {
            layer.data = step.pool.data + layer.offset;
            layer.block_stride = step.pool.block_bytes;
        }
        kernels_.attend(threads_, {rows(queries), rows(keys), rows(values), rows(rope), rows(output), layer, scale,
                                   spans_.data(), int(spans_.size()), first_position});
    });
    return output;
}

int Program::delta_net(int mixed_qkv, int decays, int beta, DeltaNetWeights weights) {
    Buffer in = use(mixed_qkv);
    Buffer a = use(decays);
    Buffer b = use(beta);
    DeltaNet layer{};
    layer.key_size = weights.key_size;
    layer.value_size = weights.value_size;
    layer.value_heads = a.width;
    require(layer.key_size > 0 && layer.key_size % 16 == 0 && layer.key_size <= kMaxHeadSize &&
                layer.value_size > 0 && layer.value_size % 32 == 0 && layer.value_size <= kMaxHeadSize,
            "a delta net's key size must be a multiple of 16 and its value size of 32, up to 512");
    int64_t value_width = int64_t(layer.value_heads) * layer.value_size;
    layer.mixed_qkv.width = in.width;
    layer.key_heads = int((in.width - value_width) / (2 * layer.key_size));
    layer.taps = int(weights.convolution.size() / in.width);
    size_t heads = a.width;
    auto is_key_head = [&](int head) { return head >= 0 && head < layer.key_heads; };
    require(2 * layer.key_heads * layer.key_size + value_width == in.width && b.width == a.width &&
                weights.decay_rates.size() == heads && weights.decay_biases.size() == heads &&
                weights.key_head_of.size() == heads && !in.gathered && !a.gathered && !b.gathered &&
                std::ranges::all_of(weights.key_head_of, is_key_head),
            "a delta net's inputs do not match its heads");
    require(layer.taps > 0 && layer.taps <= kMaxConvTaps && weights.convolution.size() % in.width == 0,
            "a delta net's convolution must have 1 to 4 taps");
    size_t slot_floats = delta_state_floats(layer) + kLoggedTokens * delta_log_stride(layer);
    layer.slot_offset = allocate_in_slot(slot_floats * sizeof(float));
    int output = add_buffer(int(value_width), false);
    operations_.push_back([=, this](const Step&) mutable {
        layer.mixed_qkv = rows(mixed_qkv);
        layer.decays = rows(decays);
        layer.beta = rows(beta);
        layer.output = rows(output);
        layer.spans = spans_.data();
        layer.span_count = int(spans_.size());
        layer.convolution = weights.convolution.data();
        layer.key_head_of = weights.key_head_of.data();
        layer.decay_rates = weights.decay_rates.data();
        layer.decay_biases = weights.decay_biases.data();
        kernels_.delta_net(threads_, layer);
    });
    return output;
}

int Program::row_log(int width) {
    require(width > 0, "a log's width must be positive");
    logs_.push_back({allocate_in_slot(size_t(kLoggedTokens) * width * sizeof(float)), width});
    return int(logs_.size()) - 1;
}

// `position` may be -1, for the row before a sequence's first token.
static float* logged_row(const Span& span, size_t offset, int width, int position) {
    return reinterpret_cast<float*>(span.slot + offset) + size_t((position + kLoggedTokens) % kLoggedTokens) * width;
}

int Program::previous_rows(int log, int input) {
    require(log >= 0 && size_t(log) < logs_.size(), "no such log");
    RowLog from = logs_[log];
    require(input == kNoBuffer || (use(input).width == from.width && !use(input).gathered),
            "the buffer's shape does not match the log");
    int output = add_buffer(from.width, false);
    operations_.push_back([=, this](const Step&) {
        for (const Span& span : spans_) {
            for (size_t i = 0; i < size_t(span.count); ++i) {
                size_t row = span.first_row + i;
                const float* previous = i > 0 && input != kNoBuffer
                                            ? rows(input).data + (row - 1) * rows(input).stride
                                            : logged_row(span, from.offset, from.width, span.position + int(i) - 1);
                std::copy_n(previous, from.width, rows(output).data + row * rows(output).stride);
            }
        }
    });
    return output;
}

void Program::log_rows(int log, int input) {
    require(log >= 0 && size_t(log) < logs_.size(), "no such log");
    RowLog to = logs_[log];
    require(use(input).width == to.width && !use(input).gathered, "the buffer's shape does not match the log");
    operations_.push_back([=, this](const Step&) {
        for (const Span& span : spans_) {
            for (int i = std::max(0, span.count - kLoggedTokens); i < span.count; ++i) {
                const float* row = rows(input).data + size_t(span.first_row + i) * rows(input).stride;
                std::copy_n(row, to.width, logged_row(span, to.offset, to.width, span.position + i));
            }
        }
    });
}

}  // namespace stoker
