// Forms and buttons that ask the server for a change.

import { ApiError } from "./api.js";
import { html, patch } from "./dom.js";

export function linesOf(area) {
  return area.value
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
}

export function overridesField(label, placeholder) {
  const area = html("textarea", { name: "overrides", rows: 4, spellcheck: "false", placeholder });
  const text = `${label}, one to a line, as for --set`;
  return { element: html("label", {}, text, area), lines: () => linesOf(area) };
}

// Runs a change with its button disabled, and shows a refusal in `element`.
export function refusals() {
  const element = html("p", { class: "refusal", role: "alert" });
  async function attempt(button, change) {
    button.disabled = true;
    patch(element);
    try {
      await change();
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      patch(element, error.message);
    } finally {
      button.disabled = false;
    }
  }
  return { element, attempt };
}

// What was typed outlasts a refusal. `submit` gets an id that stays until the form changes, so that
// a second try after a lost answer makes no second job.
export function form(classes, action, submit, ...fields) {
  const button = html("button", { class: "primary" }, action);
  const refusal = refusals();
  let requestId;
  function onsubmit(event) {
    event.preventDefault();
    requestId ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
    refusal.attempt(button, () => submit(requestId));
  }
  return html(
    "form",
    { class: `controls change ${classes}`, onsubmit, oninput: () => (requestId = null) },
    fields,
    button,
    refusal.element,
  );
}

// A button for each change, by its name. They are there only while `show` says so.
export function actionBar(changes, refresh) {
  const refusal = refusals();
  const buttons = Object.entries(changes).map(([name, change]) => {
    const onclick = () => refusal.attempt(button, change).then(refresh);
    const button = html("button", { name, onclick }, name);
    return button;
  });
  const element = html("div", { class: "actions", hidden: true }, buttons, refusal.element);
  return { element, show: (shown) => (element.hidden = !shown) };
}
