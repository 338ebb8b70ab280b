"""On PYTHONPATH, this adds the sampling field `only_token` to Stoker, by the two edits that a developer would make."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader

# Each edit inserts its second text before its first.
EDITS = {
    "stoker.protocol.sampling": (
        "    min_p: ",
        "    only_token: Annotated[int, Meta(ge=-1, le=200), Default(-1)] | Unset\n",
    ),
    "stoker.engine.sampling.sampler": (
        "        bad_words, breakers = ",
        '        if (token := self._params["only_token"]) >= 0:\n'
        '            allowed = np.packbits(np.arange(len(logits)) == token, bitorder="little")\n',
    ),
}


class EditingLoader(SourceFileLoader):
    def get_code(self, name):
        anchor, addition = EDITS[name]
        source = self.get_source(name)
        assert source.count(anchor) == 1
        return self.source_to_code(source.replace(anchor, addition + anchor), self.path)


class EditingFinder:
    @staticmethod
    def find_spec(name, path, _target=None):
        if name not in EDITS:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = EditingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, EditingFinder)
