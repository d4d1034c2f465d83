// The default view: score and explain one review, or upload a file.

import { getJson, sendRequest } from "../api.js";
import { createPalette, renderMeter, renderSwatch } from "../charts.js";
import { h, renderCard, renderError, renderField, renderHeading, setChildren } from "../dom.js";
import { REJECTION_DESCRIPTIONS, formatPercent } from "../format.js";
import { renderUploadCard } from "./file.js";
import { renderModelSelect } from "./models.js";

const EXAMPLES = [
  ["A happy one", "Boils in two minutes, pours without a drip and looks great on the counter. I love it."],
  ["An angry one", "The lid broke after a week and support never answered. A complete waste of money."],
  ["A mixed one", "The room was lovely and the view was wonderful, but the bed was awful and the staff were rude."],
];
const DEBOUNCE_DELAY_MS = 400;
// A token is highlighted if its absolute weight exceeds this fraction of the largest absolute weight.
const MIN_RELATIVE_WEIGHT = 0.1;

export async function renderScoreView({ signal }) {
  const models = await getJson("page/models", {}, signal);
  return [
    renderHeading("Score reviews", "Find out how people feel, in one review or in millions."),
    h("div.grid.score-view", renderPredictionCard(models, signal), renderUploadCard(models, signal)),
  ];
}

function renderPredictionCard(models, signal) {
  const output = h("div.prediction-output", { "aria-live": "polite" });
  const modelSelect = renderModelSelect(models, scoreReview);
  const textArea = h("textarea", {
    rows: 4,
    dir: "auto",
    placeholder: "Type or paste a review",
    oninput: handleInput,
    onkeydown: handleKeyDown,
  });
  let debounceTimer;
  let isRequestInFlight = false;
  let isRequestQueued = false;

  // At most one request is in flight, so that requests to a slow model do not accumulate while the user types.
  async function scoreReview() {
    clearTimeout(debounceTimer);
    isRequestQueued = isRequestInFlight;
    if (isRequestQueued) return;
    if (!textArea.value.trim()) return setChildren(output);
    output.ariaBusy = isRequestInFlight = true;
    const body = { text: textArea.value, model: modelSelect.value };
    const content = await sendRequest("POST", "page/explain", body, signal).then(renderExplanation, renderError);
    output.ariaBusy = isRequestInFlight = false;
    if (isRequestQueued) scoreReview();
    else setChildren(output, content);
  }
  function handleInput() {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(scoreReview, DEBOUNCE_DELAY_MS);
  }
  function handleKeyDown(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) scoreReview();
  }
  function scoreExample(text) {
    textArea.value = text;
    scoreReview();
  }
  const renderExampleButton = ([name, text]) => h("button.chip", { onclick: () => scoreExample(text) }, name);
  return renderCard(
    "Try one review",
    renderField("Review", textArea),
    h("div.row", EXAMPLES.map(renderExampleButton)),
    h(
      "div.row.space-between",
      renderField("Model", modelSelect),
      h("button.primary", { onclick: scoreReview }, "Score it"),
    ),
    output,
  );
}

function renderExplanation({ label, probabilities, reason, truncated, parts: tokens }) {
  if (reason) return h("p.warning-message", h("b", "No score. "), REJECTION_DESCRIPTIONS[reason] ?? reason);
  const palette = createPalette(Object.keys(probabilities));
  const otherLabels = [...palette.keys()].filter((name) => name !== label);
  const labelColor = palette.get(label);
  const opposingColor = otherLabels.length === 1 ? palette.get(otherLabels[0]) : "var(--neutral)";
  const maxWeight = tokens.reduce((maximum, token) => Math.max(maximum, Math.abs(token.weight)), 0);
  const renderToken = ({ text, weight }) => {
    const relativeWeight = Math.abs(weight) / maxWeight;
    // The negated comparison also handles NaN, which occurs when every weight is 0.
    if (!(relativeWeight > MIN_RELATIVE_WEIGHT)) return text;
    const style = {
      "--highlight-color": weight > 0 ? labelColor : opposingColor,
      "--highlight-opacity": `${Math.round(10 + 40 * relativeWeight)}%`,
    };
    return h(
      weight > 0 ? "mark" : "mark.against",
      { style, title: `Evidence ${weight > 0 ? "for" : "against"} ${label}` },
      text,
    );
  };
  const sortedProbabilities = Object.entries(probabilities).sort((a, b) => b[1] - a[1]);
  const formatTopTokens = (sign) => {
    const sortedTokens = tokens
      .filter((token) => token.weight * sign > MIN_RELATIVE_WEIGHT * maxWeight)
      .sort((a, b) => (b.weight - a.weight) * sign);
    return [...new Set(sortedTokens.map((token) => token.text.toLowerCase()))].slice(0, 4).join(", ");
  };
  const renderLegendItem = (color, prefix, topTokens) =>
    topTokens && h("li", renderSwatch(color), h("span", `${prefix} ${label}: `, h("b", topTokens)));
  return [
    h("p.prediction", renderSwatch(labelColor), h("b", label), h("span", `${formatPercent(probabilities[label])} sure`)),
    h(
      "ul.probabilities",
      sortedProbabilities.map(([name, probability]) =>
        h("li", h("span", name), renderMeter(probability, palette.get(name)), h("b", formatPercent(probability, 1))),
      ),
    ),
    h("h3", "The words behind it"),
    h("p.explanation", { dir: "auto" }, tokens.map(renderToken)),
    h(
      "ul.legend",
      renderLegendItem(labelColor, "For", formatTopTokens(1)),
      renderLegendItem(opposingColor, "Against", formatTopTokens(-1)),
    ),
    truncated && h("p.warning-message", "The text exceeds this model's maximum length, so only part of it was scored."),
  ];
}
