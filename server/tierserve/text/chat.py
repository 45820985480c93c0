"""From a conversation to a prompt, by the model's chat template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tierserve.errors import InvalidRequest
from tierserve.model.model import Vocabulary

PLAIN_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLAIN_STOP = "\nUser:"  # a base model would go on to write the other side's turn


class ChatTemplate:
    """A checkpoint's template is a stranger's code, so it runs in Jinja's sandbox."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.source = vocabulary.chat_template or PLAIN_TEMPLATE
        self.stops = [] if vocabulary.chat_template else [PLAIN_STOP]
        self._tokens = {"bos_token": vocabulary.bos_token or "", "eos_token": vocabulary.eos_token or ""}

    def render(self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, Any], *, reply: bool) -> str:
        """With `reply`, the prompt ends where the assistant's turn begins."""
        try:
            return self._template.render(
                {**variables, **self._tokens, "messages": messages, "add_generation_prompt": reply}
            )
        except Exception as error:  # a template can raise whatever its expressions can
            message = f"The model's chat template cannot render these messages: {str(error)[:200]}"
            raise InvalidRequest(message, "messages") from error

    @cached_property
    def _template(self) -> Template:
        """Has the settings and helpers that templates on the Hugging Face Hub are written for."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return sandbox.from_string(self.source)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
