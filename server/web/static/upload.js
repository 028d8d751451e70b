// Uploads files by content, as the command line does, so nothing goes up twice.

import { ApiError, post, postJson } from "./api.js";
import { percent } from "./format.js";

const CHUNK_BYTES = 16 << 20;

async function read(file, offset) {
  try {
    const part = file.size > CHUNK_BYTES ? file.slice(offset, offset + CHUNK_BYTES) : file;
    return await part.arrayBuffer();
  } catch {
    throw new ApiError(400, `${file.name} has changed, or cannot be read. Choose it again.`);
  }
}

async function sha256(data) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", data));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

// Makes the Upload for a SubmitResponse.Missing. `chosen` has the files by path, and `tell` is told
// of progress.
export async function upload({ path, folder, entries, files }, chosen, tell) {
  if (!isSecureContext)
    throw new ApiError(400, "A browser uploads only over HTTPS or to localhost.");
  const name = path.split("/").at(-1);
  const total = files.reduce((sum, each) => sum + chosen.get(each).size, 0);
  const places = new Map();
  const tree = { entries: [] };
  let done = 0;
  for (const [index, entry] of entries.entries()) {
    const file = chosen.get(files[index]);
    // One that has gone seems empty, until it is read.
    if (file.size === 0) await read(file, 0);
    const chunks = [];
    for (let offset = 0; offset < file.size; offset += CHUNK_BYTES) {
      tell(`Reading ${name}: ${percent((done + offset) / total)}`);
      chunks.push(await sha256(await read(file, offset)));
      places.set(chunks.at(-1), [file, offset]);
    }
    done += file.size;
    tree.entries.push({ path: entry, bytes: file.size, chunks });
  }
  const opened = await postJson("upload", { tree });
  for (const [index, hash] of opened.missing_chunks.entries()) {
    tell(`Uploading ${name}: ${percent(index / opened.missing_chunks.length)}`);
    await post("chunk", await read(...places.get(hash)));
  }
  return { path, folder, tree: opened.tree };
}
