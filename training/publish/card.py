"""The model card, and the report that lies beside it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from training import hub_client, report
from training.publish.snippet import snippet, template_in
from training.publish.weights import Weights
from training.report import markdown, privacy
from training.report.markdown import plain, section
from training.runs import Run, files

_CHARTS = ("fix_rate_comparison", "reward_comparison", "bugs_comparison", "coverage_comparison", "reward_curve")
_NOT_FOR_READERS = ("push_to", "push_public", "pause_space", "report_to", "wandb_project", "wandb_run_name")


def _licence(base: str) -> dict[str, str]:
    """The licence fields of the base model's own card, or none where that cannot be read."""
    try:
        text = Path(base, "README.md").read_text("utf-8") if os.path.isabs(base) else hub_client.card_of(base)
        header = yaml.safe_load(text.split("---")[1])
    except (OSError, ValueError, IndexError, RecursionError, yaml.YAMLError):
        return {}
    if not isinstance(header, dict) or not isinstance(header.get("license"), str):
        return {}
    fields = {key: value for key in ("license", "license_name", "license_link") if (value := header.get(key))}
    if not str(fields.get("license_link")).startswith("https://"):  # Or it names a file that is not copied.
        fields.pop("license_link", None)
    return {key: str(value) for key, value in fields.items()}


def _introduction(weights: Weights, adapter: bool, licence: Mapping[str, str], results: Mapping[str, Any]) -> str:
    base = plain(privacy.without_folder(weights.base))
    if re.fullmatch(hub_client.REPO, weights.base):
        base = f"[{base}](https://huggingface.co/{weights.base})"
    terms = licence.get("license_name") or licence.get("license")
    sentences = [
        f"{'A LoRA adapter for' if adapter else 'A fine-tuned'} {base}, trained with Gymdeck in the environment "
        f"{plain(results['environment'])}.",
        f"The base model's licence is {plain(terms)}." if terms else "See the base model for its licence.",
    ]
    if privacy.without_folder(weights.base) != results["training_args"]["model"]:
        sentences.append("Training went on from an earlier adapter, which the results call the base model.")
    if weights.step is not None:
        sentences.append(f"This is the checkpoint at step {weights.step} of a run that had not finished.")
    return " ".join(sentences)


def _usage(run: Run, weights: Weights, where: str, base: str | None, warmed: bool) -> list[str]:
    config = run.config
    server = privacy.server_of(config)
    environment = privacy.each_text(run.environment or {}, lambda text: privacy.hide_server(text, server))
    action_format = environment.get("action_format") or {}
    observation = next(iter(environment.get("examples") or ()), "The environment's first observation")
    # Training stops a reply at its closing tag, so only a warm start teaches the model to end its turn there.
    stop = f"</{action_format['tag']}>" if "tag" in action_format and not warmed else None
    code = snippet(config, where, base, template_in(weights.folder), environment.get("prompt", ""), observation, stop)
    after = "Send the reply to the environment, add it and the next observation to `messages`, and generate again."
    if config.grammar and "schema" in action_format:
        after += " Training and the scores above decoded under the action's JSON schema, which this example does not."
    return ["The prompt is the one used in training.", f"```python\n{code}\n```", after]


def write_card(run: Run, weights: Weights, folder: Path, where: str, base: str | None) -> None:
    """README.md and metrics/ in `folder`. The example loads `where`: an adapter for `base`, or else whole weights."""
    results = report.write_to(run, folder / "metrics", charts=True, notices=False)
    licence = _licence(weights.base)
    header: dict[str, Any] = {"library_name": "peft" if base else "transformers", "pipeline_tag": "text-generation"}
    if re.fullmatch(hub_client.REPO, weights.base):
        header |= {"base_model": weights.base, "base_model_relation": "adapter" if base else "finetune"}
    header |= licence | {"tags": ["gymdeck", "grpo", "trl", "reinforcement-learning", "agent"]}
    charts = [name for name in _CHARTS if (folder / "metrics" / "plots" / f"{name}.png").exists()]
    settings = {key: value for key, value in results["training_args"].items() if key not in _NOT_FOR_READERS}
    rows = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in settings.items())
    versions = (files.read_json(run.path / files.CONFIG) or {}).get("versions") or {}
    blocks = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {plain(Path(weights.base).name)} on {plain(results['environment'])}",
        _introduction(weights, base is not None, licence, results),
        "## Results",
        plain(results["verdict"]),
        *filter(None, [plain(results.get("decoding", ""))]),
        *markdown.scores_section(results),
        *markdown.differences_section(results),
        *(f"![{name.replace('_', ' ')}](metrics/plots/{name}.png)" for name in charts),
        *markdown.breakdown_section(results),
        *section("## Limits", markdown.notes_section(results)),
        *section("## Use", _usage(run, weights, where, base, results["training"]["warm_start_steps"] > 0)),
        "## Training",
        markdown.training_sentence(results),
        "To repeat the run, save these settings as `config.json` and run `gymdeck train config.json`."
        + (" Put the server's address in `env` first." if settings["env"] == privacy.SERVER else ""),
        f"```json\n{{\n{rows}\n}}\n```",
        plain(", ".join(f"{name} {version}" for name, version in versions.items())),
    ]
    (folder / "README.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
