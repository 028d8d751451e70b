// The forms that fork a job, resume it and label it.

import { ApiError, postJson } from "./api.js";
import { html } from "./dom.js";
import { form, linesOf, overridesField } from "./forms.js";

export function forkPanel() {
  const step = html("input", { type: "number", name: "step", min: 0, placeholder: "newest" });
  const changes = overridesField("Changes after it", "name=cooler\noptimizer.learning_rate=1e-4");
  let id;

  async function submit(requestId) {
    const fork = await postJson("fork", {
      id,
      step: step.value === "" ? null : step.valueAsNumber,
      overrides: changes.lines(),
      request_id: requestId,
    });
    location.hash = `#/jobs/${fork.id}`;
  }

  const fields = [html("label", {}, "The last step to share", step), changes.element];
  return { element: form("pane fork", "Fork", submit, fields), load: (job) => (id = job.id) };
}

export function resumePanel(refresh) {
  const changes = overridesField("Changes", "training.steps=2000");
  let id;

  async function submit() {
    await postJson("resume", { id, overrides: changes.lines() });
    scrollTo(0, 0);
    refresh();
  }

  const element = form("pane resume", "Resume", submit, changes.element);
  return { element, load: (job) => (id = job.id) };
}

export function labelsPanel(refresh) {
  const area = html("textarea", { rows: 8, spellcheck: "false", placeholder: "project=helper" });
  let id;
  // The lines as they were before the user typed, by name.
  let before = new Map();
  let edited = false;
  area.oninput = () => (edited = true);

  // Only the lines that changed are sent, so that what others set meanwhile stays.
  async function submit() {
    const lines = linesOf(area);
    const wrong = lines.find((line) => !line.includes("="));
    if (wrong) throw new ApiError(400, `${wrong}: write it as NAME=VALUE.`);
    const kept = new Set(before.values());
    const added = lines.filter((line) => !kept.has(line));
    await postJson("label", {
      id,
      set: Object.fromEntries(added.map((line) => line.split(/\s*=\s*(.*)/s, 2))),
      remove: [...before.keys()].filter((name) => !lines.includes(before.get(name))),
    });
    edited = false;
    refresh();
  }

  function load(job) {
    id = job.id;
    if (edited) return;
    // A value of several lines would be read back as several labels, so it is left alone.
    const labels = Object.entries(job.spec.labels ?? {})
      .filter(([, value]) => !/[\r\n]/.test(value))
      .toSorted();
    before = new Map(labels.map(([name, value]) => [name, `${name}=${value}`.trim()]));
    const text = [...before.values()].join("\n");
    if (area.value !== text) area.value = text;
  }

  const field = html("label", {}, "NAME=VALUE, one to a line", area);
  return { element: form("pane labels", "Save", submit, field), load };
}
