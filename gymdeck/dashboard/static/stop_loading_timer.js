// Gradio's loading screen leaves its timer running on every frame, which costs a tenth of a core for as long as the
// page is open. Frame requests are numbered in order, so one that comes before ours in each of 60 frames is that timer.
() => {
  let last = null;
  let steady = 0;
  const watch = () => {
    const ours = requestAnimationFrame(watch);
    const others = last === null ? null : ours - last - 1;
    last = ours;
    steady = others === 1 ? steady + 1 : 0;
    if (steady === 60) cancelAnimationFrame(ours - 1);
    if (steady === 60 || others === 0) cancelAnimationFrame(ours);
  };
  requestAnimationFrame(watch);
}
