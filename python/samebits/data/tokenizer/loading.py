"""Builds the tokenizer that transformers builds from a model's files."""

import json
from typing import Any

from samebits._base.errors import ModelError
from samebits.data.tokenizer import failures
from samebits.data.tokenizer.classes import CLASSES, GENERIC, TokenizerClass, class_name
from samebits.data.tokenizer.settings import Settings, Token
from samebits.data.tokenizer.vocabulary import (
    OLDER_FILES,
    build_model,
    checked_merges,
    read_older_files,
    read_stored,
    type_of,
)
from samebits.models.config import Config
from samebits.models.model import Model
from samebits.models.modules import sentence_config

_EMPTY_MODEL = {"type": "BPE", "vocab": {}, "merges": []}


def _has_older_files(model: Model, kind: TokenizerClass | None) -> bool:
    names = OLDER_FILES.get(kind.model, ()) if kind and not kind.has_byte_fallback else ()
    return bool(names) and all(map(model.has, names))


def special_tokens(model: Model) -> dict[str, str]:
    """The texts of the special tokens, by their names, such as eos_token."""
    settings = Settings(model)
    kind = CLASSES.get(class_name(model, settings))
    named = settings.named_tokens(kind.tokens if kind else {})
    return {name: token.content for name, token in named.items()}


def _no_tokenizer(model: Model, name: str) -> ModelError:
    patterns = ("*.model", "tekken.json", "vocab.*", "merges.txt")
    others = sorted(path.name for pattern in patterns for path in model.folder.glob(pattern))
    advice = (
        "quantize into a folder (an output that does not end in .onnx) to keep the tokenizer with "
        "the model"
    )
    if others:
        which = "this model's tokenizer" if name == GENERIC else f"a {name}Tokenizer"
        advice = (
            f"samebits cannot build {which} from {' and '.join(others)}. For most tokenizers, "
            "transformers' AutoTokenizer.from_pretrained(folder).save_pretrained(folder) writes it"
        )
    return ModelError(f"there is no tokenizer.json beside '{model.path}'; {advice}")


def _fits(name: str, stored: Config) -> bool:
    """Whether the class can build this tokenizer: many models name one that is only a relative."""
    if name == "GPT2" and stored.section("pre_tokenizer").get("type") == "Sequence":
        return False  # the class would drop the steps that the model was trained with
    return CLASSES[name].model == type_of(stored.section("model"))


def _sequence(key: str, steps: list[Any]) -> Any:
    return {"type": "Sequence", key: steps} if len(steps) > 1 else next(iter(steps), None)


