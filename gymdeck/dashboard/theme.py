"""The page's colours and fonts."""

from __future__ import annotations

import gradio as gr
from gradio.themes import LocalFont, colors, sizes


def theme() -> gr.themes.Base:
    """Its fonts are served by Gradio itself, so the page loads nothing from the internet."""
    return gr.themes.Base(
        primary_hue=colors.indigo,
        secondary_hue=colors.indigo,
        neutral_hue=colors.slate,
        radius_size=sizes.radius_md,
        font=(LocalFont("IBM Plex Sans", (400, 700)), "ui-sans-serif", "system-ui", "sans-serif"),
        font_mono=(LocalFont("IBM Plex Mono", (400,)), "ui-monospace", "monospace"),
    ).set(
        body_background_fill="#f8f9fc",
        body_background_fill_dark="#0c101b",
        body_text_color_subdued="*neutral_500",
        block_background_fill="transparent",
        block_background_fill_dark="transparent",
        block_border_width="0px",
        block_padding="0px",
        block_title_text_color="*body_text_color",
        block_title_text_color_dark="*body_text_color",
        block_title_text_weight="600",
        input_background_fill="white",
        input_background_fill_dark="#101523",
        input_border_width="1px",
        input_border_color="*neutral_300",
        input_border_color_focus="*primary_500",
        input_border_color_focus_dark="*primary_400",
        input_placeholder_color="*neutral_500",
        input_placeholder_color_dark="*neutral_400",
        input_radius="8px",
        checkbox_label_border_width="1px",
        checkbox_label_background_fill="white",
        checkbox_label_background_fill_dark="#101523",
        checkbox_label_border_color_selected="*primary_500",
        checkbox_label_border_color_selected_dark="*primary_400",
        button_border_width="1px",
        button_large_text_size="*text_md",
        button_large_radius="8px",
        button_primary_background_fill="*primary_600",
        button_primary_background_fill_hover="*primary_700",
        button_secondary_background_fill="white",
        button_secondary_background_fill_dark="#1d2435",
        button_secondary_background_fill_hover="*neutral_100",
        button_secondary_border_color="*neutral_300",
        button_secondary_border_color_dark="*neutral_700",
        button_cancel_background_fill="#be123c",
        button_cancel_background_fill_dark="#be123c",
        button_cancel_background_fill_hover="#9f1239",
        button_cancel_background_fill_hover_dark="#9f1239",
        button_cancel_text_color="white",
        color_accent="*primary_500",
    )
