// Display formatting for numbers, durations, dates and rejection reasons.

export const formatInteger = (number) => Math.round(number).toLocaleString("en");

/** Return text such as "1 review" or "1,200 reviews". */
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${formatInteger(count)} ${count === 1 ? singular : plural}`;

/** A `fraction` strictly between 0 and 1 never rounds to 0% or 100%: it is shown as "<1%" or ">99%". */
export function formatPercent(fraction, digits = 0) {
  const step = 10 ** -digits;
  if (fraction > 0 && fraction * 100 < step / 2) return `<${step.toFixed(digits)}%`;
  if (fraction < 1 && fraction * 100 >= 100 - step / 2) return `>${(100 - step).toFixed(digits)}%`;
  return `${(fraction * 100).toFixed(digits)}%`;
}

export function formatDuration(seconds) {
  const appendUnit = (number, unit, digits = 0) => `${number.toFixed(digits)}\u00a0${unit}`;
  if (seconds < 1) return appendUnit(Math.max(seconds, 0.1), "s", 1);
  if (seconds < 90) return appendUnit(seconds, "s");
  if (seconds < 5400) return appendUnit(seconds / 60, "min");
  return seconds < 172800 ? appendUnit(seconds / 3600, "h", 1) : appendUnit(seconds / 86400, "days");
}

export const formatRate = (perSecond) =>
  `${perSecond > 0 && perSecond < 10 ? perSecond.toFixed(1) : formatInteger(perSecond)}/s`;

export const formatBytes = (bytes) =>
  bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${Number((bytes / 1e6).toFixed(1))} MB`;

export const formatDateTime = (timestamp) =>
  new Date(timestamp).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** Format the period that begins at `start`: in UTC if `unit` is a day or longer, otherwise in local time. */
export function formatPeriod(start, unit) {
  const date = new Date(start);
  const formatUtcDate = (options) =>
    date.toLocaleDateString(undefined, { timeZone: "UTC", year: "numeric", ...options });
  if (unit === "year") return formatUtcDate({});
  if (unit === "quarter") return `Q${date.getUTCMonth() / 3 + 1} ${formatUtcDate({})}`;
  if (unit === "month") return formatUtcDate({ month: "short" });
  if (unit === "day" || unit === "week") return formatUtcDate({ month: "short", day: "numeric" });
  return date.toLocaleString(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
}

export const REJECTION_DESCRIPTIONS = {
  empty: "There is no text.",
  invalid: "The row is malformed, or its text or id cannot be used.",
  too_long: "The text is over 1 MB.",
  unreadable: "The text is not in the model's language, or has no word in its vocabulary.",
  crashed: "The model failed on it. A retry may help.",
};
