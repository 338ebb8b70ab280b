// Converts between the tuples of src/stoker/runtimes/sampling.py and the sampler's types.
#include "bindings.h"
#include "cpu/penalties.h"
#include "cpu/sampler.h"

namespace stoker {
namespace {

// Returns a view of an array, or an empty one for None. It is never a copy, so it is valid while the array lives.
template <class T> std::span<const T> span_of(nb::handle value) {
    if (value.is_none()) return {};
    auto array = nb::cast<Array<const T, 1>>(value, /*convert=*/false);
    return {array.data(), array.size()};
}

SamplerParams read_params(const nb::dict& given) {
    SamplerParams params;
// Each name becomes a Python string only once, because that takes longer than the look-up.
#define READ(name)                                           \
    static const nb::handle name = nb::str(#name).release(); \
    params.name = nb::cast<decltype(params.name)>(given[name])
    READ(temperature); READ(top_k); READ(top_p); READ(min_p); READ(typical_p); READ(tfs_z); READ(top_n_sigma);
    READ(frequency_penalty); READ(presence_penalty); READ(repetition_penalty); READ(repeat_last_n);
    READ(dry_multiplier); READ(dry_base); READ(dry_allowed_length); READ(dry_penalty_last_n);
    READ(xtc_probability); READ(xtc_threshold); READ(dynatemp_range); READ(dynatemp_exponent);
#undef READ
    return params;
}

// Logits that lie on a device have a size, but no values to read.
std::span<const float> logits_of(nb::handle given, bool on_device) {
    static const float unread = 0;
    return on_device ? std::span(&unread, nb::len(given)) : span_of<float>(given);
}

std::optional<Draw> read_draw(nb::handle given, bool on_device = false) {
    if (given.is_none()) return {};
    return Draw{.logits = logits_of(given[0], on_device),
                .params = read_params(nb::cast<nb::dict>(given[1])),
                .seed = nb::cast<uint64_t>(given[2]),
                .position = nb::cast<uint64_t>(given[3]),
                .history = span_of<int32_t>(given[4]),
                .output_length = nb::cast<int64_t>(given[5]),
                .bias_ids = span_of<int32_t>(given[6]),
                .bias_values = span_of<float>(given[7]),
                .banned = span_of<int32_t>(given[8]),
                .allowed = span_of<uint8_t>(given[9]),
                .breakers = span_of<uint8_t>(given[10]),
                .since_breaker = nb::cast<int64_t>(given[11]),
                .first_timestamp = nb::cast<int32_t>(given[12])};
}

std::optional<Scoring> read_scoring(nb::handle given, bool on_device = false) {
    if (given.is_none()) return {};
    return Scoring{.logits = logits_of(given[0], on_device),
                   .token = nb::cast<int32_t>(given[1]),
                   .top = nb::cast<int>(given[2]),
                   .ids = span_of<int32_t>(given[3])};
}

}  // namespace

// The tuples keep every array alive while the GIL is released, because no other thread can change them.
nb::list sample(Device& device, const nb::tuple& given) {
    std::vector<SampleRequest> requests;
    for (nb::handle request : given) requests.push_back({read_draw(request[0]), read_scoring(request[1])});
    std::vector<Sample> samples;
    {
        nb::gil_scoped_release unlocked;
        samples = sample_rows(device.kernels.sampling, device.threads, requests);
    }
    nb::list results;
    for (const Sample& one : samples) {
        results.append(nb::make_tuple(one.token, one.logprob, one.top_ids, one.top_logprobs, one.id_logprobs));
    }
    return results;
}

nb::tuple prepare_sample(nb::handle given) {
    SampleRequest request{read_draw(given[0], /*on_device=*/true), read_scoring(given[1], /*on_device=*/true)};
    check_request(request);
    auto bytes = [&](auto list_edits) {
        if (!request.draw) return nb::bytes("");
        std::span<const LogitEdit> edits = list_edits(*request.draw, request.draw->logits.size());
        return nb::bytes(edits.data(), edits.size() * sizeof(LogitEdit));
    };
    return nb::make_tuple(bytes(repetition_edits), bytes(dry_edits));
}

}  // namespace stoker
