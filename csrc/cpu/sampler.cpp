#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "../require.h"
#include "penalties.h"

namespace stoker {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int32_t kLastId = std::numeric_limits<int32_t>::max();
constexpr Rank kAfterFinite = {-kInfinity, 0};

constexpr auto ranks_before = [](Rank a, Rank b) { return a.logit > b.logit || (a.logit == b.logit && a.id < b.id); };
Rank earlier(Rank a, Rank b) { return ranks_before(a, b) ? a : b; }
int64_t to_mass(float value) { return std::llrint(value * float(kUnitMass)); }
float from_mass(int64_t mass) { return float(double(mass) / kUnitMass); }

// Sorts tokens that are in order of id into their ranking. It is a radix sort, as they may be a whole vocabulary.
void sort_by_rank(std::vector<Rank>& tokens, std::vector<Rank>& spare) {
    spare.resize(tokens.size());
    for (int shift = 0; shift < 32; shift += 8) {
        auto digit = [&](Rank token) {
            uint32_t bits = std::bit_cast<uint32_t>(token.logit + 0.f);  // Adding 0 turns -0 into 0.
            return (bits ^ ((bits >> 31) - 1) >> 1) >> shift & 255;
        };
        uint32_t starts[256] = {};
        for (Rank token : tokens) ++starts[digit(token)];
        std::exclusive_scan(starts, starts + 256, starts, 0u);
        for (Rank token : tokens) spare[starts[digit(token)]++] = token;
        tokens.swap(spare);
    }
}

// The memory that a thread reuses for its rows.
struct Buffers {
    std::vector<float> adjusted, maxima, score_bounds, weights;
    std::vector<Rank> ranked, spare;
};

// One row of logits, with the queries that drawing and scoring share.
class Row {
public:
    Row(const SamplingKernels& kernels, Buffers& buffers, std::span<const float> values) : buffers_(buffers) {
        auto& maxima = buffers.maxima;
        maxima.resize((values.size() + kLogitChunk - 1) / kLogitChunk);
        logits = {values.data(), int(values.size()), maxima.data()};
        best = kernels.maxima(logits.values, logits.count, maxima.data());
    }

    Rank first() const {
        auto chunk = std::ranges::find(buffers_.maxima, best) - buffers_.maxima.begin();
        const float* found = std::find(logits.values + chunk * kLogitChunk, logits.values + logits.count, best);
        return {best, int32_t(found - logits.values)};
    }

    // Returns, in order, up to `count` of the first tokens that rank before `end`.
    std::span<const Rank> ranked(size_t count, Rank end) const {
        auto &tokens = buffers_.ranked, &spare = buffers_.spare;
        size_t chunks = buffers_.maxima.size();
        // Each of the best `count` chunks holds a token, so nothing after the last one's maximum is needed.
        if (count <= chunks) {
            spare.resize(chunks);
            for (size_t i = 0; i < chunks; ++i) spare[i] = {logits.maxima[i], int32_t(i + 1) * kLogitChunk};
            std::ranges::nth_element(spare, spare.begin() + (count - 1), ranks_before);
            end = earlier(end, spare[count - 1]);
        }
        tokens.clear();
        for (int first = 0; first < logits.count; first += kLogitChunk) {
            if (!ranks_before({logits.maxima[first / kLogitChunk], first}, end)) continue;
            for (int id = first; id < std::min(first + kLogitChunk, logits.count); ++id) {
                if (ranks_before({logits.values[id], id}, end)) tokens.push_back({logits.values[id], id});
            }
        }
        sort_by_rank(tokens, spare);
        return std::span(tokens).first(std::min(count, tokens.size()));
    }

    // Returns the logarithm of the sum of exp(logit - best).
    float log_total(const SamplingKernels& kernels) const {
        return kernels.log(from_mass(kernels.mass(logits, {best, 1}, kAfterFinite)));
    }

    Logits logits;
    float best;

private:
    Buffers& buffers_;
};

// Returns the least mass that reaches this share of the total.
int64_t nucleus_mass(double top_p, int64_t total) { return std::max<int64_t>(1, std::ceil(top_p * double(total))); }

// The tokens that may still be drawn. Every filter keeps consecutive ranks, so they are always a part of the ranking.
class Candidates {
public:
    Candidates(const SamplingKernels& kernels, Buffers& buffers, std::span<const Rank> ranked, float scale)
        : tokens(ranked), kernels_(kernels), weights_(buffers.weights), scale_(scale) {
        weigh();
    }

