"""The prompts that a sentence-transformers model puts before its texts."""

from samebits._base.arrays import as_text
from samebits._base.errors import InvalidValueError, log
from samebits.models.model import Model
from samebits.tasks.modules import pipeline_config

# sentence-transformers gives every model these prompts, empty unless the model fills them.
_IMPLIED = ("query", "document")


class Prompts:
    def __init__(self, model: Model) -> None:
        self._config = pipeline_config(model)
        stated = self._config.section("prompts")
        self._prompts = {name: stated.text(name) for name in stated}
        self._default = self._config.text("default_prompt_name")
        self._has_noted = False

    def choose(self, prompt: str | None, name: str | None) -> str:
        """The caller's prompt, or the one that it names, or else the model's default."""
        if prompt is not None:
            if name is not None:
                raise InvalidValueError("give prompt or prompt_name, not both")
            return as_text(prompt, "prompt")
        known = ", ".join(self._prompts) or "none"
        if name is not None and as_text(name, "prompt_name"):
            if name not in self._prompts:
                raise InvalidValueError(
                    f"the model has no prompt named {name!r}; it has {known} "
                    "(--prompt or prompt= gives the text itself)"
                )
            return self._prompts[name]
        if self._default:
            if self._default not in (*self._prompts, *_IMPLIED):
                raise self._config.wrong("default_prompt_name", f"one of its prompts ({known})")
            return self._prompts.get(self._default, "")
        unused = [key for key, text in self._prompts.items() if text]
        if unused and not self._has_noted:
            self._has_noted = True
            log.warning(
                "using none of the model's prompts: %s (--prompt-name or prompt_name= takes one)",
                ", ".join(unused),
            )
        return ""
