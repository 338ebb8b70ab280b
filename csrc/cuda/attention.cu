// Paged attention, and the kernel that stores a step's keys and values.
//
// `attend` leaves partial results, which `finish_attention` merges in order and normalizes. With many queries, one
// thread block takes a tile through all its segments, and leaves one result for each query. With few, as in decoding,
// each segment has a thread block and a result of its own. The arithmetic is the same.
//
// Soft-capping and the position bias need registers, so they are compiled in only if ADJUSTS_SCORES is 1.
#include "attention_tile.h"

namespace stoker {

struct Partial {
    alignas(16) float sums[kSize];  // the values, weighted by 2^(score - largest)
    float largest, total;
};

struct Attention {
    Rows queries;
    KvCache cache;
    Partial* partials;  // [token][query head][segment, from the first that the span attends to]
    float scale;
    int first_position;
    int segments;  // It is 0 if each query has one partial result.
    int radius;
    const float *sinks, *position_bias;  // Both may be null.
    int bias_distance;
    float softcap;
    bool causal;

    INLINE int query_heads() const { return queries.width / kSize; }
    INLINE int first_key(int position) const {
        int first = max(first_position, cache.window ? position + 1 - cache.window : 0);
        return min(position, radius ? max(first, position - radius) : first);
    }
    INLINE Partial* partials_of(int query) const { return partials + size_t(query) * max(segments, 1); }
};

namespace {

INLINE Query query_of(const Step& step, const Attention& a, const Span& span, int token, int head) {
    if (token >= span.count) return {};
    int row = span.first_row + token, position = span.position + token;
    const int* last_key_pos = step.last_key_pos.in(&step);
    int ahead = last_key_pos && !a.causal ? last_key_pos[row] - position : 0;
    int last = position + (a.radius ? min(ahead, a.radius) : ahead);
    return {a.first_key(position), last + 1, row * a.query_heads() + head, position};
}

INLINE float adjusted(const Attention& a, float score, const Query& query, int key) {
    if (a.softcap != 0) score = soft_cap(score, a.softcap * kLog2E);
    if (!a.position_bias) return score;
    int limit = a.bias_distance, head = query.index % a.query_heads();
    int distance = clamp(key - query.position, -limit, limit);
    return fma(a.position_bias[head * (2 * limit + 1) + limit + distance], kLog2E, score);
}

// The factors of an online softmax, which adds a later segment's result to that of the earlier ones.
struct Merge {
    float earlier, later;

