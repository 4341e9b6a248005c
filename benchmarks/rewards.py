"""Reward functions in TRL's form, for a table that has prompts and no answers."""

from functools import cache

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def _text(completion):
    return completion if isinstance(completion, str) else completion[-1]["content"]


def length(completions, **columns):
    return [-abs(50 - len(_text(completion))) for completion in completions]


@cache
def _classifier():
    from transformers import pipeline

    return pipeline("text-classification", SENTIMENT_MODEL, top_k=None, truncation=True)


def sentiment(completions, **columns):
    labelled = _classifier()([_text(completion) for completion in completions])
    return [next(one["score"] for one in labels if one["label"] == "POSITIVE") for labels in labelled]
