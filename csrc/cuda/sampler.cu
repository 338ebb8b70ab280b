// The sampler. A thread block draws and scores one row, by the same steps as cpu/sampler.cpp.
#include "ranking.h"
// These need the names of scalars.h.
#include "../common/draw.h"
#include "../common/noise.h"

namespace stoker {

// The host lists the edits, since they do not depend on the logits. No token is twice in one list, except in the bans.
enum EditList { kRepetitions, kDry, kBiases, kBans, kEditLists };

// One row of src/stoker/runtimes/native/cuda/sampler.py.
struct SampleRequest {
    SamplerParams params;
    uint64_t seed, position;
    const float *drawn_logits, *scored_logits;  // Either may be null.
    Uploaded<uint8_t> allowed;
    Uploaded<LogitEdit> edits;
    Uploaded<int> scored_ids;
    size_t result_at, edited_at, ranks_at;  // the offsets of RowMemory's last three arrays
    int edits_end[kEditLists];
    int vocab_size, token, top, scored_count;
};

namespace {

constexpr int kLastId = 0x7fffffff;

struct RowMemory {
    const void* upload;
    int* result;    // the token, its logprob, `top` ids, their logprobs, and those of `scored_ids`
    float* edited;  // room for the logits
    Rank* ranks;    // room for the next power of two
};

INLINE Rank end_of_finite() { return rank_of(-infinity(), 0); }
INLINE bool is_finite(Rank rank) { return abs(value_of(rank)) < infinity(); }

// Sums the masses of the tokens that rank before `end`, and of those before `prefix_end`.
INLINE Vector<int64_t, 2> masses_before(Logits logits, float best, float scale, Rank end, Rank prefix_end) {
    int64_t sum = 0, prefix_sum = 0;
    logits.each([&](float logit, int token) {
        Rank rank = rank_of(logit, token);
        int64_t mass = to_mass(exp((logit - best) * scale));
        sum += rank > end ? mass : 0;
        prefix_sum += rank > prefix_end ? mass : 0;
    });
    return {block_sum(sum), block_sum(prefix_sum)};
}

INLINE Logits edit(const SampleRequest& request, const RowMemory& memory, int lists) {
    int size = request.vocab_size;
    if (request.edits_end[lists - 1] == 0 && !request.allowed.offset) return {request.drawn_logits, size};
    float* logits = memory.edited;
    Logits{request.drawn_logits, size}.each([&](float logit, int token) { logits[token] = logit; });
    sync_block();
    for (int list = 0; list < lists; ++list) {
        int first = list > 0 ? request.edits_end[list - 1] : 0;
        for_indices(request.edits_end[list] - first, [&](int i) {
            auto [token, amount] = request.edits.in(memory.upload)[first + i];
            if (uint32_t(token) >= uint32_t(size)) return;
            float logit = logits[token];
            if (list == kRepetitions) logit = apply_repetition_penalty(logit, request.params.repetition_penalty);
            logits[token] = logit + amount;  // A ban is an addition too, so that it cannot hide a NaN.
        });
        sync_block();
    }
    if (const uint8_t* allowed = request.allowed.in(memory.upload)) {
        Logits{logits, size}.each([&](float logit, int token) {
            if (!(allowed[token / 8] >> token % 8 & 1)) logits[token] = logit - infinity();
        });
        sync_block();
    }
    return {logits, size};
}

struct Drawing {
    const SamplerParams& params;
    Rank* scratch;
    DrawPlan plan;
    Logits logits;
    Rank first;

    INLINE Drawing(const SampleRequest& request, const RowMemory& memory)
        : params(request.params), scratch(memory.ranks), plan(params, request.seed, request.position) {
        // The bans are ignored if they would leave no token.
        for (int lists = kEditLists; lists >= kBans; --lists) {
            logits = edit(request, memory, lists);
            first = block_best(logits.own_best());
            if (value_of(first) > -infinity()) break;
        }
    }

    INLINE int token() const {
        if (!is_finite(first)) return kNotFinite;
        if (plan.greedy) return index_of(first);
        Rank end = params.top_n_sigma > 0 ? max(end_of_finite(), sigma_end()) : end_of_finite();
        return plan.needs_sort ? draw_sorted(end) : draw_unsorted(end);
    }

    INLINE Rank sigma_end() const {
        float best = value_of(first);
        int64_t count = 0, sum = 0, squares = 0;
        logits.each([&](float logit, int) {
            if (logit == -infinity()) return;
            float distance = min((best - logit) * (1 / kSigmaRange), 1.f);
            count += 1, sum += to_mass(distance), squares += to_mass(distance * distance);
        });
        count = block_sum(count), sum = block_sum(sum), squares = block_sum(squares);
        double mean = double(sum) / kUnitMass / double(count);
        double sigma = kSigmaRange * sqrt(max(0., double(squares) / kUnitMass / double(count) - mean * mean));
        return rank_of(best - float(params.top_n_sigma * sigma), kLastId);
    }

