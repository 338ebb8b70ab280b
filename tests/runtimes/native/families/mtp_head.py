"""Qwen3.5's MTP head in plain numpy, and a checkpoint whose MTP head drafts well."""

import numpy as np

from tests.runtimes.native.families.tiny import seeded_tensors, text_config, write_family


def write_predictable(folder, family="qwen3_5"):
    """The next token depends mostly on the last, which is all that the head reads. The layers cause some misses."""

    def edit(tensors):
        for name in tensors:
            if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")):
                tensors[name] /= 32
        hidden = len(tensors["mtp.fc.weight"])
        tensors["mtp.fc.weight"] /= 32
        tensors["mtp.fc.weight"][:, :hidden] = np.eye(hidden)
        tensors["mtp.pre_fc_norm_embedding.weight"][:] = 0
        tensors["mtp.norm.weight"] = tensors["model.norm.weight"].copy()

    return write_family(family, folder, edit=edit, tie_word_embeddings=False)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


class Head:
    def __init__(self, family):
        self.config = text_config(family)
        self.weights = {name.removesuffix(".weight"): np.float64(v) for name, v in seeded_tensors(self.config).items()}

    def draft_logits(self, states, tokens):
        """Returns the logits after each token that lies beyond the model's final hidden `states`."""
        known, states = len(states), list(states)
        for end in range(known + 1, len(tokens) + 1):
            states.append(self.run(np.array(states), tokens[1:end])[-1])
        return states[known:] @ self.weights.get("lm_head", self.weights["model.embed_tokens"]).T

    def run(self, states, next_tokens):
        embedded = self.norm(self.weights["model.embed_tokens"][next_tokens], "mtp.pre_fc_norm_embedding")
        x = self.linear(np.hstack([embedded, self.norm(states, "mtp.pre_fc_norm_hidden")]), "mtp.fc")
        x += self.attention(self.norm(x, "mtp.layers.0.input_layernorm"), "mtp.layers.0.self_attn")
        feed_forward = self.experts if "num_experts" in self.config else self.feed_forward
        x += feed_forward(self.norm(x, "mtp.layers.0.post_attention_layernorm"), "mtp.layers.0.mlp")
        return self.norm(x, "mtp.norm")

    def linear(self, x, name):
        return x @ self.weights[name].T

    def norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]) * (1 + self.weights[name])

    def rotate(self, x):
        rope = self.config["rope_parameters"]
        half = int(x.shape[-1] * rope["partial_rotary_factor"]) // 2
        angles = np.arange(len(x))[:, None, None] * rope["rope_theta"] ** (-np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)

    def attention(self, x, name):
        count, heads, size = len(x), self.config["num_attention_heads"], self.config["head_dim"]
        q, gate = np.split(self.linear(x, f"{name}.q_proj").reshape(count, heads, 2 * size), 2, -1)
        k, v = (self.linear(x, f"{name}.{kind}_proj").reshape(count, -1, size) for kind in "kv")
        q, k = self.rotate(self.norm(q, f"{name}.q_norm")), self.rotate(self.norm(k, f"{name}.k_norm"))
        k, v = (np.repeat(shared, heads // shared.shape[1], 1) for shared in (k, v))
        scores = np.where(np.tri(count), np.einsum("ihd,jhd->hij", q, k) / np.sqrt(size), -np.inf)
        attended = np.einsum("hij,jhd->ihd", softmax(scores), v) * sigmoid(gate)
        return self.linear(attended.reshape(count, -1), f"{name}.o_proj")

    def feed_forward(self, x, name):
        gate = self.linear(x, f"{name}.gate_proj")
        return self.linear(gate * sigmoid(gate) * self.linear(x, f"{name}.up_proj"), f"{name}.down_proj")

    def experts(self, x, name):
        scores = self.linear(x, f"{name}.gate")
        least = np.sort(scores)[:, [-self.config["num_experts_per_tok"]]]
        shares = softmax(np.where(scores >= least, scores, -np.inf)).T[..., None]
        routed = sum(share * self.feed_forward(x, f"{name}.experts.{index}") for index, share in enumerate(shares))
        shared_gate = sigmoid(self.linear(x, f"{name}.shared_expert_gate"))
        return routed + shared_gate * self.feed_forward(x, f"{name}.shared_expert")