    void keep_tail_free(double z) {
        if (tokens.size() <= 2) return;
        size_t count = tokens.size() - 2;
        auto curvature = [&](size_t i) { return std::abs(mass(i) - 2 * mass(i + 1) + mass(i + 2)); };
        int64_t sum = 0;
        for (size_t i = 0; i < count; ++i) sum += curvature(i);
        bool flat = double(sum) <= 1e-6 * double(total());
        int64_t so_far = 0;
        for (size_t i = 0; i < count; ++i) {
            so_far += flat ? 1 : curvature(i);
            if (i > 0 && double(so_far) > z * (flat ? double(count) : double(sum))) return keep(0, i);
        }
    }

    // The tokens whose surprise is closest to the entropy are those whose logit is closest to the expected one.
    void keep_typical(double p) {
        float mean = -expected_distance();
        size_t begin = 0;
        while (begin < tokens.size() && scaled(begin) > mean) ++begin;
        size_t end = begin;
        double needed = p * double(total());
        for (int64_t so_far = 0; end - begin < tokens.size() && double(so_far) <= needed;) {
            bool upwards = end == tokens.size() || (begin > 0 && scaled(begin - 1) - mean < mean - scaled(end));
            so_far += mass(upwards ? --begin : end++);
        }
        keep(begin, end);
    }

    void keep_nucleus(double p) {
        size_t end = 0;
        for (int64_t missing = nucleus_mass(p, total()); missing > 0 && end < tokens.size();) missing -= mass(end++);
        keep(0, end);
    }

    void keep_before(Rank end) {
        auto found = std::ranges::partition_point(tokens, [&](Rank token) { return ranks_before(token, end); });
        keep(0, found - tokens.begin());
    }

    // Of the tokens that reach the threshold, XTC keeps only the last.
    void exclude_top_choices(double threshold) {
        double least = threshold * double(total());
        size_t count = 0;
        while (count < tokens.size() && double(mass(count)) >= least) ++count;
        if (count > 1) keep(count - 1, tokens.size());
    }

    // Returns the entropy as a share of the most that so many tokens can have.
    float relative_entropy() const {
        return (kernels_.log(from_mass(total())) + expected_distance()) / kernels_.log(float(tokens.size()));
    }

    std::span<const Rank> tokens;

private:
    float scaled(size_t i) const { return std::max((tokens[i].logit - tokens[0].logit) * scale_, -60.f); }
    int64_t mass(size_t i) const { return to_mass(weights_[i]); }

    int64_t total() const {
        int64_t sum = 0;
        for (size_t i = 0; i < tokens.size(); ++i) sum += mass(i);
        return sum;
    }

    // Returns how far the expected scaled logit lies below the best.
    float expected_distance() const {
        int64_t sum = 0;
        for (size_t i = 0; i < tokens.size(); ++i) sum += to_mass(weights_[i] * -scaled(i));
        return float(double(sum) / double(total()));
    }

    void weigh() {
        weights_.resize(tokens.size());
        for (size_t i = 0; i < tokens.size(); ++i) weights_[i] = scaled(i);
        kernels_.exp(weights_.data(), int(tokens.size()));
    }

    void keep(size_t begin, size_t end) {
        tokens = tokens.subspan(begin, end - begin);
        if (begin > 0) weigh();
    }

    const SamplingKernels& kernels_;
    std::vector<float>& weights_;
    float scale_;
};

// Draws one row's token.
class Drawing {
public:
    Drawing(const SamplingKernels& kernels, Buffers& buffers, const Draw& draw)
        : kernels_(kernels), buffers_(buffers), draw_(draw), params_(draw.params),
          plan_(params_, draw.seed, draw.position) {}

