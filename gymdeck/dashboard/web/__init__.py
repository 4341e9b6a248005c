"""Who may do what on the page, and every workaround that Gradio needs."""
