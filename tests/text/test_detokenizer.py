from hypothesis import given, settings
from hypothesis import strategies as st

from tierserve.text.detokenizer import StopChecker, Utf8Decoder

quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)
few_letters = st.text("ab\n", max_size=4)
awkward_bytes = st.lists(st.sampled_from([*"aé日😀".encode(), 0xFF, 0xED, 0xA0]), max_size=3).map(bytes)


@quick
@given(st.lists(awkward_bytes))
def test_pieces_decode_like_the_whole(pieces):
    characters = Utf8Decoder()
    pushed = [characters.push(piece) for piece in pieces]
    whole = b"".join(pieces).decode(errors="replace")
    assert "".join(text for text, _ in pushed) + characters.rest() == whole
    for piece, (_, offset) in zip(pieces, pushed, strict=True):
        if piece.startswith(b"a"):
            assert whole[offset] == "a"


@quick
@given(st.lists(few_letters), st.lists(few_letters.filter(bool), max_size=3))
def test_stops_match_a_search_of_all_the_text_so_far(pieces, strings):
    stops, seen, sent = StopChecker(strings), "", ""
    for piece in pieces:
        seen += piece
        sent += stops.push(piece)
        starts = [seen.index(string) for string in strings if string in seen]
        assert stops.found == bool(starts)
        if starts:
            assert sent == seen[: min(starts)]
            return
        prefixes = [string[:length] for string in strings for length in range(len(string))]
        assert stops.held == max((prefix for prefix in prefixes if seen.endswith(prefix)), key=len, default="")
        assert sent + stops.held == seen


def test_a_stop_that_ended_while_unarmed_is_not_found_later():
    stops = StopChecker(["ab", "abab!"])
    assert stops.push("ab", armed=False) + stops.push("c") == "abc"
    assert not stops.found
