"""What recent requests say about the ones to come."""

from math import exp

MEMORY = 4.0  # seconds
CALM = 1.0  # seconds of imagined quiet, so that one arrival is not a trend
SURGE_MEMORY = 0.3  # seconds
COINCIDENCE = 1.5  # this many arrivals in that time are chance; more are a surge
LEARNING_RATE = 0.05
WARINESS_STEP, MOST_WARINESS, WARINESS_MEMORY = 0.02, 0.3, 60.0  # of strain, and seconds


class Traffic:
    """Counts only the arrivals that met a running request, per second in which one ran.

    Those are what will delay a request. A client that waits for each answer before it sends the next
    keeps the server busy, but delays nobody.
    """

    def __init__(self) -> None:
        self.answer_length = 32.0  # of requests that may stop early
        self.correction = 1.0  # real latency over forecast
        self.wariness = 0.0  # further room that a promise needs, since some were lately broken or nearly so
        self._prompts = self._answers = self._arrivals = self._surge = self._busy = self._updated = 0.0

    def advance(self, now: float, busy: bool) -> None:
        kept = exp((self._updated - now) / MEMORY)
        self._prompts *= kept
        self._answers *= kept
        self._arrivals *= kept
        self._surge *= exp((self._updated - now) / SURGE_MEMORY)
        self.wariness *= exp((self._updated - now) / WARINESS_MEMORY)
        self._busy = self._busy * kept + busy * MEMORY * (1 - kept)
        self._updated = now

    def arrived(self, prompt_tokens: int, answer_tokens: int) -> None:
        self._prompts += prompt_tokens
        self._answers += answer_tokens
        self._arrivals += 1
        self._surge += 1

    def rates(self) -> tuple[float, float]:
        """Prompt tokens and answer tokens a second."""
        surging = (self._surge - COINCIDENCE) / SURGE_MEMORY / max(self._arrivals, 1)
        per_second = max(1 / (self._busy + CALM), surging)
        return self._prompts * per_second, self._answers * per_second

    def learn_close_call(self) -> None:
        self.wariness = min(self.wariness + WARINESS_STEP, MOST_WARINESS)

    def learn_length(self, tokens: int) -> None:
        self.answer_length += LEARNING_RATE * (tokens - self.answer_length)

    def learn_latency(self, real_over_forecast: float) -> None:
        """Tracks the median, which a few stalled requests cannot move."""
        self.correction *= 1 + LEARNING_RATE / 3 * (1 if real_over_forecast > self.correction else -1)
