import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.tokens import Tokens
from tests import tiny
from training.policy import decoding
from training.policy.chat import Chat
from training.policy.decoding import Cursor, Decoding, draw
from training.policy.grammar import Logits, allowed_tokens, log_probabilities, only_token

SEEDED = settings(derandomize=True, deadline=None, max_examples=40)
CHAT = Chat(tiny.tokenizer())


def mask_of(tokens):
    return np.packbits(np.isin(np.arange(96), list(tokens)), bitorder="little").tobytes()


@SEEDED
@given(st.lists(st.sampled_from(["the disk", " ", "é", "日本語", "🙂", "</bash>", "\n", "<|im_start|>"]), max_size=40))
def test_a_growing_reply_reads_as_if_decoded_whole_at_every_token(pieces):
    ids, texts = CHAT.encode("".join(pieces)), []
    cursor = Cursor(Decoding(CHAT, lambda text: False, on_text=texts.append), Tokens((20, 21)), 0, 1000)
    for token in ids:
        cursor.choose(token, 0, 0)
    assert texts == [CHAT.decode(ids[: end + 1]) for end in range(len(ids))]


@SEEDED
@given(st.lists(st.sets(st.integers(0, 89), min_size=1, max_size=4), min_size=1, max_size=4))
def test_masks_ban_the_same_tokens_in_a_whole_vocabulary_and_in_a_part_of_it(allowed):
    masks, values = [mask_of(tokens) for tokens in allowed], torch.linspace(-3, 3, 90).expand(len(allowed), -1)
    assert [only_token(mask) for mask in masks] == [min(tokens) if len(tokens) == 1 else None for tokens in allowed]
    whole = log_probabilities(Logits(values), masks, 0.5)
    assert [set(row.isfinite().nonzero()[:, 0].tolist()) for row in whole] == allowed
    tokens = allowed_tokens(masks, 90)
    assert tokens.tolist() == sorted(set().union(*allowed))
    torch.testing.assert_close(log_probabilities(Logits(values[:, tokens], tokens), masks, 0.5), whole[:, tokens])
    assert log_probabilities(Logits(values[:1].expand(2, -1)), [masks[0], None], 1)[1].isfinite().all()


def test_a_draw_at_the_very_end_of_the_distribution_still_takes_an_allowed_token(monkeypatch):
    monkeypatch.setattr(decoding, "key_of", lambda *parts: 2**63 - 1)
    cursor = Cursor(Decoding(CHAT, lambda text: False), Tokens((20,)), 0, 4)
    cursor.allowed = mask_of({30, 40})
    draw([cursor], Logits(torch.arange(90.0)[None]), [0])
    assert cursor.ids == [20, 40]
    assert -1e-3 < cursor.reply().tokens.choices[0].logprob <= 0
