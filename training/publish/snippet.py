"""The model card's usage example. It builds the same tokens as `training.policy.chat`, with transformers alone."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from training.config import RunConfig
from training.runs import files

_TEMPLATE_DATE = "26 Jul 2024"
_DTYPES = {"auto": "auto", "float32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def template_in(folder: Path) -> str:
    path = folder / "chat_template.jinja"
    if path.is_file():
        return path.read_text(encoding="utf-8")
    return str((files.read_json(folder / "tokenizer_config.json") or {}).get("chat_template") or "")


def has_system_role(template: str) -> bool:
    """Rendered here as transformers would, since importing that takes seconds and loads torch."""

    def refuse(message: str) -> None:
        raise TemplateError(message)

    mark = "SystemPrompt7c1"
    messages = [{"role": "system", "content": mark}, {"role": "user", "content": "hello"}]
    names = {"raise_exception": refuse, "strftime_now": str, "bos_token": "", "eos_token": ""}
    source = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template)
    try:
        compiled = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"]).from_string(source)
        return mark in compiled.render(messages=messages, add_generation_prompt=True, **names)
    except (TemplateError, TypeError):
        return False


def _literal(text: str) -> str:
    """A line of code for each line of text. No line can start with backticks, and so close the card's code block."""
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    return repr(text) if len(lines) < 2 else "(\n" + "".join(f"    {line!r}\n" for line in lines) + ")"


def _arguments(**values: Any) -> str:
    return "".join(f", {name}={value!r}" for name, value in values.items())


def snippet(
    config: RunConfig, where: str, base: str | None, template: str, prompt: str, observation: str, stop: str | None
) -> str:
    """`where` holds an adapter for `base`, or whole weights if that is None. `stop` is text that ends a reply."""
    loading = f"AutoModelForCausalLM.from_pretrained({repr(base) if base else 'name'}"
    loading += _arguments(dtype=_DTYPES[config.precision], device_map="auto") + ")"
    if not prompt:
        messages = '{"role": "user", "content": observation}'
    elif has_system_role(template):
        messages = '{"role": "system", "content": prompt}, {"role": "user", "content": observation}'
    else:
        messages = r'{"role": "user", "content": f"{prompt}\n\n{observation}"}'
    variables = {"enable_thinking": config.thinking, "date_string": _TEMPLATE_DATE}
    chat = _arguments(add_generation_prompt=True, **{key: variables[key] for key in variables if key in template})
    # A model's own defaults often cut the tail or penalise repeats. Training did neither.
    sampling = {"do_sample": True, "temperature": config.temperature, "top_k": 0, "top_p": 1.0}
    decoding = _arguments(**({"do_sample": False} if config.eval_greedy else sampling), repetition_penalty=1.0)
    lines = [
        *(["from peft import PeftModel"] if base else []),
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        f"name = {where!r}",
        "tokenizer = AutoTokenizer.from_pretrained(name)",
        f"model = {loading}",
        *(["model = PeftModel.from_pretrained(model, name)"] if base else []),
        "",
        *([f"prompt = {_literal(prompt)}"] if prompt else []),
        f"observation = {_literal(observation)}",
        f"messages = [{messages}]",
        "inputs = tokenizer.apply_chat_template(",
        f"    messages{chat}, return_tensors='pt'",
        ").to(model.device)",
        "output = model.generate(",
        f"    **inputs, max_new_tokens={config.max_new_tokens or 256}{decoding},",
        *([f"    stop_strings=[{stop!r}], tokenizer=tokenizer,"] if stop else []),
        ")",
        "print(tokenizer.decode(output[0, inputs['input_ids'].shape[1] :], skip_special_tokens=True))",
    ]
    return "\n".join(lines)
