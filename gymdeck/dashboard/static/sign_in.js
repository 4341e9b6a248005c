// Only a response can set a cookie that scripts cannot read, so the password goes to a route and not to a handler.
element.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  const response = await fetch(form.password ? "gymdeck/sign-in" : "gymdeck/sign-out", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ password: form.password?.value }),
  });
  const { error } = await response.json();
  if (error) form.querySelector("output").textContent = error;
  else location.reload();
});
