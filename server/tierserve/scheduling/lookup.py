"""N-gram drafting: finds the last few tokens earlier in the text, and proposes what followed them there."""

from weakref import WeakKeyDictionary

from tierserve.scheduling.sequence import Sequence

SHORTEST_MATCH, LONGEST_MATCH = 2, 6  # tokens; a longer match predicts no better


class NgramLookup:
    def __init__(self) -> None:
        # Each sequence's tokens as characters, which `str.rfind` searches far faster than Python could.
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, most: int) -> tuple[int, list[int]]:
        """The length of the longest match, and up to `most` tokens that followed it last time."""
        tokens, text = sequence.tokens, self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, tokens[len(text) :]))
        matched = after = 0
        for length in range(SHORTEST_MATCH, LONGEST_MATCH + 1):
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            matched, after = length, start + length
        # If the continuation reaches the end of the text, it is repeated, as the text is probably looping.
        return matched, (tokens[after : after + most] * most)[:most] if matched else []
