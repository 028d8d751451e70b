// One job's page: lays out its parts and feeds them.

import { getJson, postJson } from "./api.js";
import { attemptsPanel } from "./attempts.js";
import { forkPanel, labelsPanel, resumePanel } from "./changes.js";
import { html, patch } from "./dom.js";
import { exportsPanel } from "./exports.js";
import { actionBar } from "./forms.js";
import { logPanel } from "./log.js";
import { setTitle } from "./parts.js";
import { plotsPanel } from "./plots.js";
import { checkpointsPanel, eventsPanel } from "./records.js";
import { rowsPanel } from "./rows.js";
import { samplesPanel } from "./samples.js";
import { specPanel } from "./spec.js";
import { summary } from "./summary.js";

// Shows one of `panels`, by name, so that only that one is polled.
function tabs(panels, refresh) {
  const bar = html("div", { class: "tabs" });
  const element = html(
    "section",
    { class: "card" },
    bar,
    Object.values(panels).map((p) => p.element),
  );
  let current;
  function choose(chosen) {
    current = panels[chosen];
    for (const panel of Object.values(panels)) panel.element.hidden = panel !== current;
    patch(
      bar,
      Object.keys(panels).map((name) =>
        html(
          "button",
          { name, "aria-pressed": String(name === chosen), onclick: () => open(name) },
          name,
        ),
      ),
    );
  }
  function open(name) {
    choose(name);
    refresh();
  }
  choose(Object.keys(panels)[0]);
  return { element, open, load: (job, signal) => current.load(job, signal) };
}

// A panel is {element, load(job, signal)}. `id` may be a name.
export function jobView(id, refresh) {
  setTitle(id);
  const head = html("div", { class: "stack summary" });
  const plots = plotsPanel(refresh);
  const log = logPanel(refresh);
  const forms = { Labels: labelsPanel(refresh), Fork: forkPanel(), Resume: resumePanel(refresh) };
  // Either can be undone by a resume.
  const stop = (path) => () => postJson(path, { id });
  const actions = actionBar({ Pause: stop("pause"), Cancel: stop("cancel") }, refresh);
  const details = tabs(
    {
      Events: eventsPanel(),
      Samples: samplesPanel(),
      Rows: rowsPanel(refresh),
      Log: log,
      Checkpoints: checkpointsPanel(),
      Spec: specPanel(),
      ...forms,
      Export: exportsPanel(refresh),
    },
    refresh,
  );
  const attempts = attemptsPanel((attempt, rank) => {
    log.choose(attempt, rank);
    details.open("Log");
    details.element.scrollIntoView({ block: "end" });
  });
  const element = html(
    "div",
    { class: "stack", hidden: true },
    html("div", { class: "beside" }, head, actions.element),
    html("div", { class: "job-columns" }, plots.element, attempts.element),
    details.element,
  );

  async function load(signal) {
    const job = await getJson("job", { id }, signal);
    const settings = await getJson(`jobs/${job.id}/settings`, {}, signal);
    // From here on, another job of the same name cannot make it ambiguous.
    id = job.id;
    setTitle(job.name);
    patch(head, summary(job, settings));
    actions.show(!job.end_time && job.state !== "PAUSED");
    element.hidden = false;
    // The forms ask the server nothing, and must know the job by the time that they are opened.
    const panels = [attempts, plots, details, ...Object.values(forms)];
    await Promise.all(panels.map((panel) => panel.load(job, signal)));
  }

  return { element, load, close: plots.close };
}
