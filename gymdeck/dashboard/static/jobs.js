// The page's half of web/jobs.py. It runs once for each job's panel, with `name`, `element`, `props` and `trigger`.
// The record outlives the element, which Gradio builds again whenever a hidden parent is shown.
const job = ((window.gymdeckJobs ??= {})[name] ??= { ticket: 0, oldestValid: 0, subject: null, shown: "" });

function withdraw(why, replacement = "") {
  if (job.subject === null) return;
  trigger("stop", { pick: `${name} ${job.ticket} ${why}` });
  job.oldestValid = job.ticket + 1;
  props.value = job.shown = replacement;
}

job.press = (subject) => {
  job.subjectIs(subject);
  job.subject = JSON.stringify(subject);
  return ++job.ticket;
};

job.subjectIs = (subject) => {
  if (job.subject === JSON.stringify(subject)) return;
  withdraw("changed");
  job.subject = null;
};

element.addEventListener("click", (event) => {
  if (event.target.closest("[data-cancel]")) withdraw("cancelled", '<div class="note info" role="status"><p>Cancelled.</p></div>');
});

// A reply that was already on its way when its ticket was withdrawn is taken back before the browser paints it.
watch("value", () => {
  const ticket = /^<div data-ticket="(\d+)"/.exec(props.value ?? "")?.[1];
  if (+ticket < job.oldestValid) {
    props.value = job.shown;
    return;
  }
  job.shown = props.value;
  if (ticket) job.oldestValid = +ticket;
});
