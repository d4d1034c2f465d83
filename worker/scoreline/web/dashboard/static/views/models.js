// The model list view, and the model selector that other views use.

import { getJson } from "../api.js";
import { createPalette, renderLegend } from "../charts.js";
import { h, renderBadge, renderCard, renderHeading, renderSelect, renderStatistics } from "../dom.js";
import { formatBytes, formatDateTime, formatInteger, formatPercent } from "../format.js";

/** Render a select of the `models` that are not retired. Duplicate names are followed by a prefix of the model id. */
export function renderModelSelect(models, onChange) {
  const availableModels = models.filter((model) => !model.retired_at);
  const getDisplayName = (model) =>
    availableModels.some((other) => other !== model && other.name === model.name)
      ? `${model.name} (${model.id.slice(0, 6)})`
      : model.name;
  return renderSelect(
    availableModels.map((model) => [model.id, getDisplayName(model)]),
    availableModels.find((model) => model.in_use)?.id,
    onChange,
  );
}

export async function renderModelsView({ signal }) {
  const models = await getJson("page/models", {}, signal);
  const getRank = (model) => (model.in_use ? 0 : model.retired_at ? 2 : 1);
  return [
    renderHeading("Models", "The registered models and their evaluation metrics."),
    models.sort((a, b) => getRank(a) - getRank(b)).map(renderModelCard),
  ];
}

function renderModelCard(model) {
  const { training } = model;
  const reportLink =
    model.report && h("a.button", { href: `page/models/${model.id}/report`, target: "_blank" }, "Open its report");
  const details = [
    model.id.slice(0, 12),
    formatBytes(model.bytes),
    `roughly ${formatBytes(model.bytes_per_second)} of text a second on one core`,
    model.added_at && `added ${formatDateTime(model.added_at)}`,
  ];
  return renderCard(
    null,
    h(
      "div.title",
      h(
        "div.row",
        h("h2", h("bdi", model.name)),
        model.in_use && renderBadge("In use", "success"),
        model.retired_at && renderBadge("Retired"),
      ),
      reportLink,
    ),
    renderLegend(createPalette(model.labels)),
    h(
      "p",
      training &&
        `Trained with the ${training.recipe} recipe, on ${formatInteger(training.rows)} reviews from ${training.data}. `,
      `It has scored ${formatInteger(model.scored)} here.`,
    ),
    Object.entries(model.measured ?? {}).map(([datasetName, metrics]) => [
      h("h3", `Measured on: ${datasetName}`),
      renderStatistics(...Object.entries(metrics).map(formatMetric)),
    ]),
    h("p.footnote", details.filter(Boolean).join(" · ")),
  );
}

function formatMetric([name, value]) {
  const displayName = name
    .replaceAll("_", " ")
    .replace(/^./, (initial) => initial.toUpperCase())
    .replace("f1", "F1");
  if (/accuracy|agreement|f1|share/.test(name) && value <= 1) return [displayName, formatPercent(value, 1)];
  return [
    displayName,
    Number.isInteger(value) || value > 1000 ? formatInteger(value) : String(Number(value.toPrecision(3))),
  ];
}
