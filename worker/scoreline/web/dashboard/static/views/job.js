// The job detail view: progress, rejections, downloads and charts.

import { downloadFile, getJson, startPolling } from "../api.js";
import { h, patchChildren, renderCard, renderHeading, renderStatistics, showNotice } from "../dom.js";
import { REJECTION_DESCRIPTIONS, formatDateTime, formatDuration, formatInteger } from "../format.js";
import { createResultCharts } from "../result_charts.js";
import {
  createRateEstimator,
  getJobName,
  getProcessedCount,
  isJobFinished,
  renderJobActions,
  renderProgressBar,
  renderStateBadges,
} from "./progress.js";

// The minimum time between chart refreshes while the job is running.
const CHART_REFRESH_INTERVAL_MS = 1900;
// Excel's limit of 2 ** 20 rows, minus the header row.
const MAX_EXCEL_ROWS = 1_048_575;

export async function renderJobView({ id, signal }) {
  const summary = h("div");
  const estimateRate = createRateEstimator();
  const [charts, refreshCharts] = createResultCharts({ job: id }, signal);
  let chartedScoreCount = 0;
  let chartsRefreshedAt = -Infinity;

  async function refreshJob() {
    const job = await getJson(`page/jobs/${id}`, {}, signal);
    const subtitle = `Job ${job.id} · ${formatDateTime(job.created_at)} · model ${job.model_name}`;
    patchChildren(
      summary,
      renderHeading(
        h("bdi", getJobName(job)),
        subtitle,
        h("div.row", renderJobActions(job, refreshJob)),
        renderDownloadButtons(job),
      ),
      renderStatusCard(job, estimateRate(job)),
    );
    const isRefreshDue = isJobFinished(job) || performance.now() - chartsRefreshedAt > CHART_REFRESH_INTERVAL_MS;
    if (job.scored !== chartedScoreCount && isRefreshDue) {
      [chartedScoreCount, chartsRefreshedAt] = [job.scored, performance.now()];
      refreshCharts().catch((error) => {
        if (signal.aborted) return;
        chartedScoreCount = null; // The next poll retries.
        showNotice(error.message, "danger");
      });
    }
  }

  await startPolling(signal, refreshJob);
  return [summary, charts];
}

function renderDownloadButtons(job) {
  const [href, isDone] = [`v1/jobs/${job.id}/download`, job.state === "done"];
  // Not a link: the server builds the whole workbook before it responds, and fails if a review exceeds the cell limit.
  function downloadWorkbook() {
    showNotice("Making the workbook…");
    downloadFile(`${href}?format=xlsx`).then(
      () => showNotice(null),
      (error) => showNotice(error.message, "danger"),
    );
  }
  return (
    getProcessedCount(job) > 0 && [
      h(
        isDone ? "a.button.primary" : "a.button",
        { href, download: true },
        isDone ? "Download CSV" : "Download CSV so far",
      ),
      getProcessedCount(job) <= MAX_EXCEL_ROWS && h("button", { onclick: downloadWorkbook }, "Download Excel"),
    ]
  );
}

function renderStatusCard(job, { rate, left: timeLeft }) {
  const reasonCounts = Object.entries(job.reasons).sort((a, b) => b[1] - a[1]);
  const renderReason = ([reason, count]) =>
    h(
      "li",
      h("b", `${formatInteger(count)} ${reason.replace("_", " ")}`),
      " ",
      h("span", REJECTION_DESCRIPTIONS[reason]),
    );
  return renderCard(
    null,
    h(
      "div.row.job-status",
      h("div.row", { role: "status" }, renderStateBadges(job)),
      renderProgressBar(job),
      h("small", `${formatInteger(getProcessedCount(job))} of ${formatInteger(job.submitted)}`),
    ),
    renderStatistics(
      ["Scored", formatInteger(job.scored)],
      ["Rejected", formatInteger(job.rejected)],
      !isJobFinished(job) && ["Waiting", formatInteger(job.pending)],
      job.cancelled > 0 && ["Cancelled", formatInteger(job.cancelled)],
      job.forgotten > 0 && ["Erased", formatInteger(job.forgotten)],
      ["Rate", rate],
      isJobFinished(job) ? ["Took", formatDuration(job.seconds)] : ["Time left", timeLeft],
    ),
    reasonCounts.length > 0 &&
      h("ul.reasons", { "aria-label": "Rejections by reason" }, reasonCounts.map(renderReason)),
    job.obstacle && h("p.warning-message", job.obstacle.replaceAll("`", "")),
    job.state === "incomplete" &&
      h(
        "p.warning-message",
        "The submission was interrupted. The reviews received are scored. Submit again to score the rest.",
      ),
    job.shadow &&
      h(
        "p.footnote",
        "This is a shadow job, which tests a model. Its scores appear only in its own charts, and replace no others.",
      ),
  );
}
