"""Helps the tests of grammars, schemas and samplers."""

import llama_cpp.llama_cpp as llama
import numpy as np

from engine.backend.native.vocabulary import Vocabulary
from engine.backend.text.grammar import Grammars
from engine.backend.text.tokenizer import Tokenizer


def applied(stage, logits):
    """Returns the logits that a sampler of llama.cpp's leaves."""
    rows = np.zeros(len(logits), [("id", np.int32), ("logit", np.float32), ("p", np.float32)])
    rows["id"], rows["logit"] = np.arange(len(logits)), logits
    array = llama.llama_token_data_array(rows.ctypes.data_as(llama.llama_token_data_p), len(rows), -1, False)
    llama.llama_sampler_apply(stage, array)
    kept = np.frombuffer(np.ctypeslib.ctypes.string_at(array.data, array.size * rows.itemsize), rows.dtype)
    left = np.full(len(logits), -np.inf)
    left[kept["id"]] = kept["logit"]
    return left


class Words:
    """A model's vocabulary without its weights. `theirs` is llama.cpp's."""

    def __init__(self, path):
        options = llama.llama_model_default_params()
        options.vocab_only = True
        self.handle = llama.llama_model_load_from_file(bytes(path), options)
        self.theirs = llama.llama_model_get_vocab(self.handle)
        self.tokenizer = Tokenizer(Vocabulary(self.handle, path))
        self.grammars = Grammars(self.tokenizer)

    def accepts(self, kind, constraint, text, **options):
        """Returns whether the text can be drawn, each time by its longest allowed token, and can then stop.

        A list holds texts and token ids.
        """
        matcher, tokenizer = self.grammars.matcher(kind, constraint, **options), self.tokenizer
        for part in [text] if isinstance(text, str) else text:
            if isinstance(part, int):
                if not matcher.allowed()[part]:
                    return False
                matcher.consume(part)
                continue
            rest = part.encode()
            while rest:
                allowed = (
                    each for each in np.flatnonzero(matcher.allowed()) if each not in tokenizer.special
                )
                fitting = [each for each in allowed if rest.startswith(tokenizer.pieces[each] or b"\xff")]
                if not fitting:
                    return False
                matcher.consume(token := int(max(fitting, key=lambda each: len(tokenizer.pieces[each]))))
                rest = rest[len(tokenizer.pieces[token]) :]
        return bool(matcher.allowed()[tokenizer.stop_ids[0]])

    def walk(self, kind, constraint, rng, weights, most=400):
        """Draws allowed tokens by their weights. Returns the text, or None if it has not stopped by then."""
        matcher, tokens = self.grammars.matcher(kind, constraint), []
        for _ in range(most):
            sums = (weights * matcher.allowed()).cumsum()
            token = int(sums.searchsorted(rng.random() * sums[-1], "right"))
            if token in self.tokenizer.stop_ids:
                return self.tokenizer.decode(tokens)
            matcher.consume(token)
            tokens.append(token)
        return None