class LoadedTokenizer:
    """The library's tokenizer, which neither pads nor truncates, and what it was made from."""

    def __init__(self, model: Model) -> None:
        self.settings = settings = Settings(model)
        name, stored = class_name(model, settings), read_stored(model)
        kind = CLASSES.get(name)
        if not stored and not _has_older_files(model, kind):
            raise _no_tokenizer(model, name)
        if kind and stored and not _fits(name, stored):
            name, kind = GENERIC, None
        padding = stored.section("padding").text("pad_token")
        defaults: dict[str, Token | None] = {"pad_token": Token(padding)} if padding else {}
        self._named = settings.named_tokens({**defaults, **(kind.tokens if kind else {})})
        extra = kind.extra_tokens(settings) if kind else settings.extra_tokens()
        self.special_tokens = [*self._named.values(), *extra]
        side = stored.section("truncation").choice("direction", ("Left", "Right"), "Right").lower()
        key = "truncation_side"
        self.truncation_side = settings.holding(key).choice(key, ("left", "right"), side)
        with failures.library_failures(f"read the tokenizer in '{model.folder}'"):
            failures.check_normalizer(stored.get("normalizer"))
            self.core = self._rebuild(model, kind, stored) if kind else self._read(model, stored)
            self._add_tokens(settings.added_tokens(stored), kind)
            self._set_templates(kind)
            self._refuse_unsupported(name, stored)
            self.core.encode_special_tokens = settings.flag("split_special_tokens")
            if sentence_config(model.config).flag("do_lower_case"):
                self._lowercase_first()

    def _read(self, model: Model, stored: Config) -> Any:
        from tokenizers import Tokenizer

        vocabulary = stored.section("model")
        failures.check_pre_tokenizer(stored.get("pre_tokenizer"))
        if type_of(vocabulary) == "BPE":
            checked_merges(vocabulary, vocabulary.text("continuing_subword_prefix"))
        core = Tokenizer.from_str(model.text(stored.file))
        # These are whatever the file's last user happened to set, and so is a dropout.
        core.no_padding()
        core.no_truncation()
        if vocabulary.get("dropout"):
            core.model.dropout = None
        return core

    def _rebuild(self, model: Model, kind: TokenizerClass, stored: Config) -> Any:
        from tokenizers import Tokenizer

        charsmap = list(failures.steps(stored.get("normalizer"), "Precompiled"))[:1]
        stages = kind.stages(self.settings, charsmap)
        description = {
            "normalizer": _sequence("normalizers", stages.normalizer),
            "pre_tokenizer": _sequence("pretokenizers", stages.pre_tokenizer),
            "decoder": _sequence("decoders", stages.decoder),
            "post_processor": stored.get("post_processor"),
            "model": _EMPTY_MODEL,
        }
        core = Tokenizer.from_str(json.dumps(description))
        vocabulary = stored.section("model") if stored else read_older_files(model, kind.model)
        unknown = self._named.get("unk_token", Token("")).content
        core.model = build_model(kind, vocabulary, unknown)
        return core

    def _add_tokens(self, added: list[Token], kind: TokenizerClass | None) -> None:
        from tokenizers import AddedToken

        def converted(token: Token) -> Any:
            options = {key: value for key, value in token._asdict().items() if value is not None}
            return AddedToken(**options)

        present = self.core.get_added_tokens_decoder().values()
        known = {token.content for token in (*present, *added)}
        new = [*added, *dict.fromkeys(t for t in self.special_tokens if t.content not in known)]
        named = {token.content for token in self._named.values()}
        new = [token._replace(special=token.special or token.content in named) for token in new]
        if kind and kind.resets_special_tokens:
            new += [Token(token.content) for token in self.special_tokens]
        self.core.add_tokens([converted(token) for token in new])

    def _set_templates(self, kind: TokenizerClass | None) -> None:
        """The templates put special tokens around a text or a pair."""
        from tokenizers.processors import TemplateProcessing

        templates = kind.templates if kind else None
        if kind and kind.keeps_stored_templates and self.core.post_processor is not None:
            templates = None
        adds = [self.settings.optional_flag(f"add_{role}_token") for role in ("bos", "eos")]
        if (not templates or templates[0] == "A") and adds != [None, None]:
            roles = ["bos"] * bool(adds[0]) + ["A"] + ["eos"] * bool(adds[1])
            single = " ".join(r for r in roles if r == "A" or f"{r}_token" in self._named)
            templates = (single, f"{single} {single.replace('A', 'B').replace(' ', ':1 ')}:1")
        if not templates:
            if self.core.post_processor is not None:
                failures.check_post_processor(json.loads(self.core.post_processor.__getstate__()))
            return
        ids = {}
        for role in ("bos", "eos", "cls", "sep"):
            if role in templates[0]:
                key = f"{role}_token"
                if key not in self._named or not self._named[key].content:
                    raise self.settings.holding(key).wrong(key, "a token, which each text gets")
                ids[role] = self.core.token_to_id(self._named[key].content)
        single, pair = (template.replace("A", "$A").replace("B", "$B") for template in templates)
        self.core.post_processor = TemplateProcessing(single, pair, list(ids.items()))

    def _refuse_unsupported(self, name: str, stored: Config) -> None:
        def refuse(key: str, allowed: str) -> ModelError:
            return self.settings.holding(key).wrong(key, allowed)

        files = self.settings.holding("fast_tokenizer_files").texts("fast_tokenizer_files")
        if set(files) - {"tokenizer.json"}:
            raise refuse("fast_tokenizer_files", "absent: samebits reads only tokenizer.json")
        words = stored.get("pre_tokenizer")
        # transformers mends only Mistral's large vocabulary, with a pattern that tells cases apart.
        is_unmended = self.core.get_vocab_size(False) > 100_000 and "p{Lu}" not in str(words)
        if self.settings.flag("fix_mistral_regex") and is_unmended:
            raise refuse("fix_mistral_regex", "false, unless tokenizer.json has the mended pattern")
        if name == GENERIC or name in CLASSES:
            return
        # Another class may build other stages from these keys than those of tokenizer.json.
        normalizer = self.core.normalizer
        found = {"do_lower_case": normalizer is not None and "a" in normalizer.normalize_str("A")}
        for step in failures.steps(words, "ByteLevel"):
            found["add_prefix_space"] = step["add_prefix_space"]
        for key, value in found.items():
            if self.settings.optional_flag(key) not in (None, value):
                reason = f"as in tokenizer.json: samebits does not rebuild a {name}Tokenizer"
                raise refuse(key, f"{json.dumps(value)}, {reason}")

    def _lowercase_first(self) -> None:
        from tokenizers import normalizers

        current = self.core.normalizer
        is_sequence = isinstance(current, normalizers.Sequence)
        steps = list(current) if is_sequence else [current] * (current is not None)
        if not any(isinstance(step, normalizers.Lowercase) for step in steps):
            self.core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def load_tokenizer(model: Model) -> Any:
    """A tokenizers.Tokenizer that neither pads nor truncates."""
    return LoadedTokenizer(model).core
