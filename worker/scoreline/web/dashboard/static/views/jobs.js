// The job list view.

import { getJson, startPolling } from "../api.js";
import { h, patchChildren, renderEmptyState, renderHeading, renderTable } from "../dom.js";
import { formatDateTime, formatDuration, formatInteger } from "../format.js";
import {
  createRateEstimator,
  getJobName,
  getProcessedCount,
  isJobFinished,
  renderJobActions,
  renderProgressBar,
  renderStateBadges,
} from "./progress.js";

export async function renderJobsView({ query, signal }) {
  const container = h("section.card");
  const estimateRate = createRateEstimator();
  const beforeId = query.get("before");

  function renderJobCells(job) {
    const { rate, left: timeLeft } = estimateRate(job);
    const timeLeftText = job.pending && timeLeft !== "waiting" ? `${timeLeft} left` : timeLeft;
    return [
      [
        h("a.strong", { href: `#/jobs/${job.id}` }, h("bdi", getJobName(job))),
        h("small", `#${job.id} · ${formatDateTime(job.created_at)} · ${job.model_name}`),
      ],
      h("div.row", renderStateBadges(job)),
      [
        renderProgressBar(job),
        h("small", `${formatInteger(getProcessedCount(job))} of ${formatInteger(job.submitted)}`),
      ],
      formatInteger(job.rejected),
      rate,
      isJobFinished(job) ? `took ${formatDuration(job.seconds)}` : timeLeftText,
      h("div.row", renderJobActions(job, refreshJobs)),
    ];
  }

  async function refreshJobs() {
    const { jobs, more: hasMore } = await getJson("page/jobs", { before: beforeId }, signal);
    const olderLink = hasMore && h("a.button", { href: `#/jobs?before=${jobs.at(-1).id}` }, "Older");
    patchChildren(
      container,
      jobs.length
        ? renderTable(["Job", "State", "Progress", "Rejected", "Rate", "Time", ""], jobs.map(renderJobCells))
        : renderEmptyState("There are no jobs yet. ", h("a", { href: "#/" }, "Score a file"), " to start one."),
      (hasMore || beforeId != null) && h("div.row", beforeId && h("a.button", { href: "#/jobs" }, "Newest"), olderLink),
    );
  }

  await startPolling(signal, refreshJobs);
  return [
    renderHeading(
      "Jobs",
      "Each file or submission of reviews is a job.",
      h("a.button.primary", { href: "#/" }, "Score a file"),
    ),
    container,
  ];
}
