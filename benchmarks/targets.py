"""How every benchmark reports a figure against its target."""

from __future__ import annotations


def judge(what: str, value: float, least: float | None = None, most: float | None = None) -> bool:
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least:g}" if most is None else f"at most {most:g}"
    print(f"{what}: {value:.3f} (target: {target}){'' if met else '  MISSED'}", flush=True)
    return met
