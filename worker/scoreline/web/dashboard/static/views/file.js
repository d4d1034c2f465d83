// File upload: select a file, assign its columns in a preview, and submit it as a job.

import { getJson, sendRequest, uploadForm } from "../api.js";
import { h, renderCard, renderError, renderField, renderSelect, setChildren, showNotice } from "../dom.js";
import { formatBytes, formatPercent } from "../format.js";
import { renderModelSelect } from "./models.js";

const MAX_FILE_BYTES = 1e9;
// The preview of a line-based format uploads only the first PREVIEW_BYTES. The server reads 2 million characters.
const LINE_BASED_FILE_PATTERN = /\.(csv|tsv|tab|txt|jsonl|ndjson)$/i;
const PREVIEW_BYTES = 5 << 20;
const ENCODINGS = [
  ["utf-8", "UTF-8"],
  ["cp1252", "Windows (Western)"],
  ["utf-16", "UTF-16"],
  ["mac_roman", "Mac (Western)"],
];

export function renderUploadCard(models, signal) {
  const body = h("div.stacked");
  const card = renderCard("Score a file", body);
  let latestRequestId = 0;

  /** Show the drop zone with `footer` below it, and return its file input. */
  function showDropZone(...footer) {
    const input = h("input.visually-hidden", {
      type: "file",
      onchange: () => input.files[0] && showPreview(input.files[0]),
    });
    const setHighlight = (isDragOver) => dropZone.classList.toggle("drag-over", isDragOver);
    const handleDrop = ({ dataTransfer: { files } }) =>
      files.length === 1 ? showPreview(files[0]) : showDropZone(renderError(new Error("Drop one file at a time.")));
    const dropZone = h(
      "label.drop",
      { ondragover: () => setHighlight(true), ondragleave: () => setHighlight(false), ondrop: handleDrop },
      input,
      h("b", "Drop a file here"),
      h("span.button", "Choose a file"),
      h(
        "small",
        "CSV, Excel, JSON, Parquet or text, up to 1\u00a0GB. You check its columns before anything is stored.",
      ),
    );
    card.classList.remove("wide");
    setChildren(body, dropZone, footer);
    return input;
  }

  async function showPreview(file, encoding) {
    const requestId = ++latestRequestId;
    if (file.size > MAX_FILE_BYTES)
      return showDropZone(renderError(new Error(`${file.name} is over 1 GB. Split it into smaller files.`)));
    showDropZone(h("p", { role: "status" }, `Reading ${file.name}…`));
    const form = createFormData({ encoding });
    form.append("file", LINE_BASED_FILE_PATTERN.test(file.name) ? file.slice(0, PREVIEW_BYTES) : file, file.name);
    const response = await sendRequest("POST", "page/preview", form, signal).catch((error) => error);
    if (requestId !== latestRequestId) return;
    if (response instanceof Error) {
      // An encoding error ends with a sentence about the API parameter, which the encoding select replaces.
      const hintIndex = response.message.indexOf("parameter encoding");
      const isEncodingError = hintIndex >= 0;
      const cause = response.message.slice(0, hintIndex).replace(/\.\s[^.]*$/, ".");
      const encodingSelect = renderSelect(
        [["", "Choose…"], ...ENCODINGS],
        "",
        () => encodingSelect.value && showPreview(file, encodingSelect.value),
      );
      const error = isEncodingError ? new Error(`${cause} Choose how it is encoded.`) : response;
      return showDropZone(renderError(error), isEncodingError && renderField("Encoding", encodingSelect));
    }
    card.classList.add("wide");
    setChildren(
      body,
      renderPreviewForm(file, encoding, response, models, signal, () => showDropZone().focus()),
    );
    body.querySelector("select").focus({ preventScroll: true });
    body.querySelector(".text-column")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  showDropZone();
  return card;
}

function renderPreviewForm(file, encoding, preview, models, signal, onCancel) {
  const columnNames = preview.columns.map((column) => column.name);
  // An unnamed column can be kept as metadata, but cannot be the text, id or title column.
  const options = columnNames.filter(Boolean).map((name) => [name, name]);
  const textSelect = renderSelect(options, preview.text, updateColumnRoles);
  const idSelect = renderSelect([["", "None: number the rows"], ...options], preview.id, updateColumnRoles);
  const titleSelect = renderSelect([["", "None"], ...options], "", updateColumnRoles);
  const modelSelect = renderModelSelect(models);
  const keepCheckboxes = columnNames.map((name) =>
    h("input", { type: "checkbox", checked: true, "aria-label": `Keep ${name}` }),
  );
  const roleBadges = columnNames.map(() => h("span.badge.accent"));
  const headerCells = columnNames.map((name, index) =>
    h("th", { scope: "col" }, h("label", keepCheckboxes[index], h("bdi", name), roleBadges[index])),
  );
  const rows = preview.columns[0].values.map((_, rowIndex) =>
    h(
      "tr",
      preview.columns.map((column) => h("td", h("div", { dir: "auto" }, column.values[rowIndex]))),
    ),
  );
  const statusContainer = h("div");
  const submitButton = h("button.primary", "Score this file");

  function updateColumnRoles() {
    columnNames.forEach((name, index) => {
      const roleSelect = name ? [textSelect, idSelect, titleSelect].find((select) => select.value === name) : undefined;
      setChildren(roleBadges[index], roleSelect?.previousSibling.textContent).hidden = !roleSelect;
      const checkbox = keepCheckboxes[index];
      checkbox.disabled = roleSelect === textSelect || roleSelect === idSelect;
      checkbox.checked ||= checkbox.disabled;
      for (const cell of [headerCells[index], ...rows.map((row) => row.children[index])])
        cell.classList.toggle("text-column", roleSelect === textSelect);
    });
  }

  async function handleSubmit(event) {
    event.preventDefault();
    const jobKey = `page-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
    const columns = {
      text_column: textSelect.value,
      id_column: idSelect.value,
      title_column: titleSelect.value || null,
    };
    const form = createFormData({ key: jobKey, encoding, model: modelSelect.value, keep_text: true, ...columns });
    columnNames.forEach((name, index) => {
      form.append("order", name);
      if (keepCheckboxes[index].checked && !keepCheckboxes[index].disabled) form.append("keep", name);
    });
    // The server stores a column named "metadata" unless keep_metadata is false.
    if (keepCheckboxes[columnNames.indexOf("metadata")]?.checked === false) form.append("keep_metadata", false);
    form.append("file", file);
    submitButton.disabled = true;
    await submitJob(form, jobKey, statusContainer, signal);
    submitButton.disabled = false;
  }

  const element = h(
    "form.stacked",
    { onsubmit: handleSubmit },
    h("p", h("b", h("bdi", file.name)), ` · ${formatBytes(file.size)}`),
    h(
      "div.fields",
      renderField("Review text", textSelect),
      renderField("Review id", idSelect),
      renderField("Title", titleSelect, "Read before the text"),
      renderField("Model", modelSelect),
    ),
    h(
      "div.preview",
      { tabindex: 0, role: "group", "aria-label": "The first rows" },
      h("table", h("thead", h("tr", headerCells)), h("tbody", rows)),
    ),
    preview.notes.map((note) => h("p.warning-message", note)),
    h(
      "p.footnote",
      "The reviews' text and the ticked columns are stored with the scores, for the charts and your download. Untick any column that should not be stored.",
    ),
    statusContainer,
    h("div.row", submitButton, h("button", { type: "button", onclick: onCancel }, "Choose another file")),
  );
  updateColumnRoles();
  return element;
}

/**
 * Upload `form` and navigate to its job. Scoring starts while the server is still parsing a large file, so this polls
 * for a job with `jobKey` and does not wait for the response to navigate.
 */
async function submitJob(form, jobKey, statusContainer, signal) {
  const [progressBar, progressText] = [h("progress", { "aria-label": "Upload" }), h("small")];
  const navigateToJob = (id) => signal.aborted || (location.hash = `#/jobs/${id}`);
  const preventUnload = (event) => event.preventDefault();
  const pollTimer = setInterval(async () => {
    const response = await getJson("page/jobs", {}, signal).catch(() => null);
    const job = response?.jobs.find(({ key }) => key === jobKey);
    if (job) navigateToJob(job.id);
  }, 1000);
  setChildren(statusContainer, progressBar, progressText);
  addEventListener("beforeunload", preventUnload);
  try {
    const job = await uploadForm("v1/jobs", form, (fraction) => {
      progressBar.value = fraction;
      setChildren(progressText, fraction < 1 ? `Sending: ${formatPercent(fraction)}` : "Reading the file…");
    });
    // Omit the first note, which lists the selected columns, and the notes about API parameters.
    const notes = job.notes.slice(1).filter((note) => !note.includes("the parameter"));
    showNotice(notes.join(" ") || null);
    navigateToJob(job.id);
  } catch (error) {
    if (signal.aborted) showNotice(error.message, "danger");
    setChildren(statusContainer, renderError(error));
  } finally {
    clearInterval(pollTimer);
    removeEventListener("beforeunload", preventUnload);
  }
}

function createFormData(fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) if (value != null) form.append(name, value);
  return form;
}
