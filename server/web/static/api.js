// The token, and requests made with it.

const TOKEN_KEY = "ballast-token";
const READ_TIMEOUT_MS = 10_000;
// A change may wait for the storage, or carry a part of an upload.
const CHANGE_TIMEOUT_MS = 600_000;

// The server's refusal or, with status 0, its silence.
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (value) => sessionStorage.setItem(TOKEN_KEY, value.trim()),
  forget: () => sessionStorage.removeItem(TOKEN_KEY),
};

// Leaves out empty values. A list repeats its key.
export function queryString(parameters) {
  const given = Object.entries(parameters)
    .flatMap(([key, values]) => [values].flat().map((value) => [key, value]))
    .filter(([, value]) => value !== "" && value != null);
  return given.length > 0 ? `?${new URLSearchParams(given)}` : "";
}

async function request(path, options, signals) {
  const timeout = options.method === "POST" ? CHANGE_TIMEOUT_MS : READ_TIMEOUT_MS;
  let response, text;
  try {
    // Relative, so that the page works under a proxy's prefix.
    response = await fetch(`api/${path}`, {
      ...options,
      cache: "no-store",
      signal: AbortSignal.any([...signals, AbortSignal.timeout(timeout)]),
    });
    text = await response.text();
  } catch {
    throw new ApiError(0, "The server is unreachable.");
  }
  if (response.ok) return text;
  throw new ApiError(response.status, text.trim() || `The server answered ${response.status}.`);
}

// Spends a link's code, which works once.
export async function signInWith(code) {
  token.set(await request("session", { method: "POST", body: code }, []));
}

function authorization() {
  // fetch() rejects other characters with the same error as a dead server.
  if (!/^[!-~]+$/.test(token.get())) throw new ApiError(401, "That is not a token.");
  return { Authorization: `Bearer ${token.get()}` };
}

export async function getText(path, parameters, signal) {
  return request(path + queryString(parameters), { headers: authorization() }, [signal]);
}

export async function getJson(path, parameters, signal) {
  return JSON.parse(await getText(path, parameters, signal));
}

export async function post(path, body) {
  return JSON.parse(await request(path, { method: "POST", headers: authorization(), body }, []));
}

export async function postJson(path, message) {
  return post(path, JSON.stringify(message));
}
