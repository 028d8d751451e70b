// TensorBoard's smoothing: an exponential moving average, corrected for its start at zero.

import { html } from "./dom.js";

export function smoothed(values, weight) {
  let sum = 0;
  let total = 0;
  return values.map((value) => {
    if (value === null) return null;
    sum = weight * sum + value;
    total = weight * total + 1;
    return sum / total;
  });
}

export function smoothingControl(oninput) {
  const range = { type: "range", name: "smoothing", min: 0, max: 0.99, step: 0.01, value: 0.6 };
  const input = html("input", { ...range, oninput });
  return { element: html("label", {}, "Smoothing", input), weight: () => input.valueAsNumber };
}