    INLINE Rank min_p_end(Rank best) const {
        if (params.min_p < 1e-30) return end_of_finite();
        return rank_of(value_of(best) + float(plan.filter_temperature) * log(float(params.min_p)), kLastId);
    }

    // Draws among the tokens from `begin` to just before `end`.
    INLINE int draw(Rank begin, Rank end, double temperature) const {
        float best = value_of(begin), scale = float(1 / temperature);
        float best_score = -3;  // All noise is above this, so the token at `begin` scores more.
        int winner = index_of(begin);
        logits.each([&](float logit, int token) {
            float scaled = (logit - best) * scale;
            if (!(scaled + gumbel_bound(token, plan.key) >= best_score)) return;
            if (Rank rank = rank_of(logit, token); rank > begin || rank <= end) return;
            float score = scaled + gumbel_noise(token, plan.key);
            if (score > best_score) best_score = score, winner = token;
        });
        return index_of(block_best(rank_of(best_score, winner)));
    }

    // If the drawn token proves to lie outside top-p's nucleus, so do all that rank after it, and it draws again.
    INLINE int draw_unsorted(Rank end) const {
        for (Rank bound = max(end, min_p_end(first));;) {
            int token = draw(first, bound, plan.filter_temperature);
            if (params.top_p >= 1 || token == index_of(first)) return token;
            bound = rank_of(logits.values[token], token);
            auto masses = masses_before(logits, value_of(first), float(1 / plan.filter_temperature), end, bound);
            if (masses[1] < nucleus_mass(params.top_p, masses[0])) return token;
        }
    }

    INLINE int draw_sorted(Rank end) const {
        // If no filter before min-p reads the masses, the tokens that it drops need not be sorted.
        if (params.tfs_z >= 1 && params.typical_p >= 1 && params.top_p >= 1) end = max(end, min_p_end(first));
        Ranked ranked = logits.ranked(params.top_k > 0 ? params.top_k : logits.count, end, scratch);
        Candidates kept{ranked, float(1 / plan.filter_temperature)};
        if (params.tfs_z < 1) kept.keep_tail_free(params.tfs_z);
        if (params.typical_p < 1) kept.keep_typical(params.typical_p);
        if (params.top_p < 1) kept.keep_nucleus(params.top_p);
        kept.keep_before(min_p_end(kept.ranks[0]));
        if (plan.applies_xtc) kept.exclude_top_choices(params.xtc_threshold);

        double temperature = plan.filter_temperature;
        if (plan.dynamic && kept.count > 1) {
            float share = exp(float(params.dynatemp_exponent) * log(clamp(kept.relative_entropy(), 1e-30f, 1.f)));
            temperature = plan.dynamic_temperature(params.dynatemp_range, share);
        }
        if (kept.count == 1 || temperature < kGreedyBelow) return index_of(kept.ranks[0]);
        return draw(kept.ranks[0], kept.ranks[kept.count - 1] - 1, temperature);
    }
};

// Returns the token, or kNotFinite.
INLINE int score(const SampleRequest& request, const RowMemory& memory, int token) {
    Logits logits = {request.scored_logits, request.vocab_size};
    Rank first = block_best(logits.own_best());
    if (!is_finite(first)) return kNotFinite;
    float best = value_of(first);
    float log_total = log(from_mass(masses_before(logits, best, 1, end_of_finite(), first)[0]));
    auto logprob = [&](int token) { return int(as_words(logits.values[token] - best - log_total)); };
    if (thread_index() == 0) memory.result[1] = logprob(token);
    int* lists = memory.result + 2;
    int top = request.top;
    const int* ids = request.scored_ids.in(memory.upload);
    for_indices(request.scored_count, [&](int i) { lists[2 * top + i] = logprob(ids[i]); });
    if (top == 0) return token;
    Ranked ranked = logits.ranked(top, 0, memory.ranks);
    for_indices(top, [&](int i) {
        lists[i] = index_of(ranked.ranks[i]);
        lists[top + i] = logprob(lists[i]);
    });
    return token;
}

}  // namespace

constexpr Shape kSamplerShape = {.threads = kSamplerThreads, .shared_bytes = sizeof(SamplerMemory)};

KERNEL(sample, kSamplerShape, const SampleRequest* requests, char* results, char* scratch) {
    begin_and_wait(true);
    const SampleRequest& request = requests[block_x()];
    RowMemory memory = {requests, reinterpret_cast<int*>(results + request.result_at),
                        reinterpret_cast<float*>(scratch + request.edited_at),
                        reinterpret_cast<Rank*>(scratch + request.ranks_at)};
    int token = request.drawn_logits ? Drawing(request, memory).token() : request.token;
    if (request.scored_logits && token != kNotFinite) token = score(request, memory, token);
    if (thread_index() == 0) memory.result[0] = token;
}

}  // namespace stoker
