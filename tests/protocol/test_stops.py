import random

from stoker.protocol.stops import StopScanner


def test_only_a_tail_that_could_match_is_held_back():
    scanner = StopScanner(["END!"])
    assert [scanner.feed(chunk) for chunk in (b"go E", b"N", b"E", b"ND! x")] == [b"go ", b"", b"EN", b""]
    assert scanner.match == "END!"


def test_the_held_tail_is_flushed_at_the_end():
    scanner = StopScanner(["END!"])
    assert (scanner.feed(b"the EN"), scanner.flush(), scanner.match) == (b"the ", b"EN", None)


def test_empty_stops_are_ignored():
    scanner = StopScanner([""])
    assert (scanner.feed(b"text"), scanner.match) == (b"text", None)


def test_a_match_does_not_stop_the_stream_unless_armed():
    scanner = StopScanner(["aa"])
    assert scanner.feed(b"xaa", armed=False) == b"xa"
    assert (scanner.feed(b"a"), scanner.match) == (b"", "aa")


def test_scanning_agrees_with_searching_the_whole_text():
    rng = random.Random(0)

    def word(max_length):
        return "".join(rng.choices("aabé", k=rng.randint(1, max_length)))

    for _ in range(3000):
        stops = [word(6) for _ in range(rng.randint(1, 3))]
        scanner = StopScanner(stops)
        text = ""
        shown = b""
        while scanner.match is None and len(text) < 30:
            chunk = word(4)
            text += chunk
            shown += scanner.feed(chunk.encode())
            found = [(text.find(stop), stop) for stop in stops if stop in text]
            held_from = next(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in stops))
            cut, match = min(found, default=(held_from, None))
            assert (shown.decode(), scanner.match) == (text[:cut], match)


def test_a_long_near_match_is_held_and_then_released():
    scanner = StopScanner(["a" * 50_000 + "b"])
    assert sum(len(scanner.feed(b"a")) for _ in range(60_000)) == 10_000
    assert len(scanner.feed(b"c")) == 50_001


def test_scanners_that_share_their_tables_match_independently():
    first = StopScanner(["aab"])
    second = first.for_another_stream()
    assert (first.feed(b"aa"), second.feed(b"b"), second.feed(b"aaa")) == (b"", b"b", b"a")
    assert (first.feed(b"b"), first.match, second.match) == (b"", "aab", None)
