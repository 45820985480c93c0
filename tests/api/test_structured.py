import json

import psutil
import pytest

from tests.api.calls import CHAT, COMPLETIONS, HELLO, TIERS, choice, complete, error
from tests.engine.driving import Transcript, make_engine, move, request
from tests.serving import SHELL
from tests.text.runaways import slow_schema
from tierserve.engine.grammar import GrammarError, Grammars
from tierserve.model.tokenization.vocabulary import read_vocabulary
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.messages import Sampling
from tierserve.text import grammars

PET = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^[a-z]{2,6}$"}, "legs": {"enum": [2, 4]}},
    "required": ["name", "legs"],
    "additionalProperties": False,
}


def compiled(schema):
    return grammars.GrammarCompiler(read_vocabulary(SHELL), 272).grammar(grammars.AnswerFormat("json", schema))


def of_schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": definition}}


@pytest.mark.parametrize("tier", TIERS)
def test_random_weights_write_what_the_schema_says(server, tier):
    response = complete(server, CHAT, messages=HELLO, tier=tier, n=3, temperature=2, response_format=of_schema(PET))
    for answer in response["choices"]:
        pet = json.loads(answer["message"]["content"])
        assert list(pet) == ["name", "legs"] and pet["name"].islower() and pet["legs"] in (2, 4)
        assert answer["finish_reason"] == "stop"


def test_a_schema_holds_across_a_change_of_tier():
    engine = make_engine()
    grammar = compiled(PET)
    fields = {"min_tier": 0, "budget": Budget(total=1000), "stop_ids": frozenset([256])}
    pet = request(b"The pet: ", 4, max_tokens=60, sampling=Sampling(grammar=grammar), **fields)
    engine.submit([pet])
    transcript = Transcript(engine)
    for _ in range(5):
        transcript.step()
    move(engine, pet, 0)
    [answer] = transcript.finish([pet])
    assert answer.tokens[0].tier > answer.tokens[-1].tier
    assert list(json.loads(bytes(answer.ids[:-1]))) == ["name", "legs"]


def test_json_object(server):
    eager_to_close = {str(ord("}")): 100}
    assert choice(server, response_format={"type": "json_object"}, logit_bias=eager_to_close)["text"] == "{}"


@pytest.mark.parametrize(
    "form",
    [
        {"type": "yaml"},
        {"type": "json_schema"},
        of_schema({"type": "wombat"}),
        of_schema({"$ref": "#/nowhere"}),
        of_schema({"type": "string", "pattern": "("}),
        of_schema({"type": "integer", "minimum": 2, "maximum": 1}),
        of_schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
        of_schema({"enum": [f"{number:>99}" for number in range(2000)]}),
        of_schema({"$defs": {"a": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}),
    ],
    ids=lambda form: str(form)[-60:],
)
def test_a_bad_schema_is_a_400_before_any_event(server, form):
    response = server.http.post(COMPLETIONS, json={"response_format": form, "stream": True})
    assert error(response, 400)["param"] == "response_format"
    assert complete(server, max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(("links", "depth"), [(3000, 0), (1500, 1), (90, 50)])
def test_a_long_chain_of_references_overflows_no_stack(server, links, depth):
    definitions = {str(links): {"type": "null"}}
    for link in range(links):
        definitions[str(link)] = {"$ref": f"#/$defs/{link + 1}"}
        for _ in range(depth):
            definitions[str(link)] = {"items": definitions[str(link)]}
    form = of_schema({"$defs": definitions, "$ref": "#/$defs/0"})
    response = server.http.post(COMPLETIONS, json={"response_format": form, "max_tokens": 2})
    assert response.is_success or "limit" not in error(response, 400)["message"]  # it may be found too slow
    assert server.http.get("/ready").is_success


@pytest.mark.timeout(120)
def test_a_slow_schema_is_refused_and_costs_the_server_little(server):
    assert choice(server, response_format=of_schema(PET))["text"]
    process = psutil.Process(server.process.pid)
    cpu, memory = sum(process.cpu_times()[:2]), process.memory_info().rss
    response = server.http.post(COMPLETIONS, json={"response_format": of_schema(slow_schema("a"))})
    assert "to compile" in error(response, 400)["message"]
    assert sum(process.cpu_times()[:2]) - cpu < 0.25 and process.memory_info().rss - memory < 50e6
    assert choice(server, response_format=of_schema(PET | {"title": "Another"}))["text"]


def test_a_constraint_refuses_a_token_that_it_did_not_allow_and_harms_no_other():
    grammars = Grammars(read_vocabulary(SHELL), 272)
    broken, sound = (grammars.start('start: "ab"') for _ in range(2))
    with pytest.raises(GrammarError):
        broken.accept(ord("b"))
    for token in [*b"ab", 256]:
        allowed = sound.allowed()
        assert (len(allowed), allowed.nonzero()[0].tolist()) == (272, [token])
        sound.accept(token)
