"""llama.cpp as the reference for a GGUF file that embeds or reranks."""

import numpy as np

from stoker.models.formats.gguf.llamacpp import api, load_model, take_error

_RANK = 4


class LlamaCppPooler:
    def __init__(self, file):
        self._model = load_model(self, file)
        assert self._model, take_error()

    def encode(self, text):
        """Adds the special tokens."""
        data, ids = text.encode(), (api.llama_token * 4096)()
        count = api.llama_tokenize(api.llama_model_get_vocab(self._model), data, len(data), ids, len(ids), True, True)
        return ids[:count]

    def pool(self, inputs, width, *, reranks=False):
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = 512
        settings.n_threads = settings.n_threads_batch = 1
        settings.embeddings, settings.flash_attn_type = True, 0
        if reranks:
            settings.pooling_type = _RANK
        context, rows = api.llama_init_from_model(self._model, settings), []
        assert context, take_error()
        for tokens in inputs:
            api.llama_memory_clear(api.llama_get_memory(context), True)
            ids = (api.llama_token * len(tokens))(*tokens)
            assert not api.llama_decode(context, api.llama_batch_get_one(ids, len(tokens))), take_error()
            rows.append(api.llama_get_embeddings_seq(context, 0)[:width])
        api.llama_free(context)
        return np.array(rows)
