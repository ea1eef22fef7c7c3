"use strict";
// Numbers, ticks and thinning for the charts. Nothing here touches the document.

const data = JSON.parse(document.getElementById("data").textContent);
const stepTimes = data.steps.map(([t]) => t);

function size(bytes) {
  const power = Math.min(6, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const value = bytes / 1024 ** power;
  const decimals = power === 0 || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
  return `${value.toFixed(decimals)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power]}`;
}

// Formats a time to a precision of about `grain` seconds.
function formatTime(t, grain) {
  const decimals = Math.min(3, Math.max(0, Math.ceil(-Math.log10(grain))));
  let rest = decimals ? Number(t.toFixed(decimals)) : Math.round(t);
  const parts = [];
  for (const [length, name] of [[86400, "d"], [3600, "h"], [60, "min"]]) {
    if (rest >= length && t >= 120) parts.push(`${Math.floor(rest / length)} ${name}`), rest %= length;
  }
  if (!parts.length || (rest > 0 && grain < 60)) parts.push(`${Number(rest.toFixed(decimals))} s`);
  return parts.join(" ");
}

// The index of the first of the sorted `values` above `value`.
function after(values, value) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low;
}

function stepAt(t) {
  const index = after(stepTimes, t);
  if (index === 0) return null;
  const [[t0, step0], [t1, step1]] = [data.steps[index - 1], data.steps[index] ?? data.steps[index - 1]];
  return step1 > step0 ? Math.floor(step0 + ((step1 - step0) * (t - t0)) / (t1 - t0)) : step0;
}

function roundUp(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((n) => n * power).find((n) => n >= least) ?? least;
}

function multiples(from, to, gap) {
  const first = Math.ceil(from / gap);
  return Array.from({ length: Math.max(0, Math.floor(to / gap) - first + 1) }, (_, n) => (first + n) * gap);
}

function timeTicks(from, to, count) {
  const least = (to - from) / count;
  const gaps = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
  const gap = least <= 10 ? roundUp(least) : (gaps.find((it) => it >= least) ?? 86400 * roundUp(least / 86400));
  return multiples(from, to, gap).map((t) => [t, formatTime(t, gap)]);
}

// Places ticks at round step numbers, at the times when the job reached them. A restart from a save repeats some.
function stepTicks(from, to, count) {
  const seen = data.steps.slice(Math.max(0, after(stepTimes, from) - 1), after(stepTimes, to) + 1);
  const pairs = seen.slice(1).map((later, index) => [...seen[index], ...later]).filter((it) => it[3] > it[1]);
  const within = ([t0, step0, t1, step1]) =>
    ((step1 - step0) * Math.max(0, Math.min(t1, to) - Math.max(t0, from))) / (t1 - t0 || 1);
  const gap = roundUp(Math.max(1, pairs.reduce((sum, pair) => sum + within(pair), 0) / count));
  const ticks = [];
  for (const [t0, step0, t1, step1] of pairs) {
    const at = (t) => step0 + ((step1 - step0) * (t - t0)) / (t1 - t0 || 1);
    for (const step of multiples(Math.max(step0 + 1, at(from)), Math.min(step1, at(to)), gap)) {
      const t = t0 + ((t1 - t0) * (step - step0)) / (step1 - step0);
      if (!ticks.length || t - ticks.at(-1)[0] > (to - from) / count / 2) ticks.push([t, step.toLocaleString("en")]);
    }
  }
  // No step begins within one long step, or after the last. One tick in the middle then names the current step.
  const [middle, step] = [(from + to) / 2, stepAt((from + to) / 2)];
  return ticks.length || step === null ? ticks : [[middle, step.toLocaleString("en")]];
}

function byteTicks(top, count) {
  return multiples(0, top, 2 ** Math.ceil(Math.log2(top / count)));
}

// The indices to draw: the highest in each column of pixels, so that no peak is lost at any zoom.
function highestByColumn(times, value, from, to, x) {
  const kept = [];
  const end = Math.min(times.length, after(times, to) + 1);
  for (let index = Math.max(0, after(times, from) - 1), column = null; index < end; index++) {
    const here = Math.floor(x(times[index]));
    if (here !== column) kept.push(index);
    else if (value(index) > value(kept.at(-1))) kept[kept.length - 1] = index;
    column = here;
  }
  return kept;
}
