"""The requests' bodies. A parameter that is not here is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

MOST_CHOICES = 256
MOST_TEXTS = 2048

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Texts = Annotated[list[str], Field(min_length=1, max_length=MOST_TEXTS)]
Tokens = Annotated[list[int], Field(min_length=1)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null for what they leave out."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class ModelBody(Body):
    model: str | None = Field(None, description="May be left out if only one model could serve.")
    user: str | None = Field(None, description="A label for the caller; it changes nothing.")


class StreamOptions(Body):
    include_usage: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = Field(True, description="A schema is always enforced.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class GenerationBody(ModelBody):
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, ge=-1, description="0 and -1 mean no limit.")
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], float] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] = []
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    regex: str | None = None


class CompletionBody(GenerationBody):
    prompt: str | Texts | Tokens | Annotated[list[Tokens], Field(min_length=1)]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: Literal[1] = 1


class TextPart(Body):
    type: Literal["text"]
    text: str


class Function(Body):
    name: str
    arguments: str


class Call(Body):
    id: str = ""
    index: int = 0
    type: Literal["function"] = "function"
    function: Function


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []


class ToolFunction(Body):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="The parameters are always enforced.")


class Tool(Body):
    type: Literal["function"]
    function: ToolFunction


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=10_000)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    store: Literal[False] = False


class TextsBody(ModelBody):
    truncate: bool = Field(
        False, description="Cuts a text that is too long, and does not refuse it."
    )


class EmbeddingBody(TextsBody):
    input: str | Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None


class Document(Body):
    text: str


class RerankBody(TextsBody):
    query: str
    documents: list[str | Document] = Field(min_length=1, max_length=MOST_TEXTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
