// Chart components, built from HTML elements so that they fit any width. All support pointer, keyboard and screen
// reader access. `counts` is an object from label to review count, and `palette` is a Map from label to CSS colour.

import { h, setChildren } from "./dom.js";
import { formatCount, formatInteger, formatPercent } from "./format.js";

const SENTIMENT_LABELS = ["positive", "neutral", "negative"];
// The number of --label-N properties in style.css.
const LABEL_COLOR_COUNT = 9;

export const sumNumbers = (numbers) => numbers.reduce((total, number) => total + number, 0);
const sumCounts = (counts) => sumNumbers(Object.values(counts));
const formatCssPercent = (fraction) => `${fraction * 100}%`;

/** Map each of `labels` to a CSS colour. Insertion order is display order: sentiment labels come first. */
export function createPalette(labels) {
  const getRank = (label) => SENTIMENT_LABELS.indexOf(label.toLowerCase());
  const sentimentLabels = labels.filter((label) => getRank(label) >= 0).sort((a, b) => getRank(a) - getRank(b));
  const otherLabels = labels.filter((label) => getRank(label) < 0);
  return new Map([
    ...sentimentLabels.map((label) => [label, `var(--${label.toLowerCase()})`]),
    ...otherLabels.map((label, index) => [label, `var(--label-${index % LABEL_COLOR_COUNT})`]),
  ]);
}

export const renderSwatch = (color) => h("i.swatch", { style: { background: color } });

export const renderLegend = (palette) =>
  h(
    "ul.legend",
    [...palette].map(([label, color]) => h("li", renderSwatch(color), label)),
  );

export const renderMeter = (fraction, color) =>
  h("div.meter", h("i", { style: { width: formatCssPercent(fraction), background: color } }));

const getNonzeroEntries = (counts, palette) =>
  [...palette].filter(([label]) => Object.hasOwn(counts, label) && counts[label]);

function renderSegments(counts, palette) {
  const total = sumCounts(counts);
  return getNonzeroEntries(counts, palette).map(([label, color]) =>
    h("i", { style: { flex: `${counts[label] / total} 0 0`, background: color } }),
  );
}

/** Return text such as "5 reviews, 60% positive, 40% negative". */
function describeCounts(counts, palette) {
  const total = sumCounts(counts);
  const percentages = getNonzeroEntries(counts, palette).map(
    ([label]) => `${formatPercent(counts[label] / total)} ${label}`,
  );
  return [formatCount(total, "review"), ...percentages].join(", ");
}

export function renderDonutChart(counts, palette) {
  const total = sumCounts(counts);
  let cumulativeCount = 0;
  const colorStops = getNonzeroEntries(counts, palette).map(
    ([label, color]) => `${color} 0 ${formatCssPercent((cumulativeCount += counts[label]) / total)}`,
  );
  const renderLegendItem = ([label, color]) =>
    h(
      "li",
      renderSwatch(color),
      h("span", label),
      h("b", formatPercent(counts[label] / total, 1)),
      h("small", formatInteger(counts[label])),
    );
  return h(
    "div.donut-chart",
    h(
      "div.donut",
      { style: { background: `conic-gradient(${colorStops})` } },
      h("div", h("b", formatInteger(total)), h("small", "scored")),
    ),
    h("ul", [...palette].map(renderLegendItem)),
  );
}

/** Render a table with one horizontal 100% stacked bar for each of `groups`. */
export function renderBarChart(groups, palette) {
  const [firstLabel] = palette.keys();
  const renderRow = ({ name, counts, remainder }) => {
    const description = describeCounts(counts, palette);
    const firstLabelCount = Object.hasOwn(counts, firstLabel) ? counts[firstLabel] : 0;
    return h(
      "tr",
      h(remainder ? "th.remainder" : "th", { scope: "row", title: name }, h("bdi", name)),
      h(
        "td",
        h(
          "div.stacked-bar",
          { role: "img", "aria-label": description, title: description },
          renderSegments(counts, palette),
        ),
      ),
      h("td", h("b", formatPercent(firstLabelCount / sumCounts(counts)))),
      h("td", formatInteger(sumCounts(counts))),
    );
  };
  const headerCells = ["", "", firstLabel, "reviews"].map((name) => h(name ? "th" : "td", { title: name }, name));
  return h("table.bar-chart", h("thead", h("tr", headerCells)), h("tbody", groups.map(renderRow)));
}

/**
 * Render one stacked column for each of `groups`, with a height proportional to its total count. If `normalized`,
 * every column is scaled to 100% and the totals are drawn as a second series below.
 */
export function renderColumnChart(groups, palette, { title, caption, ticks, normalized = false }) {
  const maxTotal = Math.max(1, ...groups.map((group) => sumCounts(group.counts)));
  const readout = h("p.readout", { "aria-live": "polite" });
  const columns = groups.map(({ counts }, index) => {
    const height = sumCounts(counts) / maxTotal;
    return h(
      "div.column",
      { onpointerenter: () => selectColumn(index) },
      h(
        "div.plot",
        height > 0 &&
          h(
            "div.stack",
            { style: { height: formatCssPercent(normalized ? 1 : height) } },
            renderSegments(counts, palette),
          ),
      ),
      normalized && h("div.volume", height > 0 && h("i", { style: { height: formatCssPercent(height) } })),
    );
  });
  let selectedIndex = null;
  function selectColumn(index) {
    selectedIndex = index;
    columns.forEach((column, columnIndex) => column.classList.toggle("selected", columnIndex === index));
    const group = groups[index];
    setChildren(readout, group ? [h("b", group.name), `: ${describeCounts(group.counts, palette)}`] : caption);
  }
  function handleKeyDown(event) {
    const indexByKey = {
      ArrowLeft: (selectedIndex ?? 1) - 1,
      ArrowRight: (selectedIndex ?? -1) + 1,
      Home: 0,
      End: Infinity,
    };
    if (!Object.hasOwn(indexByKey, event.key)) return;
    event.preventDefault();
    selectColumn(Math.max(0, Math.min(groups.length - 1, indexByKey[event.key])));
  }
  const clearSelection = () => selectColumn(null);
  clearSelection();
  const yAxisTicks = normalized ? ["100%", "50%", "0%"] : [formatInteger(maxTotal), "", "0"];
  return h(
    "div.column-chart",
    h(
      "div.y-axis",
      { "aria-hidden": "true" },
      yAxisTicks.map((tick) => h("span", tick)),
    ),
    h(
      "div.columns",
      {
        tabindex: 0,
        role: "group",
        "aria-label": `${title}. Use the arrow keys to select a column.`,
        onkeydown: handleKeyDown,
        onblur: clearSelection,
        onmouseleave: clearSelection,
      },
      columns,
    ),
    h(
      "div.x-axis",
      ticks.map((tick) => h("span", tick)),
    ),
    readout,
  );
}
