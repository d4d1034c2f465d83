// HTTP client. Paths are relative, so that the dashboard also works under a reverse proxy's path prefix.

import { h, showNotice } from "./dom.js";

// CSRF protection: a cross-origin request cannot set a custom header without a CORS preflight.
const CSRF_HEADER = ["X-Scoreline-Page", "1"];
const NETWORK_ERROR_MESSAGE = "The server cannot be reached. Check your connection.";

export const getJson = (path, query = {}, signal) =>
  sendRequest("GET", `${path}?${encodeQuery(query)}`, undefined, signal);

/** Encode `query` as URL parameters, omitting null and undefined values. */
export function encodeQuery(query) {
  return new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
}

/** Send `body` as multipart if it is a FormData and as JSON otherwise. Resolve to the parsed JSON response. */
export async function sendRequest(method, path, body, signal) {
  const encodedBody = body instanceof FormData ? body : body && JSON.stringify(body);
  let status, text;
  try {
    const response = await fetch(path, { method, body: encodedBody, headers: [CSRF_HEADER], signal });
    [status, text] = [response.status, await response.text()];
  } catch (error) {
    throw signal?.aborted ? error : new Error(NETWORK_ERROR_MESSAGE);
  }
  return parseResponse(path, status, text);
}

/** Fetch `path` and save it as a file. Unlike a download link, this throws the server's error message on failure. */
export async function downloadFile(path) {
  const response = await fetch(path).catch(() => Promise.reject(new Error(NETWORK_ERROR_MESSAGE)));
  if (!response.ok) parseResponse(path, response.status, await response.text());
  const fileName = decodeURIComponent(response.headers.get("Content-Disposition").split("''")[1]);
  const href = URL.createObjectURL(await response.blob());
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** POST `form` to `path`, calling `onProgress` with the fraction of bytes sent. */
export function uploadForm(path, form, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", path);
    request.setRequestHeader(...CSRF_HEADER);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () => resolve(request);
    request.onerror = () =>
      reject(new Error(`${NETWORK_ERROR_MESSAGE} If the file has changed since you chose it, choose it again.`));
    request.send(form);
  }).then((request) => parseResponse(path, request.status, request.responseText));
}

/** Return `text` parsed as JSON, or throw an Error with a `status` property if `status` is 300 or above. */
function parseResponse(path, status, text) {
  let body = null;
  try {
    body = JSON.parse(text);
  } catch {
    // The body is empty, or is a proxy's error page.
  }
  if (status < 300) return body;
  if (status === 401 && !path.startsWith("page/session")) dispatchEvent(new Event("signed-out"));
  throw Object.assign(new Error(body?.detail ?? `The server responded with status ${status}.`), { status });
}

/**
 * Await `onPoll` once, then call it every `intervalSeconds` until `signal` aborts, skipping calls while the tab is
 * hidden. An error in the first call is thrown. Later errors show one notice, until a call succeeds.
 */
export async function startPolling(signal, onPoll, intervalSeconds = 1) {
  await onPoll();
  let isFailing = false;
  (async () => {
    for (;;) {
      await new Promise((resolve) => setTimeout(resolve, intervalSeconds * 1000));
      if (signal.aborted) return isFailing && showNotice(null);
      if (document.hidden) continue;
      try {
        await onPoll();
        if (isFailing) showNotice(null);
        isFailing = false;
      } catch (error) {
        if (signal.aborted) continue;
        if (!isFailing) showNotice(`${error.message} Retrying.`, "danger");
        isFailing = true;
      }
    }
  })();
}
