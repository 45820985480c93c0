from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.calls import COMPLETIONS, TIERS, complete, scripted_server
from tierserve.api.operations.prometheus import Registry

BY_TIER = (
    "requests_total prompt_tokens_total cached_prompt_tokens_total generation_tokens_total budgets_total "
    "time_to_first_token_seconds_count time_per_output_token_seconds_count request_duration_seconds_count "
    "degraded_tokens_total tier_requests_running draft_tokens_total accepted_draft_tokens_total"
)
SINGLE = "requests_running requests_waiting kv_cache_usage_ratio steps_total mixed_tier_steps_total"


def test_our_exposition_reads_like_the_librarys():
    labels = {"model": 'a "b"\\\nc'}
    ours, theirs = Registry(), CollectorRegistry()
    ours.counters("things_total", "Things.", [labels])[0].value += 3
    Counter("things_total", "Things.", labels, registry=theirs).labels(**labels).inc(3)
    [histogram] = ours.histograms("wait_seconds", "Waits.", [labels], [0.5, 1])
    twin = Histogram("wait_seconds", "Waits.", labels, registry=theirs, buckets=[0.5, 1]).labels(**labels)
    for value in (0, 0.5, 0.75, 1, 9):
        histogram.observe(value)
        twin.observe(value)

    def parsed(text):
        families = [family for family in text_string_to_metric_families(text) if "_created" not in family.name]
        return [
            (
                family.type,
                family.documentation,
                {str(sorted(s.labels.items())) + s.name: s.value for s in family.samples},
            )
            for family in families
        ]

    assert parsed(ours.render()) == parsed(generate_latest(theirs).decode())


def test_every_series_starts_at_zero_and_requests_add_none():
    with scripted_server() as server:
        start = server.samples()
        assert {sample.name for sample in start if sample.value} == {
            "tierserve_info",
            "tierserve_ready",
            "process_start_time_seconds",
        }
        for name in BY_TIER.split():
            assert {sample.labels["tier"] for sample in start if sample.name == f"tierserve_{name}"} == set(TIERS)
        for name in SINGLE.split():
            assert [sample.labels for sample in start if sample.name == f"tierserve_{name}"] == [{}]

        for number in range(200):
            server.http.get(f"/unknown/{number}")
            server.http.post(COMPLETIONS, json={"model": f"model-{number}"})
        complete(server, tier="low")
        assert [sample[:2] for sample in server.samples()] == [sample[:2] for sample in start]
        assert server.metric("http_errors_total", status="404") == 400


def test_counters_equal_the_clients_totals(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "requests_total", "request_duration_seconds_count"]
    before = [server.metric(name, tier="extra") for name in names]
    usage = complete(server, prompt=["one", "three"], n=3, tier="extra", stop=list("aeiou"), max_tokens=40)["usage"]
    added = [server.metric(name, tier="extra") - old for name, old in zip(names, before, strict=True)]
    assert added == [usage["prompt_tokens"], usage["completion_tokens"], 6, 6]
    assert server.metric("steps_total") > 0
