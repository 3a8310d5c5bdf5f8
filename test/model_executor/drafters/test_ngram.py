import random
import tracemalloc

from msgspec.structs import replace
from support.speculation import Engine, totals
from support.workers import random_tokens

from ledgerserve.model_executor.drafters.ngram import RecentAnswers, longest_match
from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.protocol.sampling import Sampling, pack_biases

WORK = SequenceRequest(
    tokens=random_tokens(20), max_new_tokens=60, sampling=Sampling(temperature=5.0, seed=1), cache_salt="a"
)


def test_the_latest_of_the_longest_matches_is_continued():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("\0a\ud800\U0003ffff"[: rng.randint(2, 4)], k=rng.randint(1, 200)))
        matches = [
            (length, end)
            for length in (2, 3, 5, 8, 16, 32)
            for end in range(length, len(text))
            if text[end - length : end] == text[-length:]
        ]
        length, end = max(matches, default=(0, len(text)))
        assert longest_match(text[-32:], text, 4) == (length, text[end : end + 4])


def test_a_loop_is_proposed_beyond_the_end_of_the_text(target):
    looping = replace(
        WORK, tokens=[5, 9, 9, 9], max_new_tokens=20, sampling=Sampling(logit_bias=pack_biases({9: 100.0}))
    )
    [reply] = Engine(target, "NGRAM", steps=8).serve(looping)
    assert reply.proposals[5] == [9] * 8 and reply.finished.acceptance.rows == 2


def test_an_answer_is_proposed_again_only_under_its_own_salt(target):
    engine = Engine(target, "NGRAM", steps=8, disable_radix_cache=True)
    first, stranger, again = (engine.serve(replace(WORK, cache_salt=salt)) for salt in ("a", "b", "a"))
    assert first == stranger == again
    assert stranger[0].proposals == first[0].proposals and totals(first)[1] < 5
    assert totals(again)[1] >= 50


def test_answers_take_bounded_memory_under_any_salts():
    rng, answers = random.Random(0), RecentAnswers(capacity=2000)
    tracemalloc.start()
    for turn in range(150):
        text = "".join(map(chr, rng.choices(range(100_000), k=rng.choice([4, 5, 300]))))
        answers.add(rng.choice(["", str(turn), f"{turn}" * 1000]) if turn else "first", text)
        answers.add("often", text)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2000 * 200
    assert answers.match("often", text[:3], 1).sequel == text[3] and not answers.match("other", text[:3], 1).length
