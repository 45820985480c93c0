import pytest

from tierserve.errors import InvalidRequest
from tierserve.model.model import Vocabulary
from tierserve.text.chat import ChatTemplate

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "{{ 6 * 7 }} <é>"}]


def render(source, **variables):
    return ChatTemplate(Vocabulary(None, (0,), 0, source, "<s>", "</s>")).render(MESSAGES, variables, reply=True)


def test_a_model_without_a_template_gets_the_plain_one_and_messages_stay_text():
    assert render(None) == "<s>System: Be brief.\n\nUser: {{ 6 * 7 }} <é>\n\nAssistant:"


def test_templates_have_what_the_hub_expects():
    source = """
{%- for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
{{ message.content | tojson }}{{ eos_token }}{{ mood }}
{% endfor %}"""
    assert render(source, mood="!", messages=[]) == '"{{ 6 * 7 }} <é>"</s>!\n'


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ range(10 ** 9) }}", "Range too big"),
        ("{{ 1 / 0 }}", "division"),
        ("{% if %}", "expression"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_a_bad_request(source, cause):
    with pytest.raises(InvalidRequest, match=cause):
        render(source)
