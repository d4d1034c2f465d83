// The workers view: backlog statistics and the status of each worker.

import { getJson, startPolling } from "../api.js";
import {
  h,
  patchChildren,
  renderBadge,
  renderCard,
  renderEmptyState,
  renderHeading,
  renderStatistics,
  renderTable,
} from "../dom.js";
import { formatDuration, formatInteger, formatRate } from "../format.js";

export async function renderWorkersView({ signal }) {
  const container = h("div");
  await startPolling(signal, async () => {
    const { workers, backlog } = await getJson("page/workers", {}, signal);
    const liveWorkers = workers.filter((worker) => worker.alive);
    const totalRate = liveWorkers.reduce((total, worker) => total + worker.rate, 0);
    patchChildren(
      container,
      renderCard(
        "Backlog",
        renderStatistics(
          ["Reviews waiting", formatInteger(backlog.reviews)],
          ["Oldest has waited", backlog.reviews ? formatDuration(backlog.oldest_seconds) : "–"],
          ["Rate", formatRate(totalRate)],
          ["Time to clear", backlog.reviews && totalRate ? formatDuration(backlog.reviews / totalRate) : "–"],
          ["Workers", formatInteger(liveWorkers.length)],
        ),
        backlog.reviews > 0 &&
          !liveWorkers.length &&
          h("p.warning-message", "No worker is running. The reviews stay queued until one starts."),
      ),
      renderCard(
        "Workers",
        workers.length
          ? renderTable(
              ["Worker", "State", "Device", "Processes", "Model", "Rate", "Last seen"],
              workers.map(renderWorkerCells),
            )
          : renderEmptyState("No worker has been seen lately. Start one with ", h("code", "scoreline worker"), "."),
      ),
    );
  });
  return [renderHeading("Workers", "The machines that do the scoring."), container];
}

function renderWorkerCells(worker) {
  return [
    h("b", worker.name),
    !worker.alive
      ? renderBadge("Unresponsive", "danger")
      : worker.rate
        ? renderBadge("Working", "accent")
        : renderBadge("Idle", "success"),
    worker.device.toUpperCase(),
    formatInteger(worker.processes),
    worker.model_name ?? "–",
    worker.alive ? formatRate(worker.rate) : "–",
    worker.silent_seconds < 2 ? "just now" : `${formatDuration(worker.silent_seconds)} ago`,
  ];
}
