// Job state, progress, throughput and action buttons, shared by the job list and job detail views.

import { sendRequest } from "../api.js";
import { h, renderBadge, showNotice } from "../dom.js";
import { formatCount, formatDuration, formatRate } from "../format.js";

const STATE_BADGES = {
  receiving: ["Receiving", "accent"],
  running: ["Running", "accent"],
  done: ["Done", "success"],
  cancelled: ["Cancelled", "secondary"],
  incomplete: ["Incomplete", "warning"],
};
const RATE_WINDOW_SECONDS = 10;

export const isJobFinished = (job) => job.state === "done" || job.state === "cancelled";
export const getProcessedCount = (job) => job.scored + job.rejected;
export const getJobName = (job) =>
  job.file_name ?? (/^job:\d+$/.test(job.source) ? null : job.source) ?? `Job ${job.id}`;
export const renderStateBadges = (job) => [
  renderBadge(...STATE_BADGES[job.state]),
  job.shadow && renderBadge("Shadow", "warning"),
];

export function renderProgressBar(job) {
  const value = job.submitted ? (getProcessedCount(job) + job.forgotten) / job.submitted : 1;
  return h(isJobFinished(job) ? "progress.finished" : "progress", { value, "aria-label": `Progress of job ${job.id}` });
}

/**
 * Return a function from a job to its formatted `rate` and time `left`. Each call records a sample. A job with pending
 * reviews uses the samples of the last RATE_WINDOW_SECONDS, if they span over 0.5 s. Otherwise the rate is the average.
 */
export function createRateEstimator() {
  const samplesByJobId = new Map();
  return (job) => {
    const processedCount = getProcessedCount(job);
    let reviewsPerSecond = processedCount / Math.max(job.seconds, 0.001);
    if (job.pending) {
      const samples = (samplesByJobId.get(job.id) ?? []).filter(
        ([seconds]) => seconds > job.seconds - RATE_WINDOW_SECONDS,
      );
      samplesByJobId.set(job.id, [...samples, [job.seconds, processedCount]]);
      const [startSeconds, startCount] = samples[0] ?? [];
      const elapsedSeconds = job.seconds - startSeconds;
      if (elapsedSeconds > 0.5) reviewsPerSecond = Math.max(0, processedCount - startCount) / elapsedSeconds;
    } else {
      samplesByJobId.delete(job.id);
    }
    const prefix = job.state === "receiving" ? "at least " : "";
    const timeLeft = !job.pending
      ? "–"
      : reviewsPerSecond
        ? prefix + formatDuration(job.pending / reviewsPerSecond)
        : "waiting";
    return { rate: reviewsPerSecond ? formatRate(reviewsPerSecond) : "–", left: timeLeft };
  };
}

/** Render the Cancel and Retry buttons that apply to `job`. `onSuccess` is awaited after the request succeeds. */
export function renderJobActions(job, onSuccess) {
  const renderButton = (action, text, confirmationPrompt) => {
    async function handleClick() {
      if (confirmationPrompt && !confirm(confirmationPrompt)) return;
      try {
        await sendRequest("POST", `v1/jobs/${job.id}/${action}`);
        await onSuccess();
        const focusTarget = document.querySelector(`button[data-job="${job.id}"]`) ?? document.querySelector("h1");
        focusTarget.focus({ preventScroll: true });
      } catch (error) {
        showNotice(error.message, "danger");
      }
    }
    // data-confirm makes patchChildren replace the button, and so its listener, when the prompt no longer applies.
    return h(
      "button",
      {
        onclick: handleClick,
        "data-job": job.id,
        "data-confirm": Boolean(confirmationPrompt),
        "aria-label": `${text}, job ${job.id}`,
      },
      text,
    );
  };
  // Cancelling a receiving job drops the reviews that are not yet submitted, and a retry cannot recover them.
  const cancelPrompt =
    job.state === "receiving" && `Job ${job.id} is still receiving reviews, and will take no more. Cancel it?`;
  return [
    !isJobFinished(job) && renderButton("cancel", "Cancel", cancelPrompt),
    job.retryable > 0 && renderButton("retry", `Retry ${formatCount(job.retryable, "review")}`),
  ];
}