    // Also raises `largest`.
    INLINE Merge(float& largest, float next) {
        float top = max(largest, next);
        earlier = exp2(largest - top, kExp2Precise);
        later = exp2(next - top, kExp2Precise);
        largest = top;
    }
    INLINE float total(float so_far, float next) const { return so_far * earlier + next * later; }
    INLINE float sum(float so_far, float next) const { return fma(so_far, earlier, next * later); }
};

INLINE float largest_score(const AttentionMemory& memory, int query) {
    auto maxima = load<float, kSegmentBlocks>(memory.maxima[query]);
    UNROLL for (int i = 1; i < kSegmentBlocks; ++i) maxima[0] = max(maxima[0], maxima[i]);
    return maxima[0];
}

// A thread's part of a tile's results. `sums` are those of own_query(0) and own_query(1). `total` is that of query i in
// half-warp i. `largest` has an entry for each of those three queries.
// Merging the first segment into these starting values gives that segment's bits.
struct TileResult {
    ValueSums sums = {};
    float total = 0;
    float largest[3] = {-infinity(), -infinity(), -infinity()};
};

template <class Method>
INLINE void add_segment(const Attention& a, AttentionMemory& memory, const Segment& segment, int index,
                        float score_scale, TileResult& result) {
    Method method;
    Scores scores = {};
    method.score(memory, segment, score_scale, scores);
    int first_key = index * kSegmentKeys + first_own_key();
    auto is_visible = [&](int half, int key) {
        const Query& query = memory.queries[own_query(half)];
        return uint32_t(first_key - query.begin + key) < uint32_t(query.end - query.begin);
    };
    UNROLL for (int half = 0; half < 2; ++half) {
        float largest = -infinity();
        UNROLL for (int key = 0; key < 8; ++key) {
            if constexpr (ADJUSTS_SCORES) {
                scores[half][key] = adjusted(a, scores[half][key], memory.queries[own_query(half)], first_key + key);
            }
            if (!is_visible(half, key)) scores[half][key] = -infinity();
            largest = max(largest, scores[half][key]);
        }
        largest = max(largest, swap_lanes(largest, 1));
        largest = max(largest, swap_lanes(largest, 2));
        if (quad_lane() == 0) memory.maxima[own_query(half)][warp_index()] = largest;
    }
    sync_block();

    int summed_query = thread_index() / kSumParts;
    float largest[3] = {largest_score(memory, own_query(0)), largest_score(memory, own_query(1)),
                        largest_score(memory, summed_query)};
    UNROLL for (int half = 0; half < 2; ++half) {
        Vector<float, 8> weights;
        UNROLL for (int key = 0; key < 8; ++key) {
            float weight = method.weigh(scores[half][key] - largest[half]);
            weights[key] = scores[half][key] == -infinity() ? 0 : weight;
        }
        store(memory.weights[own_query(half)] + first_own_key(), weights);
        method.keep(memory, own_query(half), weights);
    }
    sync_block();

    ValueSums sums = {};
    method.sum_values(memory, segment, sums);
    float total = sum_terms(kSegmentKeys, [&](float sum, int key) { return sum + memory.weights[summed_query][key]; });
    UNROLL for (int half = 0; half < 2; ++half) {
        if (!memory.queries[own_query(half)].attends(index)) continue;
        Merge merge(result.largest[half], largest[half]);
        UNROLL for (int i = 0; i < kOwnDimensions; ++i) {
            result.sums[half][i] = merge.sum(result.sums[half][i], sums[half][i]);
        }
    }
    if (!memory.queries[summed_query].attends(index)) return;
    result.total = Merge(result.largest[2], largest[2]).total(result.total, total);
}

// A tile's queries share a KV head, and are numbered in the order [token][query head]. Each span starts a new tile.
template <class Method> INLINE void attend_tile(const Step& step, const Attention& a, int tile) {
    int gqa_ratio = a.query_heads() / a.cache.heads;
    auto first_tile = [&](int span) { return step.span(span).first_row * gqa_ratio / kTileQueries + span; };
    int span_index = step.find_span([&](int span) { return first_tile(span) <= tile; });
    Span span = step.span(span_index);
    int first = (tile - first_tile(span_index)) * kTileQueries;
    int count = min(kTileQueries, span.count * gqa_ratio - first);
    auto query_at = [&](int i) {
        return query_of(step, a, span, (first + i) / gqa_ratio, block_y() * gqa_ratio + (first + i) % gqa_ratio);
    };
    int begin_key = query_at(0).begin, end_key = count > 0 ? query_at(count - 1).end : 0;
    int first_segment = begin_key / kSegmentKeys, end_segment = divide_up(end_key, kSegmentKeys);
    if (a.segments) {
        int only = a.first_key(span.position) / kSegmentKeys + block_z();
        first_segment = max(first_segment, only);
        end_segment = min(end_segment, only + 1);
    }
    if (!begin(first_segment < end_segment)) return;
    KvHead kv(step, a.cache, span, block_y());
    auto segment_at = [&](int index) {
        int start = index * kSegmentKeys, begin = max(0, begin_key - start), end = min(kSegmentKeys, end_key - start);
        int block = clamp(lane_index(), begin / kKvBlockTokens, (end - 1) / kKvBlockTokens);
        return Segment{kv, begin, end, kv.physical_block(index * kSegmentBlocks + block)};
    };
    if (a.segments) {
        const char* block = &segment_at(first_segment).template block<char>(warp_index());
        for (size_t at = lane_index() * 128; at < a.cache.head_bytes; at += kWarpLanes * 128) prefetch(block + at);
    }
    AttentionMemory& memory = shared<AttentionMemory>();
    if (thread_index() < kTileQueries) memory.queries[thread_index()] = query_at(thread_index());
    sync_block();
    wait_for_previous_kernel();

    float score_scale = a.scale * kLog2E;
    Head heads[2];
    UNROLL for (int half = 0; half < 2; ++half) {
        const Query& query = memory.queries[warp_index() + 8 * half];
        const float* from = a.queries.data + size_t(query.index) * kSize;
        if (query.exists()) heads[half].each([&](int i, float& value) { value = from[i]; });
    }
    UNROLL for (int half = 0; half < 2; ++half) {
        Method::prepare(memory, warp_index() + 8 * half, heads[half], score_scale);
    }
    sync_block();
    TileResult result;
    for (int index = first_segment; index < end_segment; ++index) {
        add_segment<Method>(a, memory, segment_at(index), index, score_scale, result);
    }

    UNROLL for (int half = 0; half < 2; ++half) {
        const Query& query = memory.queries[own_query(half)];
        if (!query.exists() || first_own_dimension() >= kSize) continue;
        float* to = a.partials_of(query.index)[block_z()].sums + first_own_dimension();
        UNROLL for (int i = 0; i < kOwnDimensions; i += 2) {
            store<float, 2>(to + i, {result.sums[half][i], result.sums[half][i + 1]});
        }
    }
    const Query& query = memory.queries[thread_index() / kSumParts];
    if (query.exists() && thread_index() % kSumParts == 0) {
        Partial& partial = a.partials_of(query.index)[block_z()];
        partial.largest = result.largest[2];
        partial.total = result.total;
    }
}

}  // namespace

constexpr Shape kAttendShape = {.threads = kSegmentBlocks * kWarpLanes,
                                .shared_bytes = sizeof(AttentionMemory),
                                .x = kTileQueries,
                                .min_blocks_per_sm = kSize == 64 || kSize == 128 ? 2 : 1};

// It is launched over queries, with a tile's worth added for each span, and over KV heads and segments.
KERNEL(attend, kAttendShape, const Step* step, Attention a, int tiles) {
    int tile = tiles - 1 - block_x();  // A prompt's last tiles take longest, so they start first.
    if constexpr (kIsInt8) attend_tile<AttentionInt8>(*step, a, tile);
    else attend_tile<AttentionF16>(*step, a, tile);
}

KERNEL(finish_attention, kPerPart, const Step* step, Attention a, Rows output, QuantizedRows quantized) {
    int row = block_x();
    if (!begin(row < *output.count && own_part() < a.query_heads())) return;
    int first = 0, end = 1;
    if (a.segments) {
        Span span = step->span_of(row);
        Query query = query_of(*step, a, span, row - span.first_row, own_part());
        int origin = a.first_key(span.position) / kSegmentKeys;
        first = query.begin / kSegmentKeys - origin;
        end = divide_up(query.end, kSegmentKeys) - origin;
    }
    wait_for_previous_kernel();
    const Partial* partials = a.partials_of(row * a.query_heads() + own_part());
    Head head;
    float largest = -infinity(), total = 0;
    UNROLL_BY(4) for (int index = first; index < end; ++index) {
        const Partial& next = partials[index];
        Merge merge(largest, next.largest);
        total = merge.total(total, next.total);
        head.each([&](int i, float& sum) { sum = merge.sum(sum, next.sums[i]); });
    }
    float inverse = a.sinks ? inverse_total_with_sink(largest, total, a.sinks[own_part()]) : 1 / total;
    head.each([&](int, float& value) { value *= inverse; });
    if constexpr (kIsInt8) {
        head.hadamard();
        head.each([&](int, float& value) { value *= 1.f / kHadamardSize; });
    }
    head.each([&](int i, float value) {
        int column = own_part() * kSize + i;
        output[row][column] = value;
        if (kSize % kQuantGroup == 0 && quantized.codes) quantized.write(row, column / kQuantGroup, value);
    });
}

// Its parts are the heads of the keys, and then those of the values.
KERNEL(store_kv, kPerPart, const Step* step, Rows keys, Rows values, KvCache cache) {
    int row = block_x(), kv_head = own_part() % cache.heads;
    if (!begin(row < *keys.count && own_part() < 2 * cache.heads)) return;
    bool is_key = own_part() < cache.heads;
    Span span = step->span_of(row);
    int position = span.position + row - span.first_row, token = position % kKvBlockTokens;
    KvHead kv(*step, cache, span, kv_head);
    int physical_block = kv.physical_block(position / kKvBlockTokens);
    wait_for_previous_kernel();
    const float* from = (is_key ? keys[row] : values[row]) + kv_head * kSize;
    Head head;
    head.each([&](int i, float& value) { value = from[i]; });
    if constexpr (!kIsInt8) {
        KvF16& block = kv.block<KvF16>(physical_block);
        head.each([&](int i, float value) {
            (is_key ? block.keys[i][token] : block.values[token][i]) = to_clamped_half(value);
        });
        return;
    }
    KvInt8& block = kv.block<KvInt8>(physical_block);
    if (!is_key) {
        float scale = head.quantize([&](int i, int code) { block.values[token / 4][i][token % 4] = int8_t(code); });
        if (lane_index() == 0) block.value_scales[token] = scale;
        return;
    }
    // If the block's first key belongs to this step, another warp is storing it right now.
    const float* new_first = row - token >= span.first_row ? keys[row - token] + kv_head * kSize : nullptr;
    auto first = [&](int i) { return from_half(new_first ? to_clamped_half(new_first[i]) : block.first_key[i]); };
    float product = 0, squares = 0;
    UNROLL_BY(8) for (int at = 0; at < kSize; at += kSumParts) {
        int i = at + lane_index() % kSumParts;
        product = fma(from[i], first(i), product);
        squares = fma(first(i), first(i), squares);
    }
    float factor = add_parts(product) / max(1e-10f, add_parts(squares));
    if (token == 0) head.each([&](int i, float value) { block.first_key[i] = to_clamped_half(value); });
    head.each([&](int i, float& value) { value -= first(i) * factor; });
    float scale = head.quantize([&](int i, int code) { block.keys[i / 4][token][i % 4] = uint8_t(code ^ 0x80); });
    if (lane_index() == 0) block.key_scales[token] = scale, block.first_key_factors[token] = factor;
}

}  // namespace stoker
