"""The warm-start phase of a run."""

from __future__ import annotations

import logging
from pathlib import Path

from training.job import Job
from training.runs.weights import weights_of
from training.warm_start.signal import needs_no_warm_start, why_no_signal
from training.warm_start.sources import choose, open_source
from training.warm_start.supervise import supervise

_log = logging.getLogger(__name__)

_WORTH_A_TRIAL = 10
"""Steps. A shorter phase is over before a trial of the model would be."""


def warm_start(job: Job) -> bool:
    """Whether the model's weights were changed."""
    config, writer = job.config, job.writer
    source, origin = choose(job.env, config)
    writer.rewind("warm_start")
    writer.begin("warm_start", config.warm_start_steps)
    job.engine.restore(None)
    if source == "adapter":
        job.engine.policy.take_weights(weights_of(Path(str(origin))))
        job.engine.weights_changed()
        return True
    if config.warm_start == "auto" and config.warm_start_steps >= _WORTH_A_TRIAL and needs_no_warm_start(job):
        writer.notice("warm_start_skipped", "The base model already beats random play, so it needs no warm start.")
        return False
    _log.info("Warm start from: %s", f"{source} ({Path(origin).name})" if origin else source)
    return supervise(job, source, open_source(job, source, origin))


def warn_if_no_signal(job: Job) -> None:
    if job.config.steps >= _WORTH_A_TRIAL and (evidence := why_no_signal(job)):
        job.writer.notice(
            "no_signal",
            f"{evidence}, so GRPO will probably learn little. Stop, and try more warm_start_steps, another warm_start "
            "(expert, borrow, explore, an earlier run's adapter, or sft or dpo on a JSONL file), an easier level, or "
            "a larger model.",
        )
