// The grid of result charts, for one job or for several.

import { getJson } from "./api.js";
import {
  createPalette,
  renderBarChart,
  renderColumnChart,
  renderDonutChart,
  renderLegend,
  sumNumbers,
} from "./charts.js";
import {
  h,
  patchChildren,
  renderBadge,
  renderCard,
  renderEmptyState,
  renderError,
  renderField,
  renderSelect,
  setChildren,
} from "./dom.js";
import { formatCount, formatInteger, formatPercent, formatPeriod } from "./format.js";

const INITIAL_REVIEW_COUNT = 5;
// A review with more characters than this is collapsed behind "Read more".
const MAX_UNCOLLAPSED_LENGTH = 320;

/**
 * Create the charts for the results that match `filters` (`job`, or `source` and `model`).
 * Return `[element, refreshCharts]`. `refreshCharts` reloads the data, and resolves to false if nothing is scored.
 */
export function createResultCharts(filters, signal) {
  const fetchResults = (endpoint, query) => getJson(`page/results/${endpoint}`, { ...filters, ...query }, signal);
  const [labelPanel, confidencePanel, timePanel, groupPanel, negativePanel] = Array.from({ length: 5 }, () =>
    h("div.chart-panel"),
  );
  const [timeControl, groupControl, negativeTitle, footnote] = [h("div"), h("div"), h("h2"), h("p.footnote")];
  const grid = h(
    "div.grid",
    { hidden: true },
    renderCard("Share of each label", labelPanel),
    renderCard("How sure the model is", confidencePanel),
    renderCard(null, h("div.title", h("h2", "Over time"), timeControl), timePanel),
    renderCard(null, h("div.title", h("h2", "By column"), groupControl), groupPanel),
    h("section.card.wide", negativeTitle, negativePanel),
  );
  const element = h("div", grid, footnote);
  let palette, renderedColumnsJson, timeColumn, groupColumn;

  // The returned function ignores out-of-order responses, and skips unchanged ones to preserve hover and focus.
  function createPanelUpdater(panel, fetchData, renderData) {
    let latestRequestId = 0;
    let renderedJson;
    return async () => {
      const requestId = ++latestRequestId;
      const response = await fetchData().catch((error) => error);
      if (requestId !== latestRequestId || signal.aborted) return;
      const responseJson = JSON.stringify([response, response?.message]);
      if (responseJson === renderedJson) return;
      renderedJson = responseJson;
      setChildren(panel, response instanceof Error ? renderError(response) : renderData(response));
    };
  }
  const updateTimePanel = createPanelUpdater(
    timePanel,
    () => fetchResults("time", { column: timeColumn }),
    (response) => renderTimeSeries(response, palette),
  );
  const updateGroupPanel = createPanelUpdater(
    groupPanel,
    async () => (groupColumn == null ? null : fetchResults("groups", { column: groupColumn })),
    (response) => renderGroupBreakdown(response, palette),
  );
  const updateNegativePanel = createPanelUpdater(
    negativePanel,
    () => fetchResults("negative"),
    (response) => {
      const isNegativeLabel = response.label?.toLowerCase() === "negative";
      setChildren(
        negativeTitle,
        isNegativeLabel ? "Most negative reviews" : `Reviews most likely to be “${response.label}”`,
      );
      return renderNegativeReviews(response, filters.job == null);
    },
  );

  function updateColumnControls(columns) {
    const columnNames = columns.map((column) => column.name);
    const columnsJson = JSON.stringify(columnNames.toSorted());
    if (columnsJson === renderedColumnsJson) return;
    renderedColumnsJson = columnsJson;
    const dateColumnNames = columns.filter((column) => column.date).map((column) => column.name);
    // null is a valid selection: the time of scoring.
    if (timeColumn === undefined) timeColumn = dateColumnNames[0];
    groupColumn ??= (columns.find((column) => column.repeats && !column.date) ?? columns[0])?.name;
    const renderColumnField = (label, names, selectedName, onChange) => {
      const options = names.map((name, index) => [index, name === null ? "When scored" : name || "(no name)"]);
      return renderField(
        label,
        renderSelect(options, names.indexOf(selectedName), (event) => onChange(names[event.target.value])),
      );
    };
    function setTimeColumn(name) {
      timeColumn = name;
      updateTimePanel();
    }
    function setGroupColumn(name) {
      groupColumn = name;
      updateGroupPanel();
    }
    setChildren(timeControl, renderColumnField("Date", [...dateColumnNames, null], timeColumn, setTimeColumn));
    setChildren(
      groupControl,
      columnNames.length > 0 && renderColumnField("Column", columnNames, groupColumn, setGroupColumn),
    );
  }

  async function refreshCharts() {
    const [summary, columns] = await Promise.all([fetchResults("labels"), fetchResults("columns")]);
    const counts = Object.fromEntries(summary.labels.map((label) => [label.name, label.count]));
    grid.hidden = !summary.labels.some((label) => label.count);
    setChildren(footnote, !grid.hidden && filters.job == null && describeIncludedJobs(summary));
    if (grid.hidden) return false;
    palette = createPalette(Object.keys(counts));
    patchChildren(labelPanel, renderDonutChart(counts, palette));
    setChildren(confidencePanel, renderConfidenceHistogram(summary.labels, palette));
    updateColumnControls(columns);
    await Promise.all([updateTimePanel(), updateGroupPanel(), updateNegativePanel()]);
    return true;
  }
  return [element, refreshCharts];
}

