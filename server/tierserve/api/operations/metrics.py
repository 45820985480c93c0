"""The server's metrics. Every series exists from start-up, and no label takes a value from a request."""

import time
from collections.abc import Iterable
from itertools import permutations, product
from typing import Literal, TypeVar, get_args

from tierserve import __version__
from tierserve.api.operations.prometheus import Registry
from tierserve.engine.protocol import Description, Update
from tierserve.serving.tiers import RoutingReason
from tierserve.text.answer import Answer

Outcome = Literal["completed", "truncated", "aborted", "rejected", "queue_full", "shed", "error"]
Key = TypeVar("Key")
Series = TypeVar("Series")

ERROR_STATUSES = (400, 401, 404, 405, 408, 413, 415, 429, 500, 503)

# OpenTelemetry's advised bounds for generative servers, with a few more at the fast end for GPUs and small models.
FIRST_TOKEN_BOUNDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
PER_TOKEN_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
DURATION_BOUNDS = tuple(0.01 * 2**doubling for doubling in range(14))
DIVERGENCE_BOUNDS = (0.01, 0.03, 0.1, 0.3, 1, 3)


def _keyed(keys: Iterable[Key], series: list[Series]) -> dict[Key, Series]:
    return dict(zip(keys, series, strict=True))


class Metrics:
    def __init__(self, model: Description, name: str) -> None:
        self.registry = registry = Registry()
        counters, gauges, histograms = registry.counters, registry.gauges, registry.histograms
        names = [tier.name for tier in model.lineup.tiers]
        tiers = range(len(names))
        by_tier = [{"tier": tier} for tier in names]

        info = {"model": name, "revision": model.revision, "version": __version__}
        info |= {"backend": model.backend, "dtype": model.dtype}
        gauges("tierserve_info", "What is being served.", [info])[0].value = 1
        gauges("process_start_time_seconds", "When the server began to serve, in Unix time.")[0].value = time.time()
        [self.ready] = gauges("tierserve_ready", "1 while the server takes work, 0 while it drains.")
        [self.dropped_log_lines] = counters(
            "tierserve_dropped_log_lines_total", "Lines of output that were dropped because nothing read them."
        )

        ends = list(product(tiers, get_args(RoutingReason), get_args(Outcome)))
        labels = [{"tier": names[tier], "reason": reason, "outcome": outcome} for tier, reason, outcome in ends]
        self._requests = _keyed(
            ends, counters("tierserve_requests_total", "Choices, by the tier they ended on.", labels)
        )
        results = list(product(tiers, ("met", "missed", "rejected")))
        labels = [{"tier": names[tier], "outcome": outcome} for tier, outcome in results]
        self._budgets = _keyed(results, counters("tierserve_budgets_total", "Choices that had a budget.", labels))
        labels = [{"status": str(status)} for status in ERROR_STATUSES]
        self.errors = _keyed(ERROR_STATUSES, counters("tierserve_http_errors_total", "Error responses.", labels))

        self._prompt = counters("tierserve_prompt_tokens_total", "Prompt tokens, cached ones included.", by_tier)
        self._cached = counters(
            "tierserve_cached_prompt_tokens_total", "Prompt tokens that the prefix cache served.", by_tier
        )
        self.generated = counters("tierserve_generation_tokens_total", "Tokens written.", by_tier)
        self.degraded = counters(
            "tierserve_degraded_tokens_total", "Tokens written below an idle server's tier.", by_tier
        )
        self._not_finite = counters(
            "tierserve_non_finite_logits_total", "Choices that failed on NaN or infinite logits.", by_tier
        )
        self._drafted = counters(
            "tierserve_draft_tokens_total", "Tokens drafted by a lower tier or from the request's own text.", by_tier
        )
        self._accepted = counters(
            "tierserve_accepted_draft_tokens_total", "Drafted tokens that the tier accepted.", by_tier
        )

        moves = list(permutations(tiers, 2))
        labels = [{"from_tier": names[old], "to_tier": names[new]} for old, new in moves]
        self._moves = _keyed(moves, counters("tierserve_tier_changes_total", "Changes of tier in mid-request.", labels))
        pairs = [(tier, lower) for tier, lower in moves if lower < tier]
        labels = [{"tier": names[tier], "lower_tier": names[lower]} for tier, lower in pairs]
        about = "KL divergence from the serving tier's distribution to a lower tier's, on a sample of live tokens."
        self._divergence = _keyed(pairs, histograms("tierserve_tier_divergence_nats", about, labels, DIVERGENCE_BOUNDS))

        self._queued = histograms(
            "tierserve_queue_time_seconds", "Arrival to leaving the queue.", by_tier, FIRST_TOKEN_BOUNDS
        )
        self._first = histograms(
            "tierserve_time_to_first_token_seconds", "Arrival to first token.", by_tier, FIRST_TOKEN_BOUNDS
        )
        self._pace = histograms(
            "tierserve_time_per_output_token_seconds", "A choice's mean pace.", by_tier, PER_TOKEN_BOUNDS
        )
        self._duration = histograms(
            "tierserve_request_duration_seconds", "Arrival to last token.", by_tier, DURATION_BOUNDS
        )

        self._tier_running = gauges("tierserve_tier_requests_running", "Choices being computed, by tier.", by_tier)
        [self._running] = gauges("tierserve_requests_running", "Choices being computed.")
        [self._waiting] = gauges("tierserve_requests_waiting", "Choices in the queue.")
        [self._kv_usage] = gauges("tierserve_kv_cache_usage_ratio", "The share of KV pages that requests hold.")
        [self._steps] = counters("tierserve_steps_total", "Forward passes.")
        [self._mixed_steps] = counters(
            "tierserve_mixed_tier_steps_total", "Forward passes that held two tiers or more."
        )

    def record_update(self, update: Update) -> None:
        """Records all but tokens and outcomes. The dispatcher counts those, and only for answers that are open."""
        load, report = update.load, update.report
        for gauge, running in zip(self._tier_running, load.running, strict=True):
            gauge.value = running
        self._running.value, self._waiting.value, self._kv_usage.value = sum(load.running), load.waiting, load.kv_usage
        self._steps.value += report.steps
        self._mixed_steps.value += report.mixed_steps
        for ending in report.endings:
            self._not_finite[ending.tier].value += ending.not_finite
        for move in report.moves:
            self._moves[move].value += 1
        for tier, drafted, accepted in report.drafts:
            self._drafted[tier].value += drafted
            self._accepted[tier].value += accepted
        for tier, lower, nats in report.divergences:
            self._divergence[tier, lower].observe(max(nats, 0))

    def record_prompt(self, answer: Answer) -> None:
        prompt, cached = answer.usage
        self._prompt[answer.tier].value += prompt
        self._cached[answer.tier].value += cached

    def record_end(self, answer: Answer, reason: RoutingReason, outcome: Outcome) -> None:
        tier, answered = answer.tier, outcome in ("completed", "truncated")
        self._requests[tier, reason, outcome].value += 1
        if answer.request.budget and outcome != "aborted":
            turned_away = outcome in ("rejected", "queue_full")
            result = "rejected" if turned_away else "met" if answered and answer.budget_met else "missed"
            self._budgets[tier, result].value += 1
        if answer.prefill:
            self._queued[tier].observe(answer.prefill.started - answer.request.arrival)
        elif answered:  # it reached its deadline in the queue, but its usage still counts the prompt
            self.record_prompt(answer)
        if answer.ids:
            self._first[tier].observe(answer.time_to_first_token)
        if answered:
            self._duration[tier].observe(answer.elapsed)
            if len(answer.ids) > 1:
                self._pace[tier].observe((answer.elapsed - answer.time_to_first_token) / (len(answer.ids) - 1))
