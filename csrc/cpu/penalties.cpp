#include "penalties.h"

#include <algorithm>

namespace stoker {
namespace {

// A number for each of some tokens. Its cost depends only on how many are used, and not on the vocabulary.
class SparseTokenMap {
public:
    // Sets the token's number, which starts as -1, to update(number). A token outside the vocabulary is ignored.
    template <class Update> void set(int32_t token, Update update) {
        if (uint32_t(token) >= size_) return;
        used_[used_count_] = token;
        used_count_ += numbers_[token] < 0;  // A branch would often be mispredicted.
        numbers_[token] = update(numbers_[token]);
    }

    // Returns an edit by amount_of(token, number) for each token that was set, and forgets them.
    template <class Amount> std::span<const LogitEdit> drain(Amount amount_of) {
        edits_.resize(used_count_);
        for (size_t i = 0; i < used_count_; ++i) {
            int32_t token = used_[i];
            edits_[i] = {token, amount_of(token, numbers_[token])};
            numbers_[token] = -1;
        }
        used_count_ = 0;
        return edits_;
    }

    // Where this is inlined, GCC looks the thread-local address up again for each token.
    [[gnu::noinline]] static SparseTokenMap& of_this_thread(size_t vocabulary) {
        thread_local SparseTokenMap own;
        if (own.numbers_.size() < vocabulary) own.numbers_.resize(vocabulary, -1), own.used_.resize(vocabulary + 1);
        own.size_ = vocabulary;
        return own;
    }

private:
    std::vector<int32_t> numbers_, used_;
    std::vector<LogitEdit> edits_;
    size_t size_ = 0, used_count_ = 0;
};

// A negative count takes all the tokens.
std::span<const int32_t> last_tokens(std::span<const int32_t> tokens, int64_t count) {
    return count < 0 || uint64_t(count) > tokens.size() ? tokens : tokens.last(count);
}

double power(double base, int64_t exponent) {
    double result = 1;
    for (; exponent > 0; exponent /= 2, base *= base) {
        if (exponent % 2) result *= base;
    }
    return result;
}

}  // namespace

std::span<const LogitEdit> repetition_edits(const Draw& draw, size_t vocabulary) {
    const SamplerParams& params = draw.params;
    if (params.repetition_penalty == 1 && params.frequency_penalty == 0 && params.presence_penalty == 0) return {};
    auto window = last_tokens(draw.history, params.repeat_last_n);
    auto output = last_tokens(window, draw.output_length);
    SparseTokenMap& counts = SparseTokenMap::of_this_thread(vocabulary);
    if (params.repetition_penalty != 1) {
        for (int32_t token : window.first(window.size() - output.size())) counts.set(token, [](int) { return 0; });
    }
    for (int32_t token : output) counts.set(token, [](int count) { return std::max(count, 0) + 1; });
    return counts.drain([&](int32_t, int count) {
        return count > 0 ? -float(params.presence_penalty + params.frequency_penalty * count) : -0.f;
    });
}

std::span<const LogitEdit> dry_edits(const Draw& draw, size_t vocabulary) {
    const SamplerParams& params = draw.params;
    auto window = last_tokens(draw.history, params.dry_penalty_last_n);
    int size = int(window.size());
    int limit = int(std::clamp<int64_t>(draw.since_breaker, 0, size));
    if (params.dry_multiplier <= 0 || size <= params.dry_allowed_length || limit < params.dry_allowed_length) return {};

    // This is the Z algorithm, backwards and in linear time. matched[shift] is how many of the last tokens, up to
    // `limit`, also occur `shift` places earlier. The match that reaches furthest back covers `left` to `right`.
    SparseTokenMap& lengths = SparseTokenMap::of_this_thread(vocabulary);
    auto back = window.rbegin();
    std::vector<int> matched(limit + 1);
    for (int shift = 1, left = 0, right = 0; shift < size; ++shift) {
        int length = shift < right ? std::min(matched[shift - left], right - shift) : 0;
        while (length < limit && shift + length < size && back[length] == back[shift + length]) ++length;
        if (length > 0 && shift + length > right) left = shift, right = shift + length;
        if (shift <= limit) matched[shift] = length;
        if (length >= params.dry_allowed_length) {
            lengths.set(back[shift - 1], [&](int longest) { return std::max(longest, length); });
        }
    }
    return lengths.drain([&](int32_t token, int length) {
        double penalty = params.dry_multiplier * power(params.dry_base, length - params.dry_allowed_length);
        return has_token(draw.breakers, token) ? -0.f : -float(std::min(penalty, kMaxFactor));
    });
}

}  // namespace stoker
