// Asks for the token.

import { token } from "./api.js";
import { html } from "./dom.js";
import { setTitle } from "./parts.js";

// `refusal` is why the last token was no good, if there was one.
export function signInView(refusal, done) {
  setTitle("Sign in");
  const input = html("input", {
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "off",
  });
  function onsubmit(event) {
    event.preventDefault();
    token.set(input.value);
    done();
  }
  const element = html(
    "form",
    { class: "card sign-in", onsubmit },
    html("h1", {}, "Sign in"),
    html(
      "p",
      { class: "muted" },
      "The token is kept in this tab until you close it. A local service has one in ",
      html("code", {}, "$BALLAST_HOME/token"),
      ".",
    ),
    html("label", {}, "Token", input),
    refusal && html("p", { class: "refusal", role: "alert" }, refusal),
    html("button", { class: "primary" }, "Sign in"),
  );
  return { element };
}
