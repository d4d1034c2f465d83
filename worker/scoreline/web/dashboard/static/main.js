// Entry point: hash routing and authentication.

import { getJson, sendRequest } from "./api.js";
import { h, renderError, renderField, renderHeading, setChildren, showNotice } from "./dom.js";
import { renderJobView } from "./views/job.js";
import { renderJobsView } from "./views/jobs.js";
import { renderModelsView } from "./views/models.js";
import { renderResultsView } from "./views/results.js";
import { renderScoreView } from "./views/score.js";
import { renderWorkersView } from "./views/workers.js";

const ROUTES = new Map([
  ["jobs", renderJobsView],
  ["results", renderResultsView],
  ["workers", renderWorkersView],
  ["models", renderModelsView],
]);
const [main, nav, signOutButton] = ["main", "nav", "#sign-out"].map((selector) => document.querySelector(selector));
let viewController = new AbortController();
let isAuthorized = false;

/** Display the elements that `renderView` resolves to. It receives `params` and a `signal` that aborts on navigation. */
async function showView(renderView, params = {}) {
  viewController.abort();
  const { signal } = (viewController = new AbortController());
  main.setAttribute("aria-busy", "true");
  const content = await renderView({ ...params, signal }).catch((error) => [
    renderHeading(error.status === 404 ? "Not found" : "This page failed to load"),
    renderError(error),
    h("button", { onclick: loadSession }, "Try again"),
  ]);
  if (signal.aborted) return;
  setChildren(main, content).removeAttribute("aria-busy");
  document.title = `${main.querySelector("h1").textContent} · scoreline`;
  scrollTo(0, 0);
  (main.querySelector("[type=password]") ?? main.querySelector("h1")).focus({ preventScroll: true });
}

function showCurrentRoute() {
  const [path, query] = location.hash.slice(2).split("?");
  const [section, id] = path.split("/");
  const renderView = section === "jobs" && /^\d+$/.test(id) ? renderJobView : ROUTES.get(section);
  for (const link of nav.children) link.ariaCurrent = link.hash === `#/${renderView ? section : ""}` ? "page" : null;
  showView(renderView ?? renderScoreView, { id, query: new URLSearchParams(query) });
}

async function renderSignInView() {
  const tokenInput = h("input", { type: "password", autocomplete: "current-password", required: true });
  const errorContainer = h("div");
  async function handleSubmit(event) {
    event.preventDefault();
    try {
      await sendRequest("POST", "page/session", { token: tokenInput.value });
      if (!(await loadSession()))
        throw new Error(
          "The token is valid, but the browser did not store the session cookie. Allow cookies for this site.",
        );
    } catch (error) {
      setChildren(errorContainer, renderError(error));
      if (!errorContainer.isConnected) showNotice(error.message, "danger");
      tokenInput.select();
    }
  }
  return h(
    "form.card.narrow",
    { onsubmit: handleSubmit },
    renderHeading("Sign in"),
    renderField("Token", tokenInput, "The server's SCORELINE_API_TOKEN. Ask its administrator."),
    errorContainer,
    h("button.primary", "Sign in"),
  );
}

function setAuthorization(authorized, hasSession = false) {
  isAuthorized = authorized;
  nav.hidden = !authorized;
  signOutButton.hidden = !hasSession;
  if (authorized) showCurrentRoute();
  else showView(renderSignInView);
}

/** Fetch the session state, then show the current route or the sign-in form. Resolve to true if authorized. */
async function loadSession() {
  showNotice(null);
  try {
    const session = await getJson("page/session");
    setAuthorization(session.signed_in || !session.needs_token, session.signed_in);
    return isAuthorized;
  } catch (error) {
    showView(() => Promise.reject(error));
    return false;
  }
}

addEventListener("hashchange", () => isAuthorized && showCurrentRoute());
addEventListener("signed-out", () => isAuthorized && setAuthorization(false));
// By default, the browser navigates to a file that is dropped outside the drop zone.
for (const eventType of ["dragover", "drop"]) {
  addEventListener(eventType, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
signOutButton.addEventListener("click", () =>
  sendRequest("DELETE", "page/session").then(loadSession, (error) => showNotice(error.message, "danger")),
);
document.querySelector("#skip").addEventListener("click", () => main.querySelector("h1")?.focus());
loadSession();
