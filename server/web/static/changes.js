// The forms that fork a job and label it.

import { ApiError, postJson } from "./api.js";
import { html, patch } from "./dom.js";

function linesOf(area) {
  return area.value
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
}

// A refusal is shown beside the button, and what was typed stays.
function form(name, action, submit, ...fields) {
  const button = html("button", { class: "primary" }, action);
  const refusal = html("p", { class: "refusal", role: "alert" });
  async function onsubmit(event) {
    event.preventDefault();
    button.disabled = true;
    patch(refusal);
    try {
      await submit();
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      patch(refusal, error.message);
    } finally {
      button.disabled = false;
    }
  }
  return html("form", { class: `pane controls change ${name}`, onsubmit }, fields, button, refusal);
}

export function forkPanel() {
  const step = html("input", { type: "number", name: "step", min: 0, placeholder: "newest" });
  const changes = html("textarea", {
    rows: 6,
    spellcheck: "false",
    placeholder: "name=cooler\noptimizer.learning_rate=1e-4",
  });
  let id;
  // The same until the form changes, so that a second try after a lost answer makes no second job.
  let requestId;

  async function submit() {
    requestId ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
    const fork = await postJson("fork", {
      id,
      step: step.value === "" ? null : step.valueAsNumber,
      overrides: linesOf(changes),
      request_id: requestId,
    });
    location.hash = `#/jobs/${fork.id}`;
  }

  const element = form(
    "fork",
    "Fork",
    submit,
    html("label", {}, "The last step to share", step),
    html("label", {}, "Changes after it, one to a line, as for --set", changes),
  );
  element.oninput = () => (requestId = null);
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
  return { element: form("labels", "Save", submit, field), load };
}