    int32_t token() {
        Row row = adjusted(draw_.banned);
        if (row.best == -kInfinity && !draw_.banned.empty()) return token_of(adjusted({}));
        return token_of(row);
    }

private:
    Row adjusted(std::span<const int32_t> banned) {
        bool masked = !banned.empty() || !draw_.allowed.empty() || draw_.first_timestamp;
        if (draw_.history.empty() && draw_.bias_ids.empty() && !masked) return {kernels_, buffers_, draw_.logits};
        auto& logits = buffers_.adjusted;
        logits.assign(draw_.logits.begin(), draw_.logits.end());
        for (auto [token, amount] : repetition_edits(draw_, logits.size())) {
            logits[token] = apply_repetition_penalty(logits[token], params_.repetition_penalty) + amount;
        }
        for (auto [token, amount] : dry_edits(draw_, logits.size())) logits[token] += amount;
        // A ban is an addition, so that it cannot hide a NaN.
        auto add = [&](uint32_t token, float value) {
            if (token < logits.size()) logits[token] += value;
        };
        for (size_t i = 0; i < draw_.bias_ids.size(); ++i) add(draw_.bias_ids[i], draw_.bias_values[i]);
        for (int32_t token : banned) add(token, -kInfinity);
        if (!draw_.allowed.empty()) kernels_.mask(logits.data(), int(logits.size()), draw_.allowed.data());
        if (draw_.first_timestamp) prefer_timestamps(logits);
        return {kernels_, buffers_, logits};
    }

    // Bans the text if the timestamps together are more likely than any one of its tokens.
    void prefer_timestamps(std::span<float> logits) const {
        std::span text = logits.first(draw_.first_timestamp);
        float best_text = Row(kernels_, buffers_, text).best;
        Row timestamps(kernels_, buffers_, logits.subspan(text.size()));
        if (std::isfinite(timestamps.best) && timestamps.best + timestamps.log_total(kernels_) > best_text) {
            for (float& logit : text) logit -= kInfinity;
        }
    }

    int32_t token_of(const Row& row) {
        if (!std::isfinite(row.best)) return kNotFinite;
        if (plan_.greedy) return row.first().id;
        buffers_.score_bounds.assign(buffers_.maxima.size(), kInfinity);
        Rank end = params_.top_n_sigma > 0 ? earlier(kAfterFinite, sigma_end(row)) : kAfterFinite;
        return plan_.needs_sort ? draw_sorted(row, end) : draw_unsorted(row, end);
    }

    Rank sigma_end(const Row& row) const {
        auto [count, sum, squares] = kernels_.moments(row.logits, row.best);
        double mean = double(sum) / kUnitMass / double(count);
        double sigma = kSigmaRange * std::sqrt(std::max(0., double(squares) / kUnitMass / double(count) - mean * mean));
        return {row.best - float(params_.top_n_sigma * sigma), kLastId};
    }

    Rank min_p_end(float best) const {
        if (params_.min_p < 1e-30) return kAfterFinite;
        return {best + float(plan_.filter_temperature) * kernels_.log(float(params_.min_p)), kLastId};
    }

    // Top-p needs no sort. If the drawn token proves to lie outside the nucleus, so do all that rank after it, and
    // drawing again without them gives the same token as drawing from the nucleus alone.
    int32_t draw_unsorted(const Row& row, Rank end) const {
        Scaling scaling = {row.best, float(1 / plan_.filter_temperature)};
        Rank first = row.first();
        for (Rank bound = earlier(end, min_p_end(row.best));;) {
            int32_t token = kernels_.draw(row.logits, scaling, first, bound, plan_.key, buffers_.score_bounds.data());
            bound = {row.logits.values[token], token};
            if (params_.top_p >= 1 || token == first.id || in_nucleus(row, scaling, end, bound)) return token;
        }
    }

    // The exact masses are needed only for the few tokens that lie near the edge.
    bool in_nucleus(const Row& row, Scaling scaling, Rank end, Rank token) const {
        constexpr double kRoundingError = kMaxVocabulary / kUnitMass;
        double share = kernels_.rough_share(row.logits, scaling, end.logit, token);
        auto with_odds_times = [&](double factor) { return share * factor / (share * factor + (1 - share)); };
        if (with_odds_times(kOddsError) < params_.top_p - kRoundingError) return true;
        if (with_odds_times(1 / kOddsError) > params_.top_p + kRoundingError) return false;
        int64_t total = kernels_.mass(row.logits, scaling, end);
        return kernels_.mass(row.logits, scaling, token) < nucleus_mass(params_.top_p, total);
    }

