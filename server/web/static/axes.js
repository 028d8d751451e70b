// Scales from values to pixels. An axis is {at(value), ticks: [{value, label}]}.

import { integer, powerOfTwo } from "./format.js";

const COMPACT = new Intl.NumberFormat("en-US", {
  notation: "compact",
  maximumSignificantDigits: 3,
});

// The least of 1, 2, 5, 10, 20... that cuts `span` into at most `parts`.
function roundStride(span, parts) {
  const power = 10 ** Math.floor(Math.log10(span / parts));
  return power * [1, 2, 5, 10].find((factor) => span / (power * factor) <= parts * (1 + 1e-9));
}

function multiples(stride, low, high) {
  const first = Math.ceil(low / stride);
  return Array.from(
    { length: Math.floor(high / stride) - first + 1 },
    (_, i) => (first + i) * stride,
  );
}

function mapping(low, high, [start, end]) {
  return (value) => start + ((value - low) / (high - low)) * (end - start);
}

function tick(value) {
  const short = Number(value.toPrecision(7));
  const extreme = short !== 0 && (Math.abs(short) >= 1e5 || Math.abs(short) < 1e-3);
  return { value, label: extreme ? short.toExponential().replace("+", "") : String(short) };
}

// Also has `valueAt(pixel)`, and its ends as `low` and `high`.
export function stepAxis(low, high, pixels) {
  const parts = Math.max(2, (pixels[1] - pixels[0]) / Math.max(56, 16 + 7 * integer(high).length));
  const stride = Math.max(1, roundStride(high - low, parts));
  const label = stride >= Math.max(1000, high / 100) ? COMPACT.format : integer;
  return {
    low,
    high,
    at: mapping(low, high, pixels),
    valueAt: mapping(...pixels, [low, high]),
    ticks: multiples(stride, low, high).map((value) => ({ value, label: label(value) })),
  };
}

export function linearAxis(least, most, pixels, parts) {
  const margin = 0.06 * Math.max(most - least, Math.abs(most) / 10) || 1;
  const [low, high] = [least >= 0 ? Math.max(0, least - margin) : least - margin, most + margin];
  return {
    at: mapping(low, high, pixels),
    ticks: multiples(roundStride(high - low, parts), low, high).map(tick),
  };
}

export function logAxis(least, most, pixels, parts) {
  const margin = 0.06 * Math.max(Math.log10(most / least), 0.05);
  const [low, high] = [Math.log10(least) - margin, Math.log10(most) + margin];
  const at = mapping(low, high, pixels);
  let values;
  if (high - low < 1) {
    values = multiples(roundStride(10 ** high - 10 ** low, parts), 10 ** low, 10 ** high);
  } else {
    const factors = 3 * (high - low) <= parts + 1 ? [1, 2, 5] : high - low < 2.5 ? [1, 3] : [1];
    values = multiples(Math.ceil((high - low) / parts), Math.floor(low), high)
      .flatMap((exponent) => factors.map((factor) => factor * 10 ** exponent))
      .filter((value) => value >= 10 ** low && value <= 10 ** high);
  }
  return { at: (value) => at(Math.log10(value)), ticks: values.map(tick) };
}

export function powerOfTwoAxis(least, most, pixels, parts) {
  const [low, high] = [Math.floor(Math.log2(least)) - 0.5, Math.ceil(Math.log2(most)) + 0.5];
  const at = mapping(low, high, pixels);
  return {
    at: (value) => at(Math.log2(value)),
    ticks: multiples(Math.ceil((high - low) / parts), low, high).map((exponent) => ({
      value: 2 ** exponent,
      label: powerOfTwo(2 ** exponent),
    })),
  };
}
