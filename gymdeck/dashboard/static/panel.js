// Runs once for each panel, with `element` and `trigger`. It turns clicks and forms into the panel's Gradio events.
element.addEventListener("click", (event) => {
  const copy = event.target.closest("[data-copy]");
  if (copy) {
    const text = copy.parentElement.querySelector("pre");
    getSelection().selectAllChildren(text);
    navigator.clipboard?.writeText(text.textContent).catch(() => {});
  }
  const picked = event.target.closest("[data-pick]");
  if (!picked) return;
  // A button that destroys something asks first, in its own label.
  if (picked.dataset.confirm && picked.textContent !== picked.dataset.confirm) {
    const label = picked.textContent;
    picked.textContent = picked.dataset.confirm;
    picked.addEventListener("blur", () => (picked.textContent = label), { once: true });
    return;
  }
  trigger("click", { pick: picked.dataset.pick });
});

element.addEventListener("submit", (event) => {
  const field = event.target.closest("form[data-setting]")?.elements[0];
  if (!field) return;
  event.preventDefault();
  trigger("submit", { pick: `${event.target.dataset.setting}=${field.value}` });
});
