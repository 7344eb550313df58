"""The model that fills the roles which were not given one: judge, user, simulator and proposer."""

from langchain_core.language_models import BaseChatModel

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.errors import UsageError

ModelLike = BaseChatModel | str
"""A chat model, or its `provider:name`."""


class Assistant:
    """`Multiverse(assistant=...)`, which may be none. It builds each model that is given by name once."""

    def __init__(self, given: ModelLike | None = None) -> None:
        if given is not None and not (isinstance(given, str) or hasattr(given, "invoke")):
            raise UsageError(f"assistant takes a chat model or its 'provider:name', not {type(given).__name__}.")
        self.given = given
        self._built: dict[str, BaseChatModel] = {}

    def __bool__(self) -> bool:
        return self.given is not None

    def __reduce__(self) -> tuple[type["Assistant"], tuple[ModelLike | None]]:
        return Assistant, (self.given,)

    def model(self, role: str, own: ModelLike | None = None) -> BaseChatModel:
        """The role's own model, or else the assistant."""
        chosen = self.given if own is None else own
        if chosen is None:
            raise UsageError(Advice(f"The {role} needs a model. Name one with ", way_out("assistant"), "."))
        if not isinstance(chosen, str):
            return chosen
        if chosen not in self._built:
            try:
                self._built[chosen] = chat_model(chosen)
            except Exception as error:
                raise UsageError(f"The {role}'s model {chosen!r} cannot be set up: {error}") from error
        return self._built[chosen]


def chat_model(given: ModelLike) -> BaseChatModel:
    """The model itself, or the one that LangChain builds for its `provider:name`."""
    if not isinstance(given, str):
        return given
    from langchain.chat_models import init_chat_model

    return init_chat_model(given)