    int32_t draw_sorted(const Row& row, Rank end) const {
        // If no filter before min-p reads the masses, the tokens that it drops need not be sorted.
        if (params_.tfs_z >= 1 && params_.typical_p >= 1 && params_.top_p >= 1) end = earlier(end, min_p_end(row.best));
        auto ranked = row.ranked(params_.top_k > 0 ? params_.top_k : row.logits.count, end);
        Candidates kept(kernels_, buffers_, ranked, float(1 / plan_.filter_temperature));
        if (params_.tfs_z < 1) kept.keep_tail_free(params_.tfs_z);
        if (params_.typical_p < 1) kept.keep_typical(params_.typical_p);
        if (params_.top_p < 1) kept.keep_nucleus(params_.top_p);
        kept.keep_before(min_p_end(kept.tokens[0].logit));
        if (plan_.applies_xtc) kept.exclude_top_choices(params_.xtc_threshold);

        Rank first = kept.tokens.front(), last = kept.tokens.back();
        if (kept.tokens.size() == 1) return first.id;
        double temperature = plan_.dynamic ? dynamic_temperature(kept.relative_entropy()) : plan_.filter_temperature;
        if (temperature < kGreedyBelow) return first.id;
        Scaling scaling = {first.logit, float(1 / temperature)};
        Rank after = {last.logit, last.id + 1};
        return kernels_.draw(row.logits, scaling, first, after, plan_.key, buffers_.score_bounds.data());
    }

    double dynamic_temperature(float entropy) const {
        float share = float(params_.dynatemp_exponent) * kernels_.log(std::clamp(entropy, 1e-30f, 1.f));
        kernels_.exp(&share, 1);
        return plan_.dynamic_temperature(params_.dynatemp_range, share);
    }

    const SamplingKernels& kernels_;
    Buffers& buffers_;
    const Draw& draw_;
    const SamplerParams& params_;
    const DrawPlan plan_;
};

void score(const SamplingKernels& kernels, Buffers& buffers, const Scoring& scoring, Sample& sample) {
    Row row(kernels, buffers, scoring.logits);
    if (!std::isfinite(row.best)) {
        sample.token = kNotFinite;
        return;
    }
    float log_total = row.log_total(kernels);
    auto logprob = [&](int32_t token) { return scoring.logits[token] - row.best - log_total; };
    sample.logprob = logprob(sample.token);
    for (int32_t token : scoring.ids) sample.id_logprobs.push_back(logprob(token));
    if (scoring.top == 0) return;
    for (Rank token : row.ranked(scoring.top, {-kInfinity, kLastId})) {
        sample.top_ids.push_back(token.id);
        sample.top_logprobs.push_back(logprob(token.id));
    }
}

}  // namespace

void check_request(const SampleRequest& request) {
    auto check_row = [](size_t size) { require(size > 0 && size <= kMaxVocabulary, "the logits have a wrong size"); };
    if (const auto& draw = request.draw) {
        const SamplerParams& params = draw->params;
        check_row(draw->logits.size());
        require(draw->bias_ids.size() == draw->bias_values.size(), "a bias needs one value for each id");
        require(draw->allowed.empty() || draw->allowed.size() * 8 >= draw->logits.size(), "a bitmask is too short");
        require(size_t(draw->first_timestamp) < draw->logits.size(), "the timestamps are outside the vocabulary");
        require(params.min_p <= 1 && params.typical_p >= 0, "a filter would leave no token");
    }
    if (const auto& scoring = request.scoring) {
        size_t size = scoring->logits.size();
        auto known = [&](uint32_t token) { return token < size; };
        check_row(size);
        require(!request.draw || request.draw->logits.size() == size, "the scored and the drawn logits differ in size");
        require(scoring->top >= 0 && known(scoring->token) && std::ranges::all_of(scoring->ids, known),
                "a scored token is outside the vocabulary");
    }
}

std::vector<Sample> sample_rows(const SamplingKernels& kernels, ThreadPool& threads,
                                std::span<const SampleRequest> requests) {
    std::ranges::for_each(requests, check_request);
    std::vector<Sample> samples(requests.size());
    threads.run(int(requests.size()), [&](int index) {
        thread_local Buffers buffers;
        const SampleRequest& request = requests[index];
        Sample& sample = samples[index];
        if (request.scoring) sample.token = request.scoring->token;
        if (request.draw) sample.token = Drawing(kernels, buffers, *request.draw).token();
        if (!request.scoring || sample.token == kNotFinite) return;
        score(kernels, buffers, *request.scoring, sample);
        if (request.draw && request.draw->first_timestamp && sample.token != kNotFinite) {
            Row masked(kernels, buffers, buffers.adjusted);
            sample.logprob = buffers.adjusted[sample.token] - masked.best - masked.log_total(kernels);
        }
    });
    threads.pause();
    return samples;
}

}  // namespace stoker
