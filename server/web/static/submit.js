// The form that starts a job or a sweep from a job file.

import { postJson } from "./api.js";
import { html, patch } from "./dom.js";
import { form, overridesField } from "./forms.js";
import { setTitle } from "./parts.js";
import { upload } from "./upload.js";

// The server refuses a quarter of this, and says so.
const MOST_SENT_BYTES = 1 << 20;

const EXAMPLE = `name: rates
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16}}
data: {train: train.jsonl, validation_fraction: 0.05}
training: {epochs: 1}
sweep:
  grid: {optimizer.learning_rate: [1e-4, 3e-4, 1e-3]}`;

function readAs(method, blob) {
  const reader = new FileReader();
  reader[method](blob.slice(0, MOST_SENT_BYTES));
  return new Promise((resolve) => (reader.onloadend = () => resolve(reader.result ?? "")));
}

async function base64Of(blob) {
  return (await readAs("readAsDataURL", blob)).split(",")[1] ?? "";
}

// Until it is edited, a file that was opened is sent as it is, so that the server reads it as the
// command line would.
function jobFileFields() {
  const picker = html("input", { type: "file", name: "job" });
  const area = html("textarea", {
    name: "text",
    rows: 16,
    required: true,
    spellcheck: "false",
    placeholder: EXAMPLE,
  });
  let file = "job.yaml";
  let opened;
  // Else choosing the same file again, once it has been mended, would do nothing.
  picker.onclick = () => (picker.value = "");
  picker.onchange = async () => {
    const [chosen] = picker.files;
    if (!chosen) return;
    file = chosen.name;
    opened = await base64Of(chosen);
    area.value = await readAs("readAsText", chosen);
  };
  area.oninput = () => (opened = null);
  return {
    elements: [
      html("label", {}, "Open a job file", picker),
      html("label", {}, "Or write one. With a sweep section, it starts a sweep.", area),
    ],
    read: async () => ({ file, text: opened ?? (await base64Of(new Blob([area.value]))) }),
  };
}

// Where relative paths start. Each way undoes the others.
function sourceFields() {
  const files = html("input", { type: "file", name: "files", multiple: true });
  const tree = html("input", { type: "file", name: "tree", webkitdirectory: true });
  const folder = html("input", {
    name: "folder",
    spellcheck: "false",
    placeholder: "/srv/project",
  });
  const inputs = [files, tree, folder];
  for (const input of inputs) {
    // Else the browser keeps every chosen path in its history.
    if (input !== folder) input.autocomplete = "off";
    input.oninput = () =>
      inputs.filter((each) => each !== input).forEach((each) => (each.value = ""));
  }
  // A folder's own name comes first in each of its files' paths.
  const pathOf = (file) => file.webkitRelativePath.replace(/^[^/]*\//, "") || file.name;
  return {
    element: html(
      "fieldset",
      { class: "controls" },
      html(
        "legend",
        {},
        "Relative paths start in one of these. Only what the job names is uploaded.",
      ),
      html("label", {}, "Files on this computer", files),
      html("label", {}, "A folder on this computer", tree),
      html("label", {}, "A folder on the nodes", folder),
    ),
    chosen: () => new Map([...files.files, ...tree.files].map((file) => [pathOf(file), file])),
    folder: () => folder.value.trim(),
  };
}

export function submitView() {
  setTitle("Submit");
  const jobFile = jobFileFields();
  const source = sourceFields();
  const overrides = overridesField("Changes", "optimizer.learning_rate=1e-4");
  const progress = html("p", { class: "muted", role: "status" });

  async function submit(requestId) {
    const chosen = source.chosen();
    const request = {
      ...(await jobFile.read()),
      overrides: overrides.lines(),
      folder: source.folder(),
      files: [...chosen.keys()],
      uploads: [],
      request_id: requestId,
    };
    let answer = await postJson("submit", request);
    try {
      for (const missing of answer.missing) {
        request.uploads.push(await upload(missing, chosen, (text) => patch(progress, text)));
      }
    } finally {
      patch(progress);
    }
    if (request.uploads.length > 0) answer = await postJson("submit", request);
    // Its user may have gone on to another view during a long upload.
    if (!element.isConnected) return;
    location.hash = answer.sweep_id ? `#/sweeps/${answer.sweep_id}` : `#/jobs/${answer.job_id}`;
  }

  const fields = [jobFile.elements, source.element, overrides.element];
  const element = form("card submit", "Submit", submit, fields);
  element.append(progress);
  return {
    element: html("div", { class: "stack" }, html("h1", {}, "Submit a job or a sweep"), element),
  };
}
