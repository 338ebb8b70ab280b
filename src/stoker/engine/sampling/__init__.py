"""The sampler, logprobs and logit processors."""
