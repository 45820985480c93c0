"""Options that are each valid, drawn together at random."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.api.calls import CHAT, COMPLETIONS, HELLO, error, events, strict_json

COMMON = {
    "tier": ["low", "high", "auto"],
    "latency_budget_ms": [86_400_000],
    "priority": [-5, 3],
    "n": [2],
    "max_tokens": [0, 1, 30],
    "min_tokens": [1],
    "temperature": [0, 2e-6, 2],
    "top_p": [2e-6, 0.5],
    "top_k": [-1, 3, 10**18],
    "min_p": [1e-300, 0.2],
    "presence_penalty": [-2, 2],
    "frequency_penalty": [-2, 2],
    "repetition_penalty": [0.001, 1000],
    "logit_bias": [{"256": 100}, {"226": 8, "130": 8}, dict.fromkeys(map(str, range(272)), -100)],
    "stop": ["e", ["\ufffd", "ab", "="]],
    "stop_token_ids": [[65, 271], list(range(272))],
    "ignore_eos": [True],
    "include_stop_str_in_output": [True],
    "skip_special_tokens": [False],
    "tier_logprobs": [True],
    "return_token_ids": [True],
    "truncate_prompt_tokens": [-1, 1],
    "response_format": [{"type": "json_object"}, {"type": "text"}],
    "stream_options": [{"include_usage": True}, {"continuous_usage_stats": True}],
}
OWN = {
    COMPLETIONS: {"prompt": ["é", ["a", ""], [[271, 0], [256]]], "echo": [True], "logprobs": [0, 20]},
    CHAT: {"logprobs": [True], "add_generation_prompt": [False]},
}


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"]


def test_no_combination_fails_and_streams_agree_with_whole_replies(server):
    def served(seed):
        draw = random.Random(seed)
        route = draw.choice([COMPLETIONS, CHAT])
        body = {"messages": HELLO, "seed": seed, "max_tokens": 12}
        body |= {name: draw.choice(values) for name, values in (COMMON | OWN[route]).items() if draw.random() < 0.3}
        whole, streamed = (server.http.post(route, json=body | {"stream": stream}) for stream in (False, True))
        if whole.status_code != 200:
            assert error(whole, 400) == error(streamed, 400), body
            return False
        chunks = [choice for event in events(streamed.text) for choice in event["choices"]]
        for choice in strict_json(whole.text)["choices"]:
            own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
            assert "".join(map(text_of, own)) == text_of(choice), body
            assert own[-1]["finish_reason"] == choice["finish_reason"], body
        return True

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(served, range(150))) > 100
