// The kernels that process each token's row independently: copies, norms, pointwise arithmetic and RoPE.
#include "step.h"

namespace stoker {

KERNEL(zeros, kPerValue, Rows output) {
    if (begin_value(output)) output[block_x()][own_column()] = 0;
}

KERNEL(input_embeds, kPerValue, const Step* step, Rows x) {
    if (!begin_value(x) || !step->embed_row.offset) return;
    int given = step->embed_row.in(step)[block_x()];
    if (given >= 0) x[block_x()][own_column()] = step->input_embeds.in(step)[size_t(given) * x.width + own_column()];
}

KERNEL(gather_rows, kPerValue, const Step* step, Rows x, Rows output) {
    if (begin_value(output)) output[block_x()][own_column()] = x[step->selected.in(step)[block_x()]][own_column()];
}

KERNEL(copy_columns, kPerValue, Rows x, int from, int count, Rows output, int to) {
    int row = block_x(), column = own_column();
    if (begin_and_wait(row < *x.count && column < count)) output[row][to + column] = x[row][from + column];
}

KERNEL(previous_rows, kPerValue, const Step* step, Rows x, RowLog log, Rows output) {
    if (!begin_value(output)) return;
    int row = block_x();
    Span span = step->span_of(row);
    int index = row - span.first_row;
    const float* previous = index > 0 && x.data ? x[row - 1] : log.row(span, span.position + index - 1);
    output[row][own_column()] = previous[own_column()];
}

// Logs each sequence's last rows, or with `only_drafts`, those that are not committed.
KERNEL(log_rows, kPerValue, const Step* step, Rows x, RowLog log, int only_drafts) {
    if (!begin_value(x)) return;
    int row = block_x();
    Span span = step->span_of(row);
    int position = span.position + row - span.first_row;
    int first = only_drafts ? span.commit_to : span.position + span.count - kLoggedTokens;
    if (position >= first) log.row(span, position)[own_column()] = x[row][own_column()];
}

// The log must still hold the rows from before the step.
KERNEL(convolution, kPerValue, const Step* step, Rows x, const float* taps, int tap_count, const float* bias,
       Activation activation, RowLog log, Rows output) {
    if (!begin_value(x)) return;
    int row = block_x(), column = own_column();
    Span span = step->span_of(row);
    float sum = bias ? bias[column] : 0;
    for (int tap = 0; tap < tap_count; ++tap) {
        int index = row - span.first_row + 1 - tap_count + tap;
        const float* input = index < 0 ? log.row(span, span.position + index) : x[span.first_row + index];
        sum = fma(input[column], taps[size_t(tap) * x.width + column], sum);
    }
    output[row][column] = activate(sum, activation);
}

KERNEL(pointwise, kPerValue, Rows x, float pre_scale, Activation activation, float post_scale, Rows times, Rows plus,
       Rows output) {
    if (!begin_value(output)) return;
    int row = block_x(), column = own_column();
    float y = activate(x[row][x.width == 1 ? 0 : column] * pre_scale, activation) * post_scale;
    if (times.data) y *= times[row][column];
    if (plus.data) y += plus[row][column];
    output[row][column] = y;
}

KERNEL(clamp_values, kPerValue, Rows x, float low, float high, Rows output) {
    if (begin_value(output)) output[block_x()][own_column()] = clamp(x[block_x()][own_column()], low, high);
}

KERNEL(quantize, kPerValue, Rows x, QuantizedRows quantized) {
    if (begin_value(x)) quantized.write(block_x(), own_column() / kQuantGroup, x[block_x()][own_column()]);
}

constexpr int kNormThreads = 512, kNormChunk = 4096;
struct NormMemory {
    float chunk[kNormChunk];
    float factor;
};
constexpr Shape kPerRow = {.threads = kNormThreads, .shared_bytes = sizeof(NormMemory)};

INLINE float inverse_rms(float squares, int count, float epsilon) { return 1 / sqrt(squares / float(count) + epsilon); }

// Only 16 lanes can sum a row's squares, so all threads first fetch the row into shared memory.
KERNEL(rms_norm, kPerRow, Rows x, const float* weight, float epsilon, Rows output, QuantizedRows quantized) {
    int row = block_x();
    if (!begin(row < *x.count)) return;
    for (int i = thread_index() * 8; i < x.width; i += kNormThreads * 8) prefetch(weight + i);
    wait_for_previous_kernel();
    auto& [chunk, factor] = shared<NormMemory>();
    float part = 0;
    for (int first = 0; first < x.width; first += kNormChunk) {
        UNROLL for (int round = 0; round < kNormChunk / kNormThreads; ++round) {
            int i = round * kNormThreads + thread_index();
            chunk[i] = first + i < x.width ? x[row][first + i] : 0;
        }
        sync_block();
        if (warp_index() == 0) {
            constexpr int kBatch = 16 * kSumParts;
            for (int batch = 0; batch < min(kNormChunk, x.width - first); batch += kBatch) {
                const float* terms = chunk + batch + lane_index() % kSumParts;
                UNROLL for (int i = 0; i < kBatch; i += kSumParts) part = fma(terms[i], terms[i], part);
            }
            float squares = add_parts(part);
            if (lane_index() == 0) factor = inverse_rms(squares, x.width, epsilon);
        }
        sync_block();
    }
    for (int first = thread_index(); first < x.width; first += kNormChunk) {
        float y[kNormChunk / kNormThreads];
        UNROLL for (int round = 0; round < kNormChunk / kNormThreads; ++round) {
            int i = min(first + round * kNormThreads, x.width - 1);
            y[round] = x[row][i] * factor * weight[i];
        }
        UNROLL for (int round = 0; round < kNormChunk / kNormThreads; ++round) {
            int i = first + round * kNormThreads;
            if (i >= x.width) break;
            output[row][i] = y[round];
            if (quantized.codes) quantized.write(row, i / kQuantGroup, y[round]);
        }
    }
}

KERNEL(rms_norm_heads, kPerPart, Rows x, const float* weight, float epsilon, Rows output, int size) {
    int row = block_x(), first = own_part() * size;
    if (!begin_and_wait(row < *x.count && first < x.width)) return;
    const float* head = x[row] + first;
    float squares = sum_terms(size, [&](float sum, int i) { return fma(head[i], head[i], sum); });
    float factor = inverse_rms(squares, size, epsilon);
    for (int i = lane_index(); i < size; i += kWarpLanes) output[row][first + i] = head[i] * factor * weight[i];
}

KERNEL(layer_norm, kPerPart, Rows x, const float* weight, const float* bias, float epsilon, Rows output) {
    int row = block_x();
    if (!begin_and_wait(row < *x.count && own_part() == 0)) return;
    const float* input = x[row];
    float mean = sum_terms(x.width, [&](float sum, int i) { return sum + input[i]; }) / float(x.width);
    float squares = sum_terms(x.width, [&](float sum, int i) { return fma(input[i] - mean, input[i] - mean, sum); });
    float factor = inverse_rms(squares, x.width, epsilon);
    for (int i = lane_index(); i < x.width; i += kWarpLanes) {
        output[row][i] = fma((input[i] - mean) * factor, weight[i], bias[i]);
    }
}

KERNEL(rope_table, kPerValue, const Step* step, const float* frequencies, const int* axes, float magnitude,
       float growth, int period, Rows output) {
    int row = block_x(), i = own_column(), half = output.width / 2;
    if (!begin_and_wait(row < *output.count && i < half)) return;
    Span span = step->span_of(row);
    const int* given = step->positions.in(step);
    int position = given ? given[size_t(row) * step->position_axes + axes[i]] : span.position + row - span.first_row;
    auto [cosine, sine] = cos_sin(float(position) * frequencies[i]);
    if (growth) magnitude *= rope_growth(growth, position / period);
    output[row][i] = cosine * magnitude;
    output[row][half + i] = sine * magnitude;
}

KERNEL(rope, kPerPart, Rows x, Rows table, int head_size) {
    int row = block_x(), half = table.width / 2;
    if (!begin_and_wait(row < *x.count && own_part() * head_size < x.width)) return;
    float* head = x[row] + own_part() * head_size;
    for (int i = lane_index(); i < half; i += kWarpLanes) {
        float first = head[i], second = head[half + i];
        float cosine = table[row][i], sine = table[row][half + i];
        head[i] = first * cosine - second * sine;
        head[half + i] = second * cosine + first * sine;
    }
}

}  // namespace stoker
