// A job's spec, written as a job file.

import { html, patch } from "./dom.js";

// Quoted wherever YAML might read it as something else.
function scalar(value) {
  if (Array.isArray(value)) return `[${value.map(scalar).join(", ")}]`;
  const plain =
    /^[a-z_/][\w./-]*$/i.test(value) && !/^(true|false|null|yes|no|on|off)$/i.test(value);
  return plain ? value : JSON.stringify(value);
}

function lines(section, indent) {
  return Object.entries(section).map(([name, value]) => {
    if (typeof value === "object" && Object.keys(value).length === 0) return null;
    const key = [indent, html("span", { class: "key" }, `${scalar(name)}:`)];
    if (typeof value !== "object" || Array.isArray(value)) return [key, ` ${scalar(value)}\n`];
    return [key, "\n", lines(value, `${indent}  `)];
  });
}

export function specPanel() {
  const element = html("pre", { class: "pane spec" });
  return { element, load: (job) => patch(element, lines(job.spec, "")) };
}