function describeIncludedJobs({ jobs: jobCount, older_left_out: isTruncated }) {
  const jobsText = isTruncated ? `the newest ${formatInteger(jobCount)} jobs` : formatCount(jobCount, "job");
  return `From ${jobsText}, excluding shadow jobs. A review that was scored twice counts twice.`;
}

/** With two labels, the x axis is the first label's probability. With more, it is the predicted label's probability. */
function renderConfidenceHistogram(labels, palette) {
  const binCount = labels[0].bins.length;
  const binIndices = [...labels[0].bins.keys()];
  const formatBinRange = (index) => `${formatPercent(index / binCount)} to ${formatPercent((index + 1) / binCount)}`;
  const sumBinsFrom = (index) => sumNumbers(labels.flatMap((label) => label.bins.slice(index)));
  const chartOptions = {
    title: "Reviews by probability",
    caption: `For ${formatPercent(sumBinsFrom(binCount * 0.9) / sumBinsFrom(0))} of the reviews, it is at least 90% sure.`,
  };
  if (labels.length === 2) {
    const [first, second] = [...palette.keys()].map((name) => labels.find((label) => label.name === name));
    const groups = binIndices.map((index) => ({
      name: `${formatBinRange(index)} likely to be ${first.name}`,
      counts:
        index < binCount / 2
          ? { [second.name]: second.bins[binCount - 1 - index] }
          : { [first.name]: first.bins[index] },
    }));
    const ticks = [`Surely ${second.name}`, "Unsure", `Surely ${first.name}`];
    return renderColumnChart(groups, palette, { ...chartOptions, ticks });
  }
  const groups = binIndices.map((index) => ({
    name: `${formatBinRange(index)} sure`,
    counts: Object.fromEntries(labels.map((label) => [label.name, label.bins[index]])),
  }));
  return renderColumnChart(groups, palette, { ...chartOptions, ticks: ["0% sure", "50%", "100% sure"] });
}

function renderSampleNote({ groups, undated, sampled }) {
  const sampleSize = sumNumbers(groups.flatMap((group) => Object.values(group.counts))) + (undated ?? 0);
  return (
    sampled &&
    h(
      "p.footnote",
      renderBadge("Sample", "warning"),
      ` Counts are from an evenly spaced sample of ${formatInteger(sampleSize)} reviews.`,
    )
  );
}

function renderTimeSeries(response, palette) {
  if (!response.groups.length) return renderEmptyState("None of these reviews has a date in this column.");
  const groups = response.groups.map(({ name, counts }) => ({ name: formatPeriod(name, response.period), counts }));
  const ticks = [...new Set([groups[0], groups.at(-1)])].map((group) => group.name);
  const undatedNote = response.undated
    ? ` ${formatCount(response.undated, "review has", "reviews have")} no date.`
    : "";
  const caption = `A column for each ${response.period}. Grey shows how many reviews it has.${undatedNote}`;
  const chart = renderColumnChart(groups, palette, {
    title: "Share of each label over time",
    caption,
    ticks,
    normalized: true,
  });
  return [renderLegend(palette), chart, renderSampleNote(response)];
}

function renderGroupBreakdown(response, palette) {
  if (!response)
    return renderEmptyState("No other columns were kept. Keep some, such as the product, when you score a file.");
  return [renderLegend(palette), renderBarChart(response.groups, palette), renderSampleNote(response)];
}

function renderNegativeReviews({ label, reviews }, includeJobLinks) {
  if (!reviews.length) return renderEmptyState(`No review is labelled ${label}.`);
  const items = reviews.map((review) => renderReview(review, includeJobLinks));
  const list = h("ol.reviews", items.slice(0, INITIAL_REVIEW_COUNT));
  const hiddenItems = items.slice(INITIAL_REVIEW_COUNT);
  function showHiddenItems(event) {
    list.append(...hiddenItems);
    hiddenItems[0].focus();
    event.target.remove();
  }
  return [
    reviews.some((review) => review.text == null) &&
      h(
        "p.footnote",
        "A review's text is stored only if its job asked for that. Files scored on this page keep theirs.",
      ),
    list,
    hiddenItems.length > 0 && h("button", { onclick: showHiddenItems }, `Show ${hiddenItems.length} more`),
  ];
}

function renderReview(review, includeJobLink) {
  const metadataEntries = Object.entries(review.metadata)
    .filter(([, value]) => typeof value !== "object")
    .slice(0, 8);
  const paragraph =
    review.text && h(review.text.length > MAX_UNCOLLAPSED_LENGTH ? "p.collapsed" : "p", { dir: "auto" }, review.text);
  const toggleCollapsed = (event) =>
    setChildren(event.target, paragraph.classList.toggle("collapsed") ? "Read more" : "Read less");
  return h(
    "li",
    { tabindex: -1 },
    h("div.confidence", h("b", formatPercent(review.probability, 1)), " ", h("small", "sure")),
    h(
      "div",
      paragraph,
      h(
        "div.metadata",
        paragraph?.classList?.contains("collapsed") && h("button.link", { onclick: toggleCollapsed }, "Read more"),
        includeJobLink && h("a", { href: `#/jobs/${review.job_id}` }, `Job ${review.job_id}`),
        [["id", review.review_id], ...metadataEntries].map(([name, value]) =>
          h("span", h("small", name), " ", h("bdi", String(value).slice(0, 80))),
        ),
      ),
    ),
  );
}
