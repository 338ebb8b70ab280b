// The CPU's sampler, which draws tokens from rows of logits and computes logprobs.
#pragma once

#include "../sampling.h"
#include "sampling_kernels.h"
#include "thread_pool.h"

namespace stoker {

// Every backend checks its requests with this. It reads no logits.
void check_request(const SampleRequest& request);

// Each request is one task of the pool. Throws std::invalid_argument if a request's sizes do not fit together.
std::vector<Sample> sample_rows(const SamplingKernels&, ThreadPool&, std::span<const SampleRequest> requests);

}  // namespace stoker
