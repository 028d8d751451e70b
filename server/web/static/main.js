// Picks the view that the address names, keeps it fresh, and says when it cannot.
//
// A view is {element, load(signal), close()}; only `element` is required. It calls the `refresh`
// that it was given to be loaded again at once.

import { ApiError, token } from "./api.js";
import { dateTime } from "./format.js";
import { jobListView } from "./job_list.js";
import { jobView } from "./job.js";
import { nodesView } from "./nodes.js";
import { patch } from "./dom.js";
import { Poller } from "./poller.js";
import { signInView } from "./sign_in.js";

const menu = document.getElementById("menu");
const problem = document.getElementById("problem");
const poller = new Poller(load);
let view;
let loadedAt;

function report(message) {
  patch(problem, message);
  problem.hidden = !message;
}

function show(next) {
  view?.close?.();
  view = next;
  loadedAt = null;
  report("");
  menu.hidden = !token.get();
  document.getElementById("view").replaceChildren(view.element);
  view.element.querySelector("[autofocus]")?.focus();
  scrollTo(0, 0);
  poller.now();
}

function signOut(why) {
  token.forget();
  show(signInView(why, route));
}

async function load(signal) {
  try {
    await view.load?.(signal);
    if (signal.aborted) return;
    loadedAt = new Date();
    report("");
  } catch (error) {
    if (signal.aborted) return;
    if (!(error instanceof ApiError)) {
      report(`The server's answer could not be shown: ${error.message}`);
      throw error;
    }
    if (error.status === 401 || error.status === 403) signOut(error.message);
    else
      report(
        error.message + (loadedAt ? ` This is how things stood at ${dateTime(loadedAt)}.` : ""),
      );
  }
}

function route() {
  if (location.hash.startsWith("#token=")) {
    // Browsers record an address before any script could clean it.
    history.replaceState(null, "", "#/jobs");
    return signOut("A token in a link stays in the browser's history. Replace it, and type it here.");
  }
  if (!token.get()) return signOut("");
  const [, section, id, query] =
    location.hash.match(/^#\/(jobs|nodes)(?:\/([\w-]+))?(\?.*)?$/) ?? [];
  for (const link of menu.querySelectorAll("a")) {
    link.ariaCurrent = link.hash === `#/${section ?? "jobs"}` ? "page" : null;
  }
  const refresh = () => poller.now();
  if (section === "nodes") show(nodesView(refresh));
  else if (id) show(jobView(id, refresh));
  else show(jobListView(new URLSearchParams(query), refresh));
}

document.getElementById("sign-out").onclick = () => signOut("");
addEventListener("hashchange", route);
route();
