"""What an architecture provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.layers import Value


class Architecture(ABC):
    """Is made from config.json alone, so a wrong setting is refused before any download."""

    # What the family's class in transformers takes for a key that config.json lacks.
    DEFAULTS: ClassVar[Mapping[str, Any]]

    @classmethod
    def completed(cls, config: Config) -> Config:
        return Config({**cls.DEFAULTS, **config}, config.file)

    @abstractmethod
    def __init__(self, config: Config) -> None:
        """Takes the completed configuration."""

    @abstractmethod
    def hidden_states(self, net: DecoderLayers) -> Value:
        """Adds every layer up to the last norm."""
