// Picks the view that the address names, keeps it fresh, and says when it cannot.
//
// A view is {element, load(signal), close()}; only `element` is required. It calls the `refresh`
// that it was given to be loaded again at once.

import { ApiError, signInWith, token } from "./api.js";
import { compareView } from "./compare.js";
import { dateTime } from "./format.js";
import { jobListView } from "./job_list.js";
import { jobView } from "./job.js";
import { nodesView } from "./nodes.js";
import { patch } from "./dom.js";
import { Poller } from "./poller.js";
import { signInView } from "./sign_in.js";
import { submitView } from "./submit.js";
import { sweepListView, sweepView } from "./sweeps.js";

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

async function route() {
  if (location.hash.startsWith("#token=")) {
    // Browsers record an address before any script could clean it.
    history.replaceState(null, "", "#/jobs");
    return signOut(
      "A token in a link stays in the browser's history. Replace it, and type it here.",
    );
  }
  const [, section = "jobs", written, search] =
    location.hash.match(/^#\/(jobs|compare|sweeps|nodes|submit)(?:\/([^?]+))?(\?.*)?$/) ?? [];
  const query = new URLSearchParams(search);
  if (query.has("code")) {
    const code = query.get("code");
    query.delete("code");
    history.replaceState(null, "", location.hash.split("?")[0] + (query.size ? `?${query}` : ""));
    try {
      await signInWith(code);
    } catch (error) {
      // A tab that is signed in already has no need of the code.
      if (!token.get()) return signOut(error.message);
    }
  }
  if (!token.get()) return signOut("");
  for (const link of menu.querySelectorAll("a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  // Unlike decodeURIComponent, this takes a name with a bare percent sign.
  const id =
    written && new URLSearchParams(`=${written.replace(/[+&]/g, encodeURIComponent)}`).get("");
  const refresh = () => poller.now();
  if (section === "nodes") show(nodesView(refresh));
  else if (section === "submit") show(submitView());
  else if (section === "compare") show(compareView(query.getAll("ids")));
  else if (section === "sweeps") show(id ? sweepView(id, refresh) : sweepListView());
  else show(id ? jobView(id, refresh) : jobListView(query, refresh));
}

document.getElementById("sign-out").onclick = () => signOut("");
// One that a later change has overtaken would route that twice.
addEventListener("hashchange", (event) => event.newURL === location.href && route());
route();
