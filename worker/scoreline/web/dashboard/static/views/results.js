// The results view: charts across all jobs, filtered by source and model.

import { encodeQuery, getJson } from "../api.js";
import {
  h,
  renderCard,
  renderEmptyState,
  renderError,
  renderField,
  renderHeading,
  renderSelect,
  setChildren,
} from "../dom.js";
import { createResultCharts } from "../result_charts.js";

export async function renderResultsView({ query, signal }) {
  const { sources, models } = await getJson("page/results/choices", {}, signal);
  const container = h("div");
  const sourceSelect = renderSelect(
    [["", "All sources"], ...sources.map((name) => [name, name])],
    query.get("source"),
    applyFilters,
  );
  const modelSelect = renderSelect(
    [["", "All models"], ...models.map(([id, name]) => [id, `${name} (${id.slice(0, 6)})`])],
    query.get("model"),
    applyFilters,
  );

  async function applyFilters() {
    const filters = { source: sourceSelect.value || null, model: modelSelect.value || null };
    history.replaceState(null, "", `#/results?${encodeQuery(filters)}`.replace(/\?$/, ""));
    const [charts, refreshCharts] = createResultCharts(filters, signal);
    setChildren(container, charts);
    const emptyCard = renderCard(
      null,
      renderEmptyState(
        "Nothing has been scored here yet. ",
        h("a", { href: "#/" }, "Score a file"),
        " to see its charts.",
      ),
    );
    await refreshCharts().then(
      (hasResults) => hasResults || setChildren(charts, emptyCard),
      (error) => setChildren(charts, renderError(error)),
    );
  }

  applyFilters();
  const filterFields = [
    sources.length > 0 && renderField("Source", sourceSelect),
    models.length > 1 && renderField("Model", modelSelect),
  ];
  return [renderHeading("Results", "All jobs together. Open a job for its own charts.", filterFields), container];
}
